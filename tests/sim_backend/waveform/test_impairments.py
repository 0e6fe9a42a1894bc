"""Each impairment in isolation, measured through the radio protocols and compared with theory."""

import numpy as np
import pytest

from hil.radios.rig import DRIVE_RMS
from hil.radios.streams import BLOCK_SAMPLES
from sim_backend.channel import ChannelModel

PIPELINE_DELAY_SAMPLES = 20
"""The delay from the queue to the antenna."""

RATE_HZ = 1e6
AFTER_FIRST_BLOCK = slice(BLOCK_SAMPLES, None)


def to_db(compute_power):
    return 10 * np.log10(compute_power)


def compute_power(samples):
    return np.mean(np.abs(samples) ** 2)


def create_tone(frequency, block_count, level=DRIVE_RMS):
    return level * np.exp(2j * np.pi * frequency * np.arange(block_count * BLOCK_SAMPLES))


def measure_amplitude(samples, frequency):
    window = np.hanning(len(samples))
    return np.average(samples * np.exp(-2j * np.pi * frequency * np.arange(len(samples))), weights=window)


def enable_only(**impairments):
    return {"all": False, **impairments}


def test_carrier_offset_gives_a_continuous_phase_ramp(open_rig, stream_samples):
    rig = open_rig()
    for radio, offset_hz in ((0, -20e3), ("receiver", 20e3)):
        rig.air.plant({"kind": "carrier_jump", "radio": radio, "offset_hz": offset_hz})
    received = stream_samples(rig, create_tone(0, 16))[AFTER_FIRST_BLOCK]
    phase_steps_rad = np.angle(received[1:] * received[:-1].conj())
    assert phase_steps_rad.mean() * RATE_HZ / (2 * np.pi) == pytest.approx(-40e3, abs=2)
    assert np.ptp(phase_steps_rad) < 1e-3


def test_ideal_radios_sum_the_signals_with_the_symbol_bench_gains(open_rig, stream_samples, draw_noise_signal):
    rig = open_rig(seed=3, devices=3, mirrors={"count": 2, "model": "coupled"})
    rig.mirrors.apply(2)
    sent = np.array([draw_noise_signal(3, seed) for seed in range(3)])
    received = stream_samples(rig, *sent)
    gains = ChannelModel(rig.air.settings, 3).compute_gains(np.array([2]))[:, 0] * 10 ** (-14 / 20)
    assert rig.air.true_gains([2])[:, 0] == pytest.approx(gains)
    assert received[PIPELINE_DELAY_SAMPLES:] == pytest.approx((gains @ sent)[:-PIPELINE_DELAY_SAMPLES], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"devices": 2, "distances_m": [10, 30]}, {"sample_rate_hz": 4e6}])
def test_snr_db_is_the_mean_snr_of_one_device(open_rig, stream_samples, settings):
    rig = open_rig(snr_db=20, **settings)
    noise = stream_samples(rig, np.zeros(10 * BLOCK_SAMPLES))
    gains = []
    for _ in range(500):
        rig.air.move_antennas()
        gains.append(rig.air.true_gains([0]))
    assert to_db(compute_power(np.array(gains) * DRIVE_RMS) / compute_power(noise)) == pytest.approx(20, abs=0.5)
    assert to_db(compute_power(noise)) == pytest.approx(-46, abs=0.1)
    assert abs(np.mean(noise**2)) < 0.02 * compute_power(noise)
    assert abs(np.vdot(noise[1:], noise[:-1])) / len(noise) < 0.02 * compute_power(noise)


@pytest.mark.parametrize(
    ("clock", "pull_ppm"), [("tcxo", 0), ("stock", 0), ("shared", 8), ("shared", -50), ("shared", 100)]
)
def test_one_crystal_resamples_the_signal_and_shifts_its_carrier(open_rig, stream_samples, clock, pull_ppm):
    rig = open_rig(seed=2, clock=clock)
    rig.air.plant({"kind": "carrier_jump", "radio": 0, "angle_deg": 0, "offset_hz": pull_ppm * 915})
    frequencies = np.linspace(-0.39, 0.39, 14)
    received = stream_samples(rig, sum(create_tone(frequency, 10, 0.05) for frequency in frequencies))
    # The tones in continuous time, sampled at the transmitter's local time for each receiver sample.
    receiver_s = np.arange(len(received)) / RATE_HZ
    time_offsets_s = np.subtract(*rig.air.clocks.compute_errors_s(receiver_s))
    positions = (receiver_s + time_offsets_s) * RATE_HZ - PIPELINE_DELAY_SAMPLES
    expected = 0.05 * np.exp(2j * np.pi * np.outer(positions, frequencies)).sum(axis=1)
    expected *= rig.air.true_gains([0])[0, 0] * np.exp(2j * np.pi * 915e6 * time_offsets_s)
    interior = slice(100, -100)
    # Within a hop, the stock clock's white frequency noise is rendered as steps.
    assert to_db(compute_power((received - expected)[interior]) / compute_power(expected)) < (
        -44 if clock == "stock" else -46 if abs(pull_ppm) > 10 else -55
    )


