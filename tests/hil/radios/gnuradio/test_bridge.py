"""The bridge, against ZeroMQ sockets that mock a flowgraph and its failures."""

import itertools
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import zmq

from hil.bench.settings import load_bench, parse_bench
from hil.errors import BenchError, InputError
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.radios.gnuradio import streams
from hil.radios.streams import BLOCK_SAMPLES
from hil.settings import Source
from sim_backend.testing.flowgraphs import build_bench_settings, find_free_addresses

ONES = np.ones(BLOCK_SAMPLES, np.complex64)
HARDWARE = {"simulated": False}


def create_bench(addresses, **overrides):
    return parse_bench(build_bench_settings(addresses, **overrides), Source.from_python())


class MockFlowgraph:
    """Replies to each received block with `respond(block)`, and sends `idle_output` whenever no block arrives."""

    def __init__(self, addresses, respond=bytes, idle_output=None):
        self.respond, self.idle_output, self.received_blocks = respond, idle_output, []
        self._block_received, self._stop = threading.Condition(), threading.Event()
        self._thread = threading.Thread(target=self._run, args=addresses)
        self._thread.start()

    def _run(self, receiver, transmitter):
        with zmq.Context() as context, context.socket(zmq.PUB) as sink, context.socket(zmq.PULL) as source:
            sink.linger = source.linger = 0
            sink.bind(receiver)
            source.connect(transmitter)
            while not self._stop.is_set():
                reply = self.idle_output
                if source.poll(2):
                    block = np.frombuffer(source.recv(), np.complex64)
                    reply = self.respond(block)
                    with self._block_received:
                        self.received_blocks.append(block)
                        self._block_received.notify()
                if reply is not None:
                    sink.send_multipart(reply if isinstance(reply, list) else [reply])

    def wait_until(self, condition):
        with self._block_received:
            return self._block_received.wait_for(condition, 30)

    def close(self):
        self._stop.set()
        self._thread.join()


@pytest.fixture
def addresses():
    return find_free_addresses(2)


@pytest.fixture
def mock_flowgraph(addresses):
    with ExitStack() as stack:

        def start_flowgraph(**options):
            flowgraph = MockFlowgraph(addresses, **options)
            stack.callback(flowgraph.close)
            return flowgraph

        yield start_flowgraph


def test_absent_flowgraph_error_names_the_receiver(addresses):
    with pytest.raises(BenchError, match=r"receiver \(tcp://127.0.0.1:\d+\): no flowgraph answers.*ZMQ PUB Sink"):
        create_bench(addresses, timeout_s=0.2).open(0).__enter__()


def test_missing_source_block_error_names_the_transmitter(addresses, mock_flowgraph):
    mock_flowgraph()
    with pytest.raises(BenchError, match=r"transmitter 1 .*ZMQ PULL Source"):
        create_bench([*addresses, *find_free_addresses(1)], timeout_s=2).open(0).__enter__()


def test_second_run_is_rejected_without_affecting_the_first(addresses, mock_flowgraph):
    mock_flowgraph()
    with create_bench(addresses).open(0) as rig:
        with pytest.raises(BenchError, match="is another run using the flowgraph"):
            create_bench(addresses).open(0).__enter__()
        assert len(rig.receiver.read()) == BLOCK_SAMPLES


def test_restarted_flowgraph_is_detected(addresses, mock_flowgraph):
    first_flowgraph = mock_flowgraph()
    with create_bench(addresses).open(0) as rig:
        first_flowgraph.close()
        mock_flowgraph()
        with pytest.raises(BenchError, match="the flowgraph has stopped"):
            rig.clock.sleep(1)


def test_unresponsive_flowgraph_times_out(addresses, mock_flowgraph):
    flowgraph = mock_flowgraph()
    with create_bench(addresses, timeout_s=3).open(0) as rig:
        flowgraph.respond = lambda block: None
        with pytest.raises(BenchError, match="no samples for 3 s"):
            rig.clock.sleep(1)


@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (lambda block: bytes(19) + bytes(block), "set Pass Tags to No"),
        (lambda block: [b"receiver", block], "leave Key empty"),  # A key with the size of a sample.
        (lambda block: block * np.nan, "not finite"),
    ],
)
def test_messages_that_are_not_finite_complex_samples_are_rejected(addresses, mock_flowgraph, respond, message):
    mock_flowgraph(respond=respond)
    with pytest.raises(BenchError, match=message):
        create_bench(addresses).open(0).__enter__()


def test_channel_model_configured_as_hardware_is_rejected(addresses, mock_flowgraph):
    mock_flowgraph()
    with pytest.raises(BenchError, match="if it is a channel model, set `simulated: true`"):
        create_bench(addresses, **HARDWARE, timeout_s=2).open(0).__enter__()


def test_free_running_flowgraph_configured_as_a_channel_model_is_rejected(addresses, mock_flowgraph, monkeypatch):
    monkeypatch.setattr(streams.ChannelReceiver, "DRAIN_TIMEOUT_S", 30)
    mock_flowgraph(idle_output=ONES)
    with pytest.raises(BenchError, match="produces samples without input"):
        create_bench(addresses, timeout_s=2).open(0).__enter__()


