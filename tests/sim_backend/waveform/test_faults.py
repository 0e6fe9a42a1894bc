"""The effect of each fault on the received samples."""

import numpy as np
import pytest

from hil.errors import BenchError, InputError
from hil.radios.streams import BLOCK_SAMPLES
from mirror_controller import MirrorError, StateLostError
from sim_backend.waveform.faults import Slip

PIPELINE_DELAY_SAMPLES = 20
FAULT_START = {"at_s": 0.04}
"""Sample 40,000, which the simulation has not reached when the first block is read."""

SAMPLE_COUNT = 16 * BLOCK_SAMPLES
CONSTANT_SIGNAL = np.full(SAMPLE_COUNT, 0.25)


def compute_power(samples):
    return np.mean(np.abs(samples) ** 2)


def receive_equalized(rig, stream_samples, sent=CONSTANT_SIGNAL):
    gain = rig.air.true_gains([0])[0, 0]
    return stream_samples(rig, sent) / gain


@pytest.mark.parametrize(
    ("fault", "delay", "flagged"),
    [
        ({"kind": "slip"}, BLOCK_SAMPLES, False),
        ({"kind": "slip", "samples": -3}, -3, False),
        ({"kind": "underflow", "samples": 1000}, 1000, True),
    ],
)
def test_slip_shifts_the_remaining_stream(open_rig, stream_samples, draw_noise_signal, fault, delay, flagged):
    rig, sent = open_rig(faults=[fault | FAULT_START | {"radio": 0}]), draw_noise_signal(16)
    received = receive_equalized(rig, stream_samples, sent)[PIPELINE_DELAY_SAMPLES:]
    assert received[:40_000] == pytest.approx(sent[:40_000], abs=1e-5)
    assert received[45_000:60_000] == pytest.approx(sent[45_000 - delay : 60_000 - delay], abs=1e-5)
    assert rig.transmitters[0].underflowed() == flagged


@pytest.mark.parametrize("flagged", [True, False])
def test_overflow_drops_received_samples(open_rig, stream_samples, draw_noise_signal, flagged):
    rig, sent = (
        open_rig(faults=[{"kind": "overflow", "samples": 500, "flagged": flagged, **FAULT_START}]),
        draw_noise_signal(16),
    )
    received = receive_equalized(rig, stream_samples, sent)[PIPELINE_DELAY_SAMPLES:]
    assert received[41_000:60_000] == pytest.approx(sent[41_500:60_500], abs=1e-5)
    assert rig.receiver.overflowed() == flagged


@pytest.mark.parametrize(
    ("fault", "factor"),
    [
        ({"kind": "missing_device", "radio": 0}, 0),
        ({"kind": "dead_antenna", "radio": "receiver"}, 0),
        ({"kind": "gain_step", "radio": 0, "gain_db": -20, "angle_deg": 90}, 0.1j),
        ({"kind": "clipping", "gain_db": 20}, 10),
    ],
)
def test_persistent_fault_changes_the_gain_for_its_duration(open_rig, stream_samples, fault, factor):
    received = receive_equalized(open_rig(faults=[fault | FAULT_START | {"duration_s": 0.002}]), stream_samples) / 0.25
    assert received[100:39_999] == pytest.approx(1, abs=1e-4)
    assert received[40_001:41_999] == pytest.approx(factor, abs=1e-4)
    assert received[42_001:] == pytest.approx(1, abs=1e-4)


def test_a_receiver_with_too_much_gain_clips(open_rig, stream_samples, draw_noise_signal):
    rig = open_rig(impairments={"all": False, "converters": True}, faults=[{"kind": "clipping", "gain_db": 50}])
    components = stream_samples(rig, draw_noise_signal(2)).view(np.float32)
    assert (components.min(), components.max()) == (-1, 2047 / 2048)
    assert np.mean(np.abs(components) > 0.999) > 0.5


@pytest.mark.parametrize(("radio", "sign"), [(0, 1), ("receiver", -1)])
def test_a_carrier_jumps_in_angle_and_in_frequency(open_rig, stream_samples, radio, sign):
    fault = {"kind": "carrier_jump", "radio": radio, "angle_deg": 60, "offset_hz": 500, **FAULT_START}
    received = receive_equalized(open_rig(faults=[fault]), stream_samples)[40_001:]
    expected = np.exp(sign * 1j * (np.pi / 3 + 2 * np.pi * 500e-6 * np.arange(1, len(received) + 1)))
    assert received == pytest.approx(0.25 * expected, abs=2e-3)


@pytest.mark.parametrize("offset_hz", [None, 125e3])
def test_interferer_can_be_periodic_and_shorter_than_a_block(open_rig, stream_samples, offset_hz):
    fault = {"kind": "interferer", "power_db": 6, "offset_hz": offset_hz, "every_s": 0.01, **FAULT_START}
    received = stream_samples(open_rig(faults=[fault]), np.zeros(SAMPLE_COUNT))
    interfered_indices = np.flatnonzero(np.abs(received) > 1e-6)
    assert (interfered_indices[0], len(interfered_indices)) == pytest.approx((40_000, 3000), abs=3)
    assert 10 * np.log10(compute_power(received[interfered_indices])) == pytest.approx(-26 + 6, abs=0.3)
    lag_correlation = np.vdot(received[:-1], received[1:]) / np.vdot(received, received)
    assert lag_correlation == pytest.approx(np.exp(0.25j * np.pi) if offset_hz else 0, abs=0.06)