def test_start_times_and_carrier_angles_are_random(open_rig, stream_samples, draw_noise_signal):
    sent, delays, carrier_phasors = draw_noise_signal(2), [], []
    for seed in range(20):
        rig = open_rig(seed, impairments=enable_only(random_start=True))
        cross_correlation = np.fft.ifft(np.fft.fft(stream_samples(rig, sent)) * np.fft.fft(sent).conj())
        delays.append(np.argmax(np.abs(cross_correlation)))
        carrier_phasors.append(np.sign(cross_correlation[delays[-1]] / rig.air.true_gains([0])[0, 0]))
    assert np.ptp(delays) > 500
    assert abs(np.mean(carrier_phasors)) < 0.5


def test_tuning_shifts_signal_and_leakage_and_randomizes_the_angle(open_rig, stream_samples):
    rig = open_rig(impairments=enable_only(random_start=True, leakage_dbc=True))
    angles_rad = set()
    for _ in range(3):
        assert rig.transmitters[0].tune(RATE_HZ / 32) == RATE_HZ / 32
        rig.clock.sleep(0.1)
        rig.receiver.flush()
        received = stream_samples(rig, create_tone(1 / 8, 6))[-2 * BLOCK_SAMPLES :]
        leakage = measure_amplitude(received, 1 / 32)
        assert to_db(abs(leakage / measure_amplitude(received, 1 / 8 + 1 / 32)) ** 2) == pytest.approx(-45, abs=0.1)
        angles_rad.add(round(float(np.angle(leakage)), 1))
    assert len(angles_rad) == 3


def test_a_transmitter_tuned_out_of_the_band_is_filtered_and_does_not_alias(open_rig, stream_samples):
    rig = open_rig()
    rig.transmitters[0].tune(0.5 * RATE_HZ)
    received = stream_samples(rig, create_tone(-0.3, 3) + create_tone(0.2, 3))[AFTER_FIRST_BLOCK]
    level = DRIVE_RMS * abs(rig.air.true_gains([0])[0, 0])
    assert abs(measure_amplitude(received, 0.2)) == pytest.approx(level, rel=0.01)
    assert abs(measure_amplitude(received, 0.7)) < 1e-3 * level


def test_carrier_leakage_and_dc_offset_match_leakage_dbc(open_rig, stream_samples):
    rig = open_rig(impairments=enable_only(leakage_dbc=-40))
    rig.transmitters[0].tune(0.01 * RATE_HZ)
    received = stream_samples(rig, np.zeros(4 * BLOCK_SAMPLES))
    level = DRIVE_RMS * abs(rig.air.true_gains([0])[0, 0])
    assert to_db(abs(measure_amplitude(received, 0.01) / level) ** 2) == pytest.approx(-40, abs=0.1)
    assert to_db(abs(measure_amplitude(received, 0)) ** 2) == pytest.approx(-26 - 40, abs=0.1)


def test_each_mixer_makes_an_image_about_its_own_carrier(open_rig, stream_samples):
    rig = open_rig(impairments=enable_only(image_dbc=True))
    rig.transmitters[0].tune(0.02 * RATE_HZ)
    received = stream_samples(rig, create_tone(0.2, 4))[AFTER_FIRST_BLOCK]
    for image in (0.02 - 0.2, -0.02 - 0.2):
        assert to_db(abs(measure_amplitude(received, image) / measure_amplitude(received, 0.22)) ** 2) == pytest.approx(
            -45, abs=0.1
        )


def test_both_los_have_white_phase_jitter_of_half_a_degree(open_rig, stream_samples):
    rig = open_rig(impairments=enable_only(phase_jitter_deg=True))
    angles_deg = np.angle(
        stream_samples(rig, create_tone(0, 20))[AFTER_FIRST_BLOCK] / rig.air.true_gains([0])[0, 0], deg=True
    )
    assert angles_deg.std() == pytest.approx(0.5 * 2**0.5, rel=0.02)
    correlation = np.fft.irfft(np.abs(np.fft.rfft(angles_deg)) ** 2)
    assert np.abs(correlation[1:200]).max() < 0.02 * correlation[0]


