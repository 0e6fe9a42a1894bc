"""The schemes that use several antennas and carriers, on the symbol bench."""

import numpy as np
import pytest

from hil.aggregation.validation import aggregate_with_validation
from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.link import state_of
from hil.power import beam_plan
from hil.schemes.registry import make_scheme
from hil.updates import Dense
from sim_backend.symbol import SymbolLink
from tests.hil.schemes.noise_limit import hold_max_noise_limit

DEVICE_COUNT, LENGTH = 12, 20_000
WEIGHTS = np.full(DEVICE_COUNT, 1 / DEVICE_COUNT)
ROWS = np.random.default_rng(0).standard_normal((DEVICE_COUNT, LENGTH)).astype(np.float32)
CARRIERS_HZ = [915e6, 935e6]
PERFECT_CSI = {"channel_knowledge": "perfect"}


def open_bench(seed=0, **overrides):
    return SymbolLink(load_bench({"backend": "symbol", "devices": DEVICE_COUNT} | overrides), seed)


def run_round(scheme, link, round_index=1):
    link.begin_round(round_index)
    return aggregate_with_validation(
        scheme, Dense(ROWS, np.arange(DEVICE_COUNT)), WEIGHTS, link, np.random.default_rng(round_index)
    )


def run_new_scheme(link, task="sum", **scheme_settings):
    return run_round(make_scheme(scheme_settings, task=task), link)


def compute_mse(aggregate):
    return np.mean((aggregate.estimate - WEIGHTS @ ROWS) ** 2)


@pytest.mark.parametrize("packing", ["real", "iq"])
@pytest.mark.parametrize("antennas", [2, 8])
@pytest.mark.parametrize("mirrors", [{"count": 0}, {"count": 3, "model": "coupled"}])
def test_measured_mse_matches_the_plan_and_approaches_its_lower_bound(packing, antennas, mirrors):
    result = run_new_scheme(open_bench(antennas=antennas, mirrors=mirrors, **PERFECT_CSI), packing=packing)
    assert compute_mse(result) == pytest.approx(result.metrics["plan_mse"], rel=0.04)
    assert compute_mse(result) == pytest.approx(result.predicted_error, rel=0.04)
    assert result.metrics["lower_bound"] <= result.metrics["plan_mse"] < 1.05 * result.metrics["lower_bound"]


def test_two_beams_use_the_air_time_of_one():
    result = run_new_scheme(open_bench(antennas=8, **PERFECT_CSI), packing="iq")
    assert (result.metrics["beams"], result.metrics["states"]) == ([2], [0])
    assert result.cost.payload_uses == LENGTH / 2
    assert np.shape(result.snapshot["powers"]) == np.shape(result.snapshot["gains_db"]) == (DEVICE_COUNT, 1)


@pytest.mark.parametrize("packing", ["real", "iq"])
def test_the_prediction_includes_csi_errors_in_the_line_code(packing):
    overrides = {"antennas": 4, "max_power": 1000, "csi_error_db": -25}
    results = [run_new_scheme(open_bench(seed, **overrides), packing=packing) for seed in range(20)]
    assert np.mean([compute_mse(aggregate) for aggregate in results]) == pytest.approx(
        np.mean([aggregate.predicted_error for aggregate in results]), rel=0.15
    )


def test_states_and_beams_are_selected_jointly():
    link = open_bench(antennas=3, mirrors={"count": 4}, **PERFECT_CSI)
    gains = link.channel_model.compute_gains(state_of(np.arange(16)[:, None], antennas=np.arange(3)).ravel()).reshape(
        DEVICE_COUNT, 16, 3
    )
    bounds = [beam_plan(gains[:, [mask]], weights=WEIGHTS).lower_bound for mask in range(16)]
    result = run_new_scheme(link, packing="iq", phases=1)
    assert result.metrics["states"] == [np.argmin(bounds)]
    assert result.metrics["lower_bound"] == pytest.approx(min(bounds))


def test_more_antennas_raise_the_participant_count_in_training(monkeypatch):
    hold_max_noise_limit(monkeypatch)
    overrides = {"max_power": 0.002, "distances_m": np.linspace(1, 3, DEVICE_COUNT).tolist(), **PERFECT_CSI}
    one_antenna, many_antennas = (
        run_new_scheme(open_bench(antennas=antennas, **overrides), task="train") for antennas in (1, 16)
    )
    assert many_antennas.arriving_weight.mean() == pytest.approx(1)
    assert many_antennas.participants == DEVICE_COUNT > one_antenna.participants
    assert many_antennas.arriving_weight.std() < one_antenna.arriving_weight.std()
    assert compute_mse(many_antennas) < compute_mse(one_antenna) / 2