def test_passer_by_replaces_a_fraction_of_every_gain_for_its_duration(open_rig):
    rig = open_rig(devices=16, mirrors={"count": 5})
    before = rig.air.true_gains(range(32))
    rig.air.plant({"kind": "passer_by", "share": 0.36, "duration_s": 1})
    during = rig.air.true_gains(range(32))
    assert np.vdot(before, during) / np.vdot(before, before) == pytest.approx(0.8, abs=0.07)
    assert compute_power(during) == pytest.approx(compute_power(before), rel=0.15)
    rig.clock.sleep(1.1)
    assert np.array_equal(rig.air.true_gains(range(32)), before)


def test_poor_clock_changes_the_frequency_offset_of_one_radio(open_rig):
    rig = open_rig(devices=2, faults=[{"kind": "poor_clock", "radio": 1}])
    rig.clock.sleep(2)
    stable_offset, poor_offset, receiver_offset = (
        abs(rig.air.clocks.get_frequency_offset(radio)) for radio in range(3)
    )
    assert stable_offset == receiver_offset == 0
    assert 1e-9 < poor_offset < 2e-7


def test_slow_transmit_link_underflows(open_rig, stream_samples):
    rig = open_rig(faults=[{"kind": "slow_link", "radio": 0, "share": 0.25}])
    assert np.mean(np.abs(stream_samples(rig, np.full(2 * SAMPLE_COUNT, 0.25))) > 1e-4) == pytest.approx(0.25, abs=0.04)
    assert rig.transmitters[0].underflowed()


def test_slow_receive_link_accumulates_a_backlog(open_rig):
    rig = open_rig(faults=[{"kind": "slow_link", "radio": "receiver"}])
    for _ in range(20):
        rig.receiver.read()
    assert rig.receiver.backlog() >= 20


def test_an_unplugged_radio_raises_with_its_name(open_rig, stream_samples):
    rig = open_rig(devices=2, faults=[{"kind": "unplug", "radio": 1, **FAULT_START}])
    with pytest.raises(BenchError, match=r"transmitter 1 .* stopped answering"):
        stream_samples(rig, CONSTANT_SIGNAL, CONSTANT_SIGNAL)
    rig.air.plant({"kind": "unplug", "radio": "receiver"})
    with pytest.raises(BenchError, match="the receiver"):
        rig.receiver.read()


@pytest.fixture
def mirror_rig(open_rig):
    rig = open_rig(mirrors={"count": 3})
    gains = rig.air.true_gains(range(8))[0]

    def measure_mirror_state(stream_samples):
        rig.clock.sleep(0.1)
        rig.receiver.flush()
        return int(
            np.argmin(np.abs(gains - stream_samples(rig, CONSTANT_SIGNAL[: 2 * BLOCK_SAMPLES])[BLOCK_SAMPLES] / 0.25))
        )

    rig.mirrors.apply(0b100)
    rig.clock.sleep(0.01)
    return rig, measure_mirror_state


@pytest.mark.parametrize(
    ("fault", "expected_mask"),
    [
        ({"kind": "wrong_state", "flipped": 0b110}, 0b101),
        ({"kind": "stuck_mirrors"}, 0b100),
        ({"kind": "dead_mirror", "mirror": 1}, 0b001),
        ({"kind": "shorted_mirrors", "mirrors": [0, 2]}, 0b111),
    ],
)
def test_faulty_mirrors_take_another_state_until_repaired(mirror_rig, stream_samples, fault, expected_mask):
    rig, measure_mirror_state = mirror_rig
    rig.air.plant(fault)
    rig.mirrors.apply(0b011)
    assert measure_mirror_state(stream_samples) == expected_mask
    rig.air.repair()
    rig.mirrors.apply(0b011)
    assert measure_mirror_state(stream_samples) == 0b011


def test_a_board_reset_turns_the_mirrors_off_and_is_reported_once(mirror_rig, stream_samples):
    rig, measure_mirror_state = mirror_rig
    rig.air.plant({"kind": "board_reset"})
    assert measure_mirror_state(stream_samples) == 0
    with pytest.raises(StateLostError):
        rig.mirrors.apply(0b100)
    rig.mirrors.apply(0b100)
    assert measure_mirror_state(stream_samples) == 0b100


def test_dead_board_raises_mirror_error(mirror_rig):
    rig, _ = mirror_rig
    rig.air.plant({"kind": "dead_board"})
    with pytest.raises(MirrorError, match="does not answer"):
        rig.mirrors.apply(1)


def test_fault_time_in_a_round_is_relative_to_the_end_of_training(open_rig):
    rig = open_rig(training_s=2, faults=[{"kind": "dead_antenna", "radio": 0, "round": 2, "at_s": 0.5}])
    has_signal = []
    for index in (1, 2):
        rig.clock.sleep(rig.clock.begin_round(index))
        for _ in range(2):
            rig.clock.sleep(0.4)
            has_signal.append(bool(rig.air.true_gains([0]).any()))
    assert has_signal == [True, True, True, False]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Slip(radio=1), "there is no transmitter 1"),
        ({"kind": "slip"}, "^radio: this key is required"),
        ({"kind": "slipp"}, "^unknown kind of fault slipp; did you mean slip"),
        ({"kind": "board_reset"}, "mirrors.count is 0"),
    ],
)
def test_plant_rejects_invalid_faults(open_rig, fault, message):
    with pytest.raises(InputError, match=message):
        open_rig().air.plant(fault)
