"""Channels with Wi-Fi, motion, radio impairments and echoes. benchmarks/rooms.py runs them over many seeds."""

import re

import numpy as np
import pytest

from hil.bench.opening import open_link
from hil.phy.waveform.frame import FRAME_CAPACITY
from hil.radios.rig import DRIVE_RMS
from tests.hil.phy.support import SumRunner, generate_rows, load_waveform_bench

pytestmark = pytest.mark.slow

ROWS = generate_rows(4, 22_300)
TWO_MIRRORS = {"count": 2, "model": "independent"}


def create_wifi_faults(every_s, duration_s, power_db):
    return [{"kind": "interferer", "every_s": every_s, "duration_s": duration_s, "power_db": power_db}]


@pytest.mark.parametrize(
    ("every_s", "duration_s", "power_db"),
    [(0.0103, 0.001, 10), (0.0103, 0.001, -10), (0.003, 0.0006, 25), (6 * 0.004096, 0.0066, 15), (0.02, 0.001, 40)],
    ids=["busy", "weak", "in every frame", "in step with the soundings", "clipping the receiver"],
)
def test_only_symbols_with_interference_are_retransmitted(every_s, duration_s, power_db):
    with open_link(
        load_waveform_bench(mirrors=TWO_MIRRORS, faults=create_wifi_faults(every_s, duration_s, power_db))
    ) as link:
        runner = SumRunner(link)
        assert runner.run_round(ROWS) < -35
    expected_fraction = (
        duration_s + 128e-6
    ) / every_s  # An interference burst also corrupts the symbols that it partly overlaps.
    assert runner.aggregate.metrics["interference_share"] == pytest.approx(expected_fraction, abs=0.08)
    assert runner.aggregate.metrics["drive_db"] == 0
    # Each pass rounds each of the two phases up to whole frames.
    padding_uses = 2 * runner.aggregate.cost.resends * FRAME_CAPACITY
    assert (
        2 * ROWS.shape[1]
        < runner.aggregate.cost.payload_uses
        < 2.2 * ROWS.shape[1] / (1 - expected_fraction) + padding_uses
    )
    assert runner.nmse_estimate_error_db == pytest.approx(0, abs=1.5)


def test_wifi_does_not_degrade_a_sounding():
    soundings = []
    for faults in ([], create_wifi_faults(0.0103, 0.001, 10)):
        with open_link(load_waveform_bench(mirrors=TWO_MIRRORS, faults=faults)) as link:
            soundings.append(link.sound(np.arange(4), 1))
            expected = np.abs(link.rig.air.true_gains(np.arange(4))) * DRIVE_RMS
        # The true gains drift differently in each run, so each sounding is compared with those of its own run.
        np.testing.assert_allclose(np.abs(soundings[-1].gains), expected, atol=0.015 * expected.mean())
    baseline, with_wifi = soundings
    assert with_wifi.noise_power == pytest.approx(baseline.noise_power, rel=0.15)
    assert with_wifi.interference_power == 0


@pytest.mark.parametrize(("clock", "mirrors"), [("shared", 0), ("shared", 2), ("measured", 2)])
def test_images_are_measured_and_cancelled(clock, mirrors):
    with open_link(
        load_waveform_bench(clock=clock, mirrors={"count": mirrors}, impairments={"image_dbc": -20})
    ) as link:
        assert SumRunner(link).run_round(ROWS) < -33
        air, coefficients = link.rig.air, link.get_status().estimates.images.coefficients
    if mirrors:  # Otherwise, with a shared clock, the transmitters' images are inseparable from the receiver's.
        np.testing.assert_allclose(
            coefficients,
            [*(transmitter.tx.image for transmitter in air.transmitters), air.receiver.rx.image],
            atol=0.02,
        )


def test_timing_offset_from_a_fade_does_not_bias_arriving_weights():
    """With this seed, a transmitter has a notch in the state in which the link locks."""
    with open_link(load_waveform_bench(mirrors={"count": 4}), seed=177) as link:
        runner = SumRunner(link)
        assert runner.run_round(ROWS) < -36
    np.testing.assert_allclose(runner.aggregate.arriving_weight, 1, atol=0.01)


def test_continuously_drifting_channel_is_tracked():
    """Over the latency, 45 degrees/sqrt(s) change the gains by -17 dB, half of which is on the real axis."""
    bench = load_waveform_bench(clock="measured", mirrors=TWO_MIRRORS, impairments={"path_wander_deg": 45})
    errors_db = []
    for seed in range(3):  # A fade can last for all rounds of one seed.
        with open_link(bench, seed=seed) as link:
            runner = SumRunner(link)
            for _ in range(5):
                errors_db.append(runner.run_round(ROWS))
                assert runner.aggregate.fault is None
                assert runner.nmse_estimate_error_db == pytest.approx(0, abs=2)
    assert np.median(errors_db) < -21


def test_sounding_without_bursts_gives_true_magnitudes_under_drift():
    with open_link(
        load_waveform_bench(mirrors={"count": 0}, impairments={"path_wander_deg": 30}, rician_factor=3)
    ) as link:
        magnitudes = np.abs(link.sound(np.array([0]), 1).gains)
        expected = np.abs(link.rig.air.true_gains([0])) * DRIVE_RMS
    assert magnitudes.sum() == pytest.approx(expected.sum(), rel=0.1)


def test_echoes_within_the_cyclic_extension_are_equalized():
    with open_link(load_waveform_bench(mirrors=TWO_MIRRORS, impairments={"delay_spread_s": 3e-6})) as link:
        assert SumRunner(link).run_round(ROWS) < -23


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"impairments": {"delay_spread_s": 8e-6}}, "the echoes of transmitter .* lower sample_rate_hz"),
        ({"impairments": {"path_wander_deg": 200}}, "the gain of transmitter .* keep the room still"),
        ({"impairments": {"phase_jitter_deg": 20}}, "the radios distort"),
        ({"clock": "stock", "latency_s": 0.2}, "the carrier of transmitter .* lower latency_s"),
    ],
    ids=["echoes", "movement", "jitter", "latency"],
)
def test_corrupted_sum_reports_the_true_cause(overrides, cause):
    with open_link(load_waveform_bench(mirrors={"count": 1}, **overrides)) as link:
        runner = SumRunner(link)
        runner.run_round(ROWS)
    assert re.search(cause, runner.aggregate.fault)
    assert runner.nmse_estimate_error_db == pytest.approx(0, abs=2)


def test_32_transmitters_sum_in_one_phase_with_iq_packing():
    with open_link(load_waveform_bench(devices=32, clock="measured", mirrors={"count": 2})) as link:
        runner = SumRunner(link, phases=1, packing="iq")
        assert runner.run_round(generate_rows(32, 9000)) < -28
    assert runner.aggregate.participants == 32
