"""Virtual time, the queues, determinism and checkpoints."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hil.radios.streams import BLOCK_SAMPLES, QUEUE_BLOCKS
from sim_backend.channel import ChannelModel
from sim_backend.waveform.hardware.queues import Playback

ALL_IMPAIRMENTS = {"devices": 2, "clock": "stock", "snr_db": 35, "impairments": True, "mirrors": {"count": 2}}
ONES = np.ones(BLOCK_SAMPLES, np.complex64)


@pytest.mark.parametrize(("latency_s", "backlog"), [(0.012, 0), (0.03, 5), (0.1, 22)])
def test_simulated_time_leads_the_reader_by_the_latency(open_rig, latency_s, backlog):
    rig = open_rig(latency_s=latency_s, clock="stock")
    for read_count in range(1, 40):
        assert rig.receiver.read().dtype == np.complex64
        assert rig.receiver.backlog() == backlog
        assert rig.air.time_s == pytest.approx((read_count + backlog) * BLOCK_SAMPLES / 1e6, abs=10e-6)


def test_a_late_block_follows_a_gap_of_zeros_and_sets_the_status_bit(open_rig):
    rig = open_rig(latency_s=0.012)
    (transmitter,), gain = rig.transmitters, rig.air.true_gains([0])[0, 0]
    transmitter.write(ONES)
    transmitter.write(2 * ONES)
    levels = [rig.receiver.read()[2000] / gain]
    assert not transmitter.underflowed()
    levels += [rig.receiver.read()[2000] / gain for _ in range(2)]
    transmitter.write(3 * ONES)
    transmitter.write(4 * ONES)
    levels.append(rig.receiver.read()[2000] / gain)
    assert levels == pytest.approx([1, 2, 0, 3], abs=1e-4)
    assert transmitter.underflowed()
    assert not transmitter.underflowed()


def test_full_receive_queue_keeps_old_samples_and_drops_new_ones(open_rig):
    rig = open_rig(latency_s=0.012)
    rig.receiver.read()
    rig.transmitters[0].write(ONES)
    assert not rig.receiver.overflowed()
    rig.clock.sleep(1e5)
    assert rig.receiver.backlog() == QUEUE_BLOCKS
    assert rig.receiver.overflowed()
    assert abs(rig.receiver.read()[2000]) == pytest.approx(abs(rig.air.true_gains([0])[0, 0]), rel=1e-4)
    rig.receiver.flush()
    rig.transmitters[0].write(2 * ONES)
    assert abs(rig.receiver.read()[2000]) == pytest.approx(2 * abs(rig.air.true_gains([0])[0, 0]), rel=1e-4)
    assert not rig.receiver.overflowed()


def test_seed_determines_every_sample(open_rig, stream_samples, draw_noise_signal):
    first, same_seed, other_seed = (
        stream_samples(open_rig(seed, **ALL_IMPAIRMENTS), draw_noise_signal(4)) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, same_seed)
    assert np.mean(first == other_seed) < 0.01


def test_restored_simulation_continues_bit_for_bit(open_rig, draw_noise_signal):
    settings = ALL_IMPAIRMENTS | {"faults": [{"kind": "passer_by", "round": 2, "at_s": 0.01}], "fading": "per_round"}
    block = draw_noise_signal(1).astype(np.complex64)

    def run_round(rig, index):
        rig.clock.begin_round(index)
        rig.air.plant({"kind": "slip", "radio": 1, "samples": 7, "at_s": 0.2})
        received = []
        for step in range(42):
            for transmitter in rig.transmitters * (8 if index == 1 and not step else 1):
                transmitter.write(block)
            received.append(rig.receiver.read())
            if step % 20 == 1:
                rig.mirrors.apply((index + step) % 4)
        return received

    original = open_rig(**settings)
    original.transmitters[1].tune(1234.0)
    run_round(original, 1)
    state = original.clock.state()
    expected = run_round(original, 2)

    stored = json.dumps(
        state, default=lambda array: {"array": array.view(array.real.dtype).tolist(), "type": array.dtype.name}
    )
    resumed = open_rig(**settings)
    resumed.clock.restore(json.loads(stored, object_hook=_decode_array))
    assert np.array_equal(run_round(resumed, 2), expected)


def _decode_array(json_object):
    if "array" not in json_object:
        return json_object
    return np.array(json_object["array"], np.zeros(0, json_object["type"]).real.dtype).view(json_object["type"])


def test_snapshot_size_does_not_grow_with_time(open_rig):
    rig, sizes = open_rig(**ALL_IMPAIRMENTS), []
    for step in range(600):
        for transmitter in rig.transmitters * (1 if step else 8):
            transmitter.write(ONES)
        rig.receiver.read()
        if step % 50 == 49:
            rig.mirrors.apply(step % 4)
            sizes.append(_count_bytes(rig.clock.state()))
    assert max(sizes[6:]) < 1.3 * max(sizes[:6])


def _count_bytes(state):
    children = state.values() if isinstance(state, dict) else state if isinstance(state, list) else None
    return getattr(state, "nbytes", 8) if children is None else sum(map(_count_bytes, children))


def test_per_round_fading_matches_the_symbol_bench(open_rig):
    rig = open_rig(seed=4, devices=2, fading="per_round", training_s=3)
    assert rig.clock.begin_round(7) == 3
    expected = ChannelModel(rig.air.settings, 4).compute_gains(np.array([0]), 7) * 10 ** (-14 / 20)
    assert rig.air.true_gains([0]) == pytest.approx(expected)


def test_more_devices_than_transmitters_share_the_radios(open_rig):
    rig = open_rig(devices=20, transmitters=3, distances_m=[1, 2, 3])
    assert len(rig.transmitters) == 3
    assert rig.air.true_gains([0]).shape == (3, 1)
    assert rig.mirrors is None


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 45), st.integers(-50, 50))
def test_playback_slip_matches_a_list_reference(lengths, position, count):
    samples = np.arange(1, 1 + sum(lengths), dtype=np.complex64)
    playback = Playback()
    for segment in np.split(samples, np.cumsum(lengths)[:-1]):
        playback.append(segment, 0)
    playback.slip(position, count)
    playback.copy_into(sent := np.zeros(150, np.complex64), 0)
    expected = [*samples[:position], *[0] * count, *samples[position + max(-count, 0) :]]
    assert sent.tolist() == expected + [0] * (150 - len(expected))