def test_converters_round_to_12_bits(open_rig, stream_samples, draw_noise_signal):
    rig = open_rig(impairments=enable_only(converters=True))
    sent, gain = draw_noise_signal(4), rig.air.true_gains([0])[0, 0]
    received = stream_samples(rig, sent)
    assert np.array_equal(received * 2048, np.round(received * 2048))
    quantization_power = 2 * (1 / 2048) ** 2 / 12
    assert compute_power(received[PIPELINE_DELAY_SAMPLES:] - gain * sent[:-PIPELINE_DELAY_SAMPLES]) == pytest.approx(
        quantization_power * (1 + abs(gain) ** 2), rel=0.05
    )


def test_the_transmitter_clips_each_axis_and_never_wraps(open_rig, stream_samples):
    rig = open_rig(impairments=enable_only(converters=True))
    received = stream_samples(rig, np.full(2 * BLOCK_SAMPLES, 3 - 0.5j))[AFTER_FIRST_BLOCK]
    assert received.mean() / rig.air.true_gains([0])[0, 0] == pytest.approx(1 - 0.5j, abs=0.01)


def test_delay_spread_tilts_the_gain_across_the_band(open_rig, stream_samples):
    rig = open_rig(devices=1, impairments=enable_only(delay_spread_s=True))
    slopes, centre_gains = [], []
    for _ in range(300):
        rig.air.move_antennas()
        paths = rig.air.paths.compute_gains(0)[0]
        slopes.append(paths @ rig.air.paths.delays_s)
        centre_gains.append(paths.sum())
    assert np.sqrt(compute_power(slopes) / compute_power(centre_gains)) == pytest.approx(50e-9, rel=0.1, abs=0)

    received = stream_samples(rig, create_tone(-0.375, 2) + create_tone(0.375, 2))[AFTER_FIRST_BLOCK]
    for frequency in (-0.375, 0.375):
        delays = PIPELINE_DELAY_SAMPLES + 1 + np.array(rig.air.paths.delays_s) * RATE_HZ
        expected = 10 ** (-26 / 20) * paths @ np.exp(-2j * np.pi * frequency * delays)
        assert measure_amplitude(received, frequency) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("steps", [1, 20])
def test_path_angles_walk_one_degree_per_root_second(open_rig, steps):
    angle_changes_deg = []
    for seed in range(6):
        rig = open_rig(seed, devices=16, impairments=enable_only(path_wander_deg=True))
        before = rig.air.paths.compute_gains(0)
        for _ in range(steps):
            rig.clock.sleep(9 / steps)
            rig.air.render_pending()
        angle_changes_deg.append(np.angle(rig.air.paths.compute_gains(0) / before, deg=True))
    assert np.std(angle_changes_deg) == pytest.approx(3, rel=0.15)


def test_mirrors_switch_within_three_milliseconds_of_simulated_time(open_rig, stream_samples):
    rig = open_rig(mirrors={"count": 1}, impairments=enable_only(mirror_jitter_s=True))
    command_positions = []

    def toggle_mirror(index):
        if index % 2 and index < 80:
            command_positions.append((index + 1 + rig.receiver.backlog()) * BLOCK_SAMPLES)
            rig.mirrors.apply(len(command_positions) % 2)

    received = stream_samples(rig, create_tone(0, 90), between_blocks=toggle_mirror)
    switch_positions = np.flatnonzero(np.abs(np.diff(received[AFTER_FIRST_BLOCK])) > 1e-4) + BLOCK_SAMPLES + 1
    delays_s = (switch_positions - command_positions) / RATE_HZ
    assert 0 <= delays_s.min() < 0.5e-3
    assert 2.5e-3 < delays_s.max() < 3.01e-3


def test_gaps_in_a_signal_are_rendered_like_a_negligible_signal(open_rig, stream_samples):
    sent = create_tone(0.1, 8)
    sent[np.arange(len(sent)) % 2999 > 150] = 0
    actual, expected = (
        stream_samples(open_rig(seed=2, clock="stock", impairments=enable_only(leakage_dbc=-20)), sent + floor)
        for floor in (np.float32(0), np.float32(1e-9))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)
