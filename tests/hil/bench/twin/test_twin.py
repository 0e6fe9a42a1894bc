"""Twins are fitted to simulated benches, whose true settings are the expected values."""

import json

import numpy as np
import pytest
import yaml

from hil.bench.settings import load_bench
from hil.bench.twin import workflow
from hil.bench.twin.channel import estimate_delay_spread_samples
from hil.bench.twin.clocks import fit_clocks
from hil.bench.twin.workflow import diagnose_and_fit_twin
from hil.cli.main import build_app
from hil.errors import InputError
from hil.phy.waveform.frame import TONE_RAD
from sim_backend.emulator.emulator import Emulator
from sim_backend.waveform.clocks import CLOCKS
from sim_backend.waveform.hardware.oscillators import Oscillators

BENCH = {"backend": "waveform", "devices": 2, "carrier_hz": 2.44e9}
BEACON = {"kind": "interferer", "at_s": 0.05, "duration_s": 0.001, "every_s": 0.1024, "power_db": 20}


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch):
    monkeypatch.setattr(workflow, "CAPTURE_DURATION_S", 1.5)
    monkeypatch.setattr("hil.bench.doctor.trial_sums.MEDIAN_SUM_COUNT", 1)
    monkeypatch.setattr("hil.bench.doctor.runner.MONITOR_DURATION_S", 0.5)
    monkeypatch.setattr("hil.bench.doctor.throughput.DURATION_S", 0.1)
    monkeypatch.setattr("hil.bench.doctor.throughput.MIN_RATE_FRACTION", 0)


def get_true_gains(bench, seed, states):
    with load_bench(bench).open(seed) as rig:
        return rig.air.true_gains(states)


@pytest.mark.slow
def test_twin_reproduces_impairments_and_gains_under_another_seed(tmp_path, capsys):
    impairments = {"image_dbc": -30, "phase_jitter_deg": 2, "path_wander_deg": 0}
    tone = {"kind": "interferer", "duration_s": None, "offset_hz": -200e3, "power_db": -22}
    bench = BENCH | {"mirrors": {"count": 2}, "clock": "measured", "snr_db": 27, "level_dbfs": -35, "latency_s": 0.05}
    bench |= {"distances_m": [1, 2], "impairments": impairments, "faults": [BEACON, tone]}
    source, path = tmp_path / "bench.yaml", tmp_path / "twin.yaml"
    source.write_text(yaml.safe_dump(bench))
    build_app()(["doctor", "--bench", str(source), "--twin", str(path), "--json"], standalone_mode=False)
    check = json.loads(capsys.readouterr().out)["checks"][-1]
    assert (check["check"], check["status"]) == ("twin", "pass")

    twin = load_bench(path)
    assert twin.level_dbfs - twin.snr_db == pytest.approx(-35 - 27, abs=0.5)
    assert twin.lead_blocks == load_bench(bench).lead_blocks
    assert twin.impairments.image_dbc == pytest.approx(-30, abs=2)
    assert twin.impairments.phase_jitter_deg == pytest.approx(2, rel=0.25)
    bursts, continuous_tone = twin.faults
    assert (bursts.duration_s, bursts.every_s) == pytest.approx((0.001, 0.1024), rel=0.15)
    assert [twin.level_dbfs + fault.power_db for fault in twin.faults] == pytest.approx([-15, -57], abs=1)
    assert continuous_tone.offset_hz == pytest.approx(-200e3, abs=4e3)
    expected_gains, actual_gains = get_true_gains(bench, 0, range(4)), get_true_gains(path, 7, range(4))
    rotation = np.exp(1j * np.angle(np.vecdot(actual_gains, expected_gains)))[
        :, None
    ]  # Each carrier's absolute angle is arbitrary.
    np.testing.assert_allclose(actual_gains * rotation, expected_gains, atol=0.05 * np.abs(expected_gains).mean())


@pytest.mark.needs("libiio0")
def test_twin_of_emulated_plutos_matches_nmse_and_omits_identifiers():
    with Emulator(BENCH | {"clock": "shared", "snr_db": 20}, seed=5, lock_step=True) as emulator:
        diagnosis, text = diagnose_and_fit_twin(load_bench(emulator.pluto_bench()))
    values = diagnosis.check_results[-1].values
    assert values["twin_nmse_db"] == pytest.approx(values["nmse_db"], abs=1)
    assert (yaml.safe_load(text)["clock"], "faults" in text) == ("shared", False)
    assert "firmware v0.39" in text
    assert not any(
        identifier in text for identifier in ("127.0.0.1", emulator.receiver.context_attributes["hw_serial"])
    )


