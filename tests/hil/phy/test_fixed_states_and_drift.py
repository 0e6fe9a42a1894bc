"""Fixed mirror states, a warming crystal, and the equalizer's energy, on the waveform bench."""

import numpy as np
import pytest

from hil.bench.opening import open_link
from hil.link import Burst
from hil.phy.estimation.clock_tracker import OscillatorEstimates
from hil.radios.rig import DRIVE_RMS
from hil.updates import Dense
from tests.hil.phy.support import SumRunner, generate_rows, load_waveform_bench

pytestmark = pytest.mark.slow


def record_masks(link, monkeypatch):
    masks, apply_mask = [], link.rig.mirrors.apply
    monkeypatch.setattr(link.rig.mirrors, "apply", lambda mask: (masks.append(mask), apply_mask(mask)))
    return masks


def test_fixed_states_stay_fixed_and_end_with_their_scheme(monkeypatch):
    gains = {0: [(-20, 0), (0, 0)], 1: [(0, 0), (0, 0)], 2: [(0, 0), (-3, 0)], 3: [(-3, 0), (0, 0)]}
    bench, rows = load_waveform_bench(devices=2, gains=gains, **{"mirrors.count": 2}), generate_rows(2, 4000)
    with open_link(bench) as link:
        masks, nmses_db = record_masks(link, monkeypatch), []
        for states, expected_masks in ([0], {0}), ("best", {0, 1, 2, 3}), ([0], {0}), ([2, 3], {2, 3}):
            masks.clear()
            nmses_db.append(SumRunner(link, states=states).run_round(rows))
            assert set(masks) == expected_masks
    assert nmses_db[1] < min(nmses_db[0], nmses_db[2]) - 10


def test_transmitter_that_is_absent_in_a_fixed_state_returns_with_the_other_states():
    fade = {"kind": "fade", "radio": 0, "gain_db": -90, "states": [0]}
    with open_link(load_waveform_bench(devices=2, faults=[fade], **{"mirrors.count": 1})) as link:
        link.restrict_states([0])
        link.measure_health(0.01)
        assert link.get_status().absence_fault.suspect_indices == (0,)
        assert link.sound(np.arange(2), 1).lost == ()


def sum_with_drift(drift_per_s, round_count):
    bench = load_waveform_bench(devices=2, carrier_hz=2.4e9, clock="measured", training_s=0.4, **{"mirrors.count": 1})
    with open_link(bench, seed=5) as link:
        link.rig.air.clocks._drift_per_s[0] += drift_per_s
        runner, rows = SumRunner(link), generate_rows(2, 40_000)
        return [runner.run_round(rows) for _ in range(round_count)]


def test_drift_of_10_ppm_in_three_minutes_costs_at_most_1_db():
    """The drift decays with a time constant of 500 s, so 6.6e-8 per second accumulates to 10 ppm in 180 s."""
    steady_db, drifting_db = (np.mean(sum_with_drift(drift_per_s, 4)) for drift_per_s in (0, 6.6e-8))
    assert drifting_db < steady_db + 1


@pytest.mark.parametrize("is_tunable", [True, False])
def test_drifted_oscillator_is_retuned_and_an_untunable_one_keeps_the_lock(monkeypatch, is_tunable):
    monkeypatch.setattr("hil.phy.synchronization.synchronizer.MAX_RESIDUAL_OFFSET", 2e-4)
    with open_link(load_waveform_bench(devices=2, carrier_hz=2.4e9, **{"mirrors.count": 0})) as link:
        link.rig.air.clocks._drift_per_s[0] = 1e-7  # 240 Hz/s.
        if not is_tunable:
            monkeypatch.setattr(link.rig.transmitters[0], "tune", lambda offset_hz: 0.0)
        link.acquire_lock()
        initial_tracker = link.get_status().tracker
        while link.time_s < 1.2:
            link.exchange_idle_frame()
        assert SumRunner(link).run_round(generate_rows(2, 4000)) < -25
        tracker = link.get_status().tracker
    assert (tracker is not initial_tracker) == is_tunable
    assert (abs(tracker.residual_offsets_hz[0]) < 200) == is_tunable


def test_frequency_drift_ignores_noise_and_steps():
    rng, oscillators = np.random.default_rng(0), OscillatorEstimates.from_prior(3)
    for index in range(60):
        oscillators.update_frequency_drift(rng.normal(0, 50, 3) + np.array([800, 0, 1e5 * (index == 45)]))
    assert oscillators.frequency_drift == pytest.approx([800, 0, 0], abs=35)


@pytest.mark.parametrize("delay_spread_s", [0.0, 1e-6])
def test_energy_matches_the_transmitted_samples(monkeypatch, delay_spread_s):
    """A symbol at `max_power` has the power `DRIVE_RMS**2` in each of 128 bins, for 144 samples."""
    bench = load_waveform_bench(devices=1, **{"mirrors.count": 0, "impairments.delay_spread_s": delay_spread_s})
    with open_link(bench, seed=1) as link:
        states, (transmitter,) = np.array([0]), link.rig.transmitters
        link.begin_round(2)
        link.sound(states, 1)
        link.rig.air.plant({"kind": "gain_step", "radio": 0, "gain_db": -1})
        energies, write_block = [], transmitter.write
        monkeypatch.setattr(
            transmitter, "write", lambda block: (energies.append(np.vdot(block, block).real), write_block(block))
        )
        payload = Dense(generate_rows(1, 300_000), np.arange(1))
        cost = link.send(Burst("real", payload, states, np.ones((1, 1)), np.ones(1))).cost
    expected = np.sum(energies) * (128 / 144) / DRIVE_RMS**2 / link.info.symbol_rate_hz
    assert cost.energy == pytest.approx(expected, rel=0.02)
