"""Connects to a running flowgraph, and ends its transmit streams with zeros on exit."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import zmq

from hil.errors import BenchError
from hil.radios.gnuradio.settings import FlowgraphSettings
from hil.radios.gnuradio.sockets import ReceiveSocket, TransmitSocket
from hil.radios.gnuradio.streams import ZERO_BLOCK, ChannelReceiver, FlowgraphReceiver, FlowgraphTransmitter

TAIL_BLOCKS = 16
"""Zero blocks sent on exit. Some sinks repeat their last buffer on underflow, or keep part of it for the next run."""


@contextmanager
def open_streams(settings: FlowgraphSettings) -> Iterator[tuple[list[FlowgraphTransmitter], FlowgraphReceiver]]:
    """Connect to the flowgraph, and yield its transmitters and its receiver. Sends only zeros itself.

    Raises:
        BenchError: One of the flowgraph's ZeroMQ blocks did not connect within `settings.timeout_s`.
    """
    deadline_s = time.monotonic() + settings.timeout_s
    context = zmq.Context()
    try:
        transmit_sockets = [
            TransmitSocket(context, f"transmitter {index}", endpoint.address)
            for index, endpoint in enumerate(settings.transmitters)
        ]
        receive_socket = ReceiveSocket(context, settings.receiver.address)
        for socket in (receive_socket, *transmit_sockets):
            socket.wait_for_connection(deadline_s)
        transmitters = [FlowgraphTransmitter(transmit_socket) for transmit_socket in transmit_sockets]
        receiver = (
            ChannelReceiver(receive_socket, transmitters, settings.timeout_s, settings.block_s)
            if settings.paced_by_host
            else FlowgraphReceiver(receive_socket, transmitters, settings.timeout_s)
        )
        receiver.start()
        try:
            yield transmitters, receiver
        finally:
            for transmit_socket in transmit_sockets:
                with suppress(BenchError):
                    for _ in range(TAIL_BLOCKS):
                        transmit_socket.send(ZERO_BLOCK)
    finally:
        context.destroy()
