"""The server's transmitter group and the devices' streams on a waveform bench, joined by a network in virtual time."""

import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import replace

from hil.phy.io.device.commands import PayloadFormat
from hil.phy.io.device.remote_rig import RemoteRig
from hil.phy.link import RadioLink
from hil.phy.waveform.spreading import count_frames
from hil.radios.rig import MIN_LEAD_BLOCKS
from hil.remote import messages
from hil.remote.device_stream import DeviceStream
from hil.remote.server import Session
from hil.remote.transmitters import RemoteTransmitterGroup

PIPELINE_FRAMES = 3


class SimulatedNetwork:
    """Replaces both the `DeviceServer` and the receiver. Time advances by one frame with each read.

    `get_delay_s(index, is_downstream)` gives each message's delay. As on TCP, no message overtakes another.
    """

    def __init__(self, rig, bench, get_delay_s, extrapolation_s):
        count = len(rig.transmitters)
        welcome = messages.Welcome(count, (bench.carrier_hz,), bench.sample_rate_hz, extrapolation_s)
        self._rig, self._frame_s, self.get_delay_s = rig, bench.block_s, get_delay_s
        self._streams = [
            DeviceStream(radio, index, welcome, PIPELINE_FRAMES) for index, radio in enumerate(rig.transmitters)
        ]
        self._downstream, self._upstream = ([deque() for _ in range(count)] for _ in range(2))
        self._min_delay_s = float("inf")
        self.sessions = [Session(index, "", "", 0, 0.0, identity={}) for index in range(count)]
        self.changed, self.late_frames = threading.Condition(), set()
        self.time_s, self.late_count = 0.0, 0

    def __getattr__(self, name):
        return getattr(self._rig.receiver, name)

    def get_ready_session(self, index):
        return self.sessions[index]

    def send(self, session, channel, data):
        delay_s = self.get_delay_s(session.index, True)
        self._min_delay_s = min(self._min_delay_s, delay_s)
        self._downstream[session.index].append((self.time_s + delay_s, data))

    def request(self, requests, channel, timeout_s):
        return {session: self._handle_message(session.index, data, self.time_s) for session, data in requests.items()}

    def read(self):
        for index, stream in enumerate(self._streams):
            downstream, upstream = self._downstream[index], self._upstream[index]
            while downstream and downstream[0][0] <= self.time_s:
                arrival_s, data = downstream.popleft()
                self._handle_message(index, data, arrival_s)
            while stream.get_deadline_s(self._min_delay_s) <= self.time_s:
                stream.extrapolate_frame()
            if stream.has_urgent_report:
                arrival_s = self.time_s + self.get_delay_s(index, False)
                upstream.append((arrival_s, stream.confirmed_frame, stream.pop_late_frames()))
            while upstream and upstream[0][0] <= self.time_s:
                _, self.sessions[index].confirmed_frame, late_frames = upstream.popleft()
                self.late_frames.update(late_frames)
                self.late_count += len(late_frames)
        self.time_s += self._frame_s
        return self._rig.receiver.read()

    def _handle_message(self, index, data, arrival_s):
        stream = self._streams[index]
        match message := messages.decode_message(data, messages.SERVER_MESSAGE_TYPES):
            case messages.Frame(command):
                stream.execute_frame(command, arrival_s)
            case messages.Signal():
                stream.execute_signal(message)
            case messages.Tune() if message.is_request:
                return messages.Reply(offset_hz=self._rig.transmitters[index].tune(message.offset_hz))
            case messages.LoadPayload(kind, length, seed, row):
                stream.load_row(row, PayloadFormat(kind, length, seed, count_frames(kind, length)))
        return messages.Reply()


@contextmanager
def open_networked_link(bench, seed, get_delay_s, extrapolation_s=0.25):
    """Yield a link on `bench` and its network. The latency is spent in the network and the queues, not in a backlog."""
    with bench.model_copy(update={"latency_s": MIN_LEAD_BLOCKS * bench.block_s}).open(seed) as rig:
        network = SimulatedNetwork(rig, bench, get_delay_s, extrapolation_s)
        group = RemoteTransmitterGroup(network, bench.carrier_hz, 1, 1)
        with RadioLink(RemoteRig.from_rig(replace(rig, receiver=network), group), bench) as link:
            yield link, network
