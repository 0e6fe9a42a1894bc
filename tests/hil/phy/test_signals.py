"""The pure functions of the physical layer, tested with signals generated from their definitions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.phy.estimation.clock_tracker import ClockTracker, KalmanFilter, OscillatorEstimates
from hil.phy.estimation.pilot_fit import align_responses, smooth_responses
from hil.phy.io.device.transmit_queue import TransmitQueue
from hil.phy.synchronization.detection import DETECTION_FRAMES, PreambleDetector, detect_tones
from hil.phy.transport.manifest import assign_slots
from hil.phy.waveform import frame
from hil.phy.waveform.acquisition_signals import generate_preambles, generate_tones
from hil.phy.waveform.equalization import compute_equalizer, compute_reference_gains
from hil.phy.waveform.frame import FRAME_CAPACITY, FRAME_SAMPLES, TONES
from hil.phy.waveform.spreading import MIN_CHECK_VALUES, Packer, count_frames
from tests.hil.phy.support import compute_nmse_db


def create_packer(kind, length, seed=0):
    return Packer(kind, length, seed, count_frames(kind, length))


def generate_noise(rng, *shape):
    return (rng.standard_normal((*shape, 2)).view(complex)[..., 0] * 0.5**0.5).astype(np.complex64)


@settings(max_examples=40)
@given(st.sampled_from(["real", "iq", "digital"]), st.integers(1, 3 * FRAME_CAPACITY), st.integers(0, 2**32 - 1))
def test_packing_is_linear_and_preserves_energy(kind, length, seed):
    rng, packer = np.random.default_rng(seed), create_packer(kind, length, seed)
    rows = generate_noise(rng, 2, length) if kind == "digital" else rng.standard_normal((2, length))
    first, second = (packer.pack(row) for row in rows)
    values, check_values = packer.unpack(first + 2 * second)
    np.testing.assert_allclose(values, rows[0] + 2 * rows[1], atol=1e-4)
    np.testing.assert_allclose(check_values, 0, atol=1e-4)
    assert len(check_values) >= MIN_CHECK_VALUES or kind == "digital"
    energy_factor = 0.5 if kind == "iq" else 1
    assert np.sum(np.abs(first) ** 2) == pytest.approx(energy_factor * np.sum(np.abs(rows[0]) ** 2), rel=1e-4)


@pytest.mark.parametrize("kind", ["real", "iq"])
@pytest.mark.parametrize("impairment", ["one symbol", "one tone", "a fade", "a rotation"])
def test_check_values_estimate_the_error_of_localized_impairments(kind, impairment):
    rng, length = np.random.default_rng(0), 30_000
    row, packer = rng.standard_normal(length), create_packer(kind, length)
    cells = packer.pack(row).astype(np.complex64)
    if impairment == "one symbol":
        cells[3, 90:180] += 5 * generate_noise(rng, 90)
    elif impairment == "one tone":
        cells[:, 17::90] += 5 * generate_noise(rng, len(cells), 25)
    else:
        cells[::2] *= 0.5 if impairment == "a fade" else np.exp(0.8j)
    values, check_values = packer.unpack(cells)
    residual = values - row * (values @ row) / (row @ row)
    assert np.mean(check_values**2) == pytest.approx(np.mean(residual**2), rel=0.2)


def test_spreading_reduces_the_peak_power_of_heavy_tailed_rows():
    row = np.random.default_rng(0).standard_t(1.5, 40 * FRAME_CAPACITY)
    peak_db = [10 * np.log10(np.max(x**2) / np.mean(x**2)) for x in (row, create_packer("real", len(row)).pack(row))]
    assert peak_db[0] > 35
    assert peak_db[1] < 14


def test_unspread_values_are_divided_equally_among_segments():
    length = 2 * FRAME_CAPACITY + 7
    packed = create_packer("digital", length).pack(np.arange(1, length + 1))
    for segment, cells in enumerate(packed.real):
        assert {int(value - 1) * 3 // length for value in cells[cells > 0]} == {segment}


@pytest.mark.parametrize("transmitter_count", [1, 2, 3, 7, 8, 16, 32])
def test_pilot_combs_partition_the_active_tones(transmitter_count):
    combs = frame.get_pilots(transmitter_count, 5, frame.ALL_SYMBOLS)
    np.testing.assert_array_equal((combs > 0).sum(axis=0), ~frame.NULL_MASK)
    assert (combs > 0).sum(axis=2).min() >= frame.ACTIVE_TONE_COUNT // transmitter_count


def test_scrambling_of_nearby_frames_is_uncorrelated():
    cells = frame.get_scrambling(np.arange(600))[:, frame.PILOT_SYMBOLS].reshape(600, -1)
    assert np.abs(cells[1:] @ cells[0].conj()).max() / cells.shape[1] < 0.2


@given(st.lists(st.integers(-9000, 9000), min_size=1, max_size=6))
def test_transmit_queue_writes_samples_at_their_indices(gaps):
    class Radio(list):
        write = list.append

    radio, expected = Radio(), np.zeros(0, dtype=np.complex64)
    queue = TransmitQueue(radio)
    for index, gap in enumerate(gaps, 1):
        start, samples = len(expected) + gap, np.arange(5000, dtype=np.complex64) + 1j * index
        queue.write_at(start, samples)
        indices = np.arange(len(expected), max(start + 5000, len(expected))) - start
        expected = np.concatenate([expected, np.where(indices >= 0, indices + 1j * index, 0)])
    assert all(len(block) == FRAME_SAMPLES for block in radio)
    np.testing.assert_array_equal(np.concatenate([*radio, queue.buffered_samples]), expected)


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_acquisition_tones_give_each_cfo_despite_stronger_transmitters(seed):
    rng, transmitter_count = np.random.default_rng(seed), 8
    offsets, amplitudes = rng.uniform(-0.19, 0.19, transmitter_count), 10 ** (rng.uniform(-0.5, 2, transmitter_count))
    amplitudes[3] = 0
    times = np.arange(DETECTION_FRAMES * FRAME_SAMPLES)
    sent = np.tile(generate_tones(transmitter_count), DETECTION_FRAMES) * np.exp(2j * np.pi * offsets[:, None] * times)
    detection = detect_tones(
        amplitudes @ sent + generate_noise(rng, len(times)), np.ones(transmitter_count, dtype=bool)
    )
    np.testing.assert_array_equal(detection.detected_mask, amplitudes > 0)
    np.testing.assert_allclose(detection.offsets[amplitudes > 0], offsets[amplitudes > 0], atol=1e-5)
    np.testing.assert_allclose(detection.powers, amplitudes**2, rtol=0.5)
    assert detection.noise_power == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("seed", range(20))
def test_phase_noise_of_strong_transmitters_causes_no_false_detection(seed):
    rng, transmitter_count, length = np.random.default_rng(seed), 4, DETECTION_FRAMES * FRAME_SAMPLES
    steps_rad = 2 * np.pi * rng.uniform(-0.04, 0.04, (transmitter_count, 1)) + rng.normal(
        0, 2e-3, (transmitter_count, length)
    )
    sent = np.tile(generate_tones(transmitter_count), DETECTION_FRAMES) * np.exp(1j * steps_rad.cumsum(axis=1))
    detection = detect_tones(
        [100, 100, 0, 100] @ sent + generate_noise(rng, length), np.ones(transmitter_count, dtype=bool)
    )
    assert detection.detected_mask.tolist() == [True, True, False, True]


@pytest.mark.parametrize("start", [100.0, 4095.5, 4096.0, 4090.25, 9000.7])
def test_preamble_is_detected_at_any_delay(start):
    preambles, length = generate_preambles(2, seed=1), 6 * FRAME_SAMPLES
    delayed = np.fft.ifft(np.fft.fft(preambles[0], length) * np.exp(-2j * np.pi * np.fft.fftfreq(length) * start))
    detector = PreambleDetector(preambles)
    for index, samples in enumerate((delayed + generate_noise(np.random.default_rng(0), length)).reshape(6, -1)):
        detector.process_frame(samples.astype(np.complex64), index)
    assert detector.arrival_samples[0] == pytest.approx(start, abs=0.15)
    assert np.isnan(detector.arrival_samples[1])


@given(st.floats(-7.5, 7.5), st.floats(-3, 3))
def test_path_within_the_span_is_preserved_by_smoothing_and_aligned(delay_samples, angle_rad):
    path = np.exp(1j * (angle_rad - 2 * np.pi * TONES * delay_samples / 128))[None].astype(np.complex64)
    assert compute_nmse_db(smooth_responses(path), path) < -50
    tones, actual_rad, actual_samples = align_responses(path, np.ones_like(path))
    assert (actual_rad[0], actual_samples[0]) == pytest.approx((angle_rad, delay_samples), abs=0.005)
    assert compute_nmse_db(tones, np.ones_like(path)) < -40


@given(st.floats(0, 1.2), st.floats(0.3, 4), st.floats(-3, 3), st.floats(0.1, 10))
def test_equalizer_meets_power_budget_and_reference_gain_at_any_timing(echo, delay_samples, timing, drift):
    delay = np.exp(-2j * np.pi * TONES / 128)
    tones = (1 + echo * delay**delay_samples) * np.exp(-2j * np.pi * TONES * timing / 128)
    tones = tones[None].astype(np.complex64)
    gains = compute_reference_gains(tones)
    if echo < 0.6:
        assert abs(gains[0]) > 0.6
        np.testing.assert_allclose(compute_equalizer(tones, gains) * tones, gains[0], rtol=1e-4)
        np.testing.assert_allclose(compute_equalizer(tones * 5, gains) * tones * 5, gains[0], rtol=1e-4)
    assert np.mean(np.abs(compute_equalizer(tones * drift, gains)) ** 2) * frame.ACTIVE_TONE_COUNT / 128 <= 1.0001


@pytest.mark.parametrize("true_noise", [0.01, 0.4, 20.0])
def test_tracker_estimates_oscillator_phase_noise(true_noise):
    rng, transmitter_count, step_s, step_count = np.random.default_rng(0), 16, 2e-3, 600
    frequency_noise = OscillatorEstimates(np.array(true_noise), np.zeros(1)).frequency_noise
    rates = np.cumsum(rng.normal(0, (frequency_noise * step_s) ** 0.5, (step_count, transmitter_count)), axis=0)
    angles_rad = np.cumsum(
        rates * step_s + rng.normal(0, (true_noise * step_s) ** 0.5, (step_count, transmitter_count)), axis=0
    )
    zeros, oscillators = np.zeros(transmitter_count), OscillatorEstimates.from_prior(transmitter_count)
    tracker = ClockTracker(
        KalmanFilter.from_estimate(0, zeros, zeros, 0.01, 100), KalmanFilter.from_estimate(0, zeros, zeros, 0, 0), zeros
    )
    for index, angle_rad in enumerate(angles_rad, 1):
        tracker.predict_angles(index * step_s, oscillators)
        oscillators.update_phase_noise(tracker.update_angles(np.angle(np.exp(1j * angle_rad)), zeros + 1e-8))
    assert oscillators.phase_noise.mean() == pytest.approx(true_noise, rel=0.15)
    np.testing.assert_allclose(tracker.angle.value, angles_rad[-1], atol=1e-3)


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.booleans()), min_size=1, max_size=9))
def test_every_sender_has_one_slot_in_each_phase_that_it_uses(senders):
    transmitter_indices, precoders = (
        np.array([row[0] for row in senders]),
        np.array([row[1:] for row in senders], dtype=complex),
    )
    slots = assign_slots(transmitter_indices, precoders)
    assert all(len(set(transmitter_indices[slot.row_indices])) == len(slot.row_indices) for slot in slots)
    for phase, column in enumerate(precoders.T):
        slot_rows = [slot.row_indices for slot in slots if slot.phase == phase]
        assert sorted(np.concatenate(slot_rows)) == list(np.flatnonzero(column))
        assert len(slot_rows) == np.bincount(transmitter_indices[column != 0]).max(initial=1)