def test_read_returns_when_the_flowgraph_is_faster_than_the_host():
    mock_socket = SimpleNamespace(
        name="receiver", raise_if_failed=lambda: None, receive_samples=itertools.repeat(ONES, 50_000).__next__
    )
    receiver = streams.FlowgraphReceiver(mock_socket, [], timeout_s=1)
    assert len(receiver.read()) == BLOCK_SAMPLES
    assert receiver.overflowed()


@pytest.mark.parametrize(
    ("overrides", "idle_output", "level"),
    [({}, None, "gnuradio"), ({"pacing": "radios"}, ONES, "gnuradio"), (HARDWARE, ONES, "bench")],
)
def test_level_and_clock_follow_the_bench_file(addresses, mock_flowgraph, overrides, idle_output, level):
    mock_flowgraph(idle_output=idle_output)
    with create_bench(addresses, **overrides).open(0) as rig:
        assert (rig.level, rig.clock is None) == (level, idle_output is not None)


def test_failed_run_ends_its_stream_with_zeros(addresses, mock_flowgraph):
    flowgraph = mock_flowgraph(idle_output=ONES)

    def run_and_interrupt():
        with create_bench(addresses, **HARDWARE).open(0) as rig:
            rig.transmitters[0].write(3 * ONES - 2j)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_and_interrupt()
    assert flowgraph.wait_until(lambda: len(flowgraph.received_blocks) > 8)
    assert (flowgraph.received_blocks[0] == 1 - 1j).all()
    assert not np.any(flowgraph.received_blocks[1:])


def test_messages_of_any_size_form_one_stream_within_the_lead(addresses, mock_flowgraph, monkeypatch):
    rng, remainder = np.random.default_rng(0), [ONES[:0]]

    def split_randomly(block):
        message, remainder[0] = np.split(
            np.concatenate([remainder[0], block]), [len(remainder[0]) + rng.integers(1, BLOCK_SAMPLES)]
        )
        return message

    monkeypatch.setattr(streams, "STALL_TIMEOUT_S", 30)
    mock_flowgraph(respond=split_randomly)
    lead_blocks, sent_blocks = 3, rng.uniform(0.1, 1, (100, BLOCK_SAMPLES)).astype(np.complex64)
    with create_bench(addresses).open(0) as rig:
        received_blocks = []
        for index, block in enumerate(sent_blocks):
            rig.transmitters[0].write(block)
            received_blocks += [rig.receiver.read()] if index >= lead_blocks else []
        assert not rig.transmitters[0].underflowed()
    stream = np.trim_zeros(np.concatenate(received_blocks), "f")
    assert len(stream) >= (len(sent_blocks) - lead_blocks - 2) * BLOCK_SAMPLES
    assert np.array_equal(stream, sent_blocks.ravel()[: len(stream)])


def test_slow_sample_clock_causes_no_underflow(addresses, mock_flowgraph, monkeypatch):
    monkeypatch.setattr(streams, "STALL_TIMEOUT_S", 30)
    mock_flowgraph(respond=lambda block: np.resize(block, BLOCK_SAMPLES * 5 // 4))
    with create_bench(addresses).open(0) as rig:
        for index in range(100):
            if index < 3 or index % 5:
                rig.transmitters[0].write(ONES)
            if index >= 3:
                rig.receiver.read()
        assert not rig.transmitters[0].underflowed()


def test_fast_sample_clock_does_not_stall_a_channel_model(addresses, mock_flowgraph, monkeypatch):
    monkeypatch.setattr(streams, "STALL_TIMEOUT_S", 0.02)
    mock_flowgraph(respond=lambda block: block[: BLOCK_SAMPLES * 9 // 10])
    with create_bench(addresses).open(0) as rig:
        assert len([rig.receiver.read() for _ in range(50)]) == 50


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"simulated": None}, "simulated: "),
        ({"receiver": {"address": "tcp://*:5600"}}, "receiver.address: expected one host and a port"),
        ({"transmitters": [{"address": "tcp://0.0.0.0:5601"}]}, "transmitters.0.address: expected one host"),
        ({"transmitters": [{"address": "tcp://127.0.0.1:99999"}]}, "expected one host and a port"),
        ({"transmitters": [{"address": "tcp://127.0.0.1:5600"}]}, "is named twice"),
        ({"simulated": False, "pacing": "host"}, "pacing: physical radios keep their own time"),
        ({"mirrors": {"count": 2, "port": "/dev/null"}}, "a board cannot switch a channel model"),
    ],
)
def test_invalid_bench_file_error_names_the_key(overrides, message):
    with pytest.raises(InputError, match=message):
        load_bench(BUNDLED_CONFIG_DIRECTORY / "benches" / "gnuradio.yaml", overrides)


def test_simulated_key_is_required(addresses):
    bench_settings = build_bench_settings(addresses)
    del bench_settings["simulated"]
    with pytest.raises(InputError, match="simulated: this key is required"):
        parse_bench(bench_settings, Source.from_python())