@pytest.mark.slow
@pytest.mark.parametrize("pilot_repeats", ["auto", 4])
@pytest.mark.parametrize("fading", ["static", "slow", "per_round"])
def test_a_restored_scheme_continues_bit_exactly(pilot_repeats, fading):
    bench = {"antennas": 3, "carriers_hz": CARRIERS_HZ, "mirrors": {"count": 2}, "fading": fading}
    scheme, resumed = (make_scheme({"pilot_repeats": pilot_repeats}) for _ in range(2))
    for round_index in (1, 2):
        run_round(scheme, open_bench(**bench), round_index)
    resumed.restore(scheme.state())
    for round_index in (3, 4):
        expected, actual = (run_round(instance, open_bench(**bench), round_index) for instance in (scheme, resumed))
        np.testing.assert_array_equal(expected.estimate, actual.estimate)
        assert expected.arriving_weight == pytest.approx(1, abs=0.1)


def test_a_second_carrier_lowers_the_mse():
    results = [
        [run_new_scheme(open_bench(seed, carriers_hz=CARRIERS_HZ[:count])) for seed in range(10)] for count in (1, 2)
    ]
    single_carrier_mse, two_carrier_mse = np.mean(
        [[compute_mse(aggregate) for aggregate in row] for row in results], axis=1
    )
    assert two_carrier_mse < 0.6 * single_carrier_mse
    assert CARRIERS_HZ in [aggregate.metrics["carriers_hz"] for aggregate in results[1]]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sum", "train"])
@pytest.mark.parametrize("scheme_settings", [{}, {"pilot_repeats": 4}, {"kind": "zero_forcing"}])
@pytest.mark.parametrize("bench", [{}, PERFECT_CSI, {"antennas": 2, "mirrors": {"count": 4}}])
@pytest.mark.parametrize("jammed_from", [0, 4])
def test_a_jammed_carrier_is_avoided(task, scheme_settings, bench, jammed_from):
    def run_rounds(interferers):
        scheme, link = (
            make_scheme(scheme_settings, task=task),
            open_bench(carriers_hz=CARRIERS_HZ, interferers=interferers, **bench),
        )
        return [run_round(scheme, link, round_index) for round_index in range(1, 6)]

    jammed_hz = run_rounds([])[2].metrics["carriers_hz"][0]
    for result in run_rounds([{"carrier_hz": jammed_hz, "inr_db": 40, "from_round": jammed_from}])[jammed_from and 3 :]:
        assert result.fault is None
        assert compute_mse(result) < 0.5 * WEIGHTS @ WEIGHTS  # On the jammed carrier the NMSE is close to 1.


def test_a_carrier_with_weak_interference_is_used_with_the_predicted_mse():
    link = open_bench(carriers_hz=CARRIERS_HZ, interferers=[{"carrier_hz": 915e6, "inr_db": 3}], **PERFECT_CSI)
    result = run_new_scheme(link, packing="iq")
    assert result.metrics["carriers_hz"] == CARRIERS_HZ
    assert compute_mse(result) == pytest.approx(result.predicted_error, rel=0.04)
    assert compute_mse(result) == pytest.approx(result.metrics["plan_mse"], rel=0.04)


@pytest.mark.parametrize(
    "scheme_settings",
    [{"kind": kind} for kind in ("truncated_inversion", "tdma", "majority_vote")] + [{"solver": "alternating"}],
)
def test_other_schemes_use_only_the_first_antenna_and_carrier(scheme_settings):
    result = run_new_scheme(open_bench(mirrors={"count": 2}, antennas=4, carriers_hz=CARRIERS_HZ), **scheme_settings)
    np.testing.assert_array_equal(
        result.estimate, run_new_scheme(open_bench(mirrors={"count": 2}), **scheme_settings).estimate
    )


def test_more_phases_than_states_on_all_carriers_are_rejected():
    with pytest.raises(InputError, match="the bench has 1 on each of 2 carriers"):
        run_new_scheme(open_bench(carriers_hz=CARRIERS_HZ), phases=3)


def test_zero_forcing_is_unbiased_and_its_beamformers_rank_as_published():
    link = open_bench(antennas=8, **PERFECT_CSI)
    results = [
        run_new_scheme(link, kind="zero_forcing", beamformer=name, threshold=0)
        for name in ("eigenvector", "sdr", "sca")
    ]
    for result in results:
        assert result.arriving_weight == pytest.approx(1)
        assert compute_mse(result) == pytest.approx(result.predicted_error, rel=0.04)
    errors = [compute_mse(result) for result in (*results, run_new_scheme(link))]
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize("threshold", [0.1, "auto"])
def test_zero_forcing_excludes_a_distant_device(threshold):
    link = open_bench(antennas=4, distances_m=[1] * (DEVICE_COUNT - 1) + [30], **PERFECT_CSI)
    result = run_new_scheme(link, kind="zero_forcing", threshold=threshold)
    assert result.arriving_weight == pytest.approx([DEVICE_COUNT / (DEVICE_COUNT - 1)] * (DEVICE_COUNT - 1) + [0])


def test_zero_forcing_on_one_antenna_is_truncated_inversion():
    actual, expected = (run_new_scheme(open_bench(), kind=kind) for kind in ("zero_forcing", "truncated_inversion"))
    np.testing.assert_array_equal(actual.estimate, expected.estimate)