@pytest.mark.slow
def test_no_twin_is_written_over_another_file_or_for_a_failed_bench(tmp_path, capsys):
    source, other_path = tmp_path / "bench.yaml", tmp_path / "other.yaml"
    source.write_text(yaml.safe_dump(BENCH | {"faults": [{"kind": "dead_antenna", "radio": 1}]}))
    other_path.write_text("backend: pluto\n")
    for path, pattern in ((source, "also an input"), (other_path, "not a twin")):
        with pytest.raises(InputError, match=pattern):
            build_app()(["doctor", "--bench", str(source), "--twin", str(path)], standalone_mode=False)
    twin = tmp_path / "twin.yaml"
    assert build_app()(["doctor", "--bench", str(source), "--twin", str(twin)], standalone_mode=False) == 1
    assert "no twin was written" in capsys.readouterr().out
    assert not twin.exists()
    with pytest.raises(InputError, match="needs radios"):
        diagnose_and_fit_twin(load_bench({"backend": "symbol", "devices": 2}))


def compute_time_variance(h0, h1, h2, time_s=0.03):
    """Return the variance of the second difference of a clock's time error at the lag `time_s`, in s^2."""
    return h0 * time_s + 4 * np.log(2) * h1 * time_s**2 + 4 * np.pi**2 / 3 * h2 * time_s**3


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("clock_name", ["measured", "tcxo", "stock"])
def test_clock_coefficients_are_recovered_despite_noise_gaps_and_relock(clock_name, seed):
    clocks, rng, step_count, step_s = Oscillators(clock_name, 5, seed), np.random.default_rng(seed), 1000, 0.004
    clocks.set_noise(2, "stock_bad")
    errors_s = []
    for time_s in 0.2 + step_s * np.arange(step_count):
        clocks.advance(time_s)
        errors_s.append(clocks.compute_errors_s(np.array([time_s]))[:, 0])
    angles_rad = 2 * np.pi * 2.44e9 * (np.array(errors_s)[:, :-1] - np.array(errors_s)[:, -1:])
    lock_indices = np.arange(step_count) // 700
    angles_rad += 100 * lock_indices[:, None] + rng.normal(0, 0.003, angles_rad.shape)
    angles_rad[rng.random(step_count) < 0.05] = np.nan
    fit = fit_clocks(angles_rad, np.full(angles_rad.shape, 0.003**2), np.zeros(4), lock_indices, step_s, 2.44e9)
    assert list(fit.outlier_coefficients) == [2]
    for fitted, expected in (
        (fit.coefficients, CLOCKS[clock_name]),
        (fit.outlier_coefficients[2], CLOCKS["stock_bad"]),
    ):
        assert 10 * np.log10(
            compute_time_variance(*fitted) / compute_time_variance(expected.h0, expected.h1, expected.h2)
        ) == pytest.approx(0, abs=1.5)


@pytest.mark.parametrize("cause", ["movement", "a weak signal"])
def test_angle_variance_from_movement_or_noise_is_not_a_clock_outlier(cause):
    rng, wander_rad2_per_s = np.random.default_rng(0), np.array([1e-3, 1e-3, 0.5])
    angles_rad = rng.normal(0, np.sqrt(wander_rad2_per_s * 0.004), (1000, 3)).cumsum(axis=0)
    noise_estimates = (
        (0 * angles_rad, wander_rad2_per_s) if cause == "movement" else (np.tile([0, 0, 0.004], (1000, 1)), np.zeros(3))
    )
    angles_rad[:, 2] *= 1 if cause == "movement" else 3
    fit = fit_clocks(angles_rad, *noise_estimates, np.zeros(1000, int), 0.004, 2.44e9)
    assert not fit.outlier_coefficients
    assert (
        compute_time_variance(*fit.coefficients) * (2 * np.pi * 2.44e9) ** 2
        < 0.25 * 2 * wander_rad2_per_s.mean() * 0.03
    )


@pytest.mark.parametrize("spread", [0.0, 0.15, 1.0])
def test_rayleigh_delay_spread_is_recovered_despite_noise(spread):
    rng = np.random.default_rng(0)
    paths, noise = (rng.standard_normal((*shape, 2)) @ [1, 1j] for shape in ((400, 20), (2, 400, len(TONE_RAD))))
    responses = (paths[..., None] * np.exp(-1j * rng.normal(0, spread, (400, 20, 1)) * TONE_RAD)).mean(axis=1)
    assert estimate_delay_spread_samples(responses + 0.005 * noise) == pytest.approx(spread, rel=0.15, abs=0.02)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"devices": 3}, "2 gains for 3"),
        ({"mirrors": {"count": 0}}, "no state 1"),
        ({"fading": "slow"}, "define a static channel"),
    ],
)
def test_gains_inconsistent_with_bench_are_rejected(overrides, pattern):
    with pytest.raises(InputError, match=pattern):
        load_bench(BENCH | {"mirrors": {"count": 1}, "gains": {1: [[0, 0], [-3, 90]]}} | overrides)
