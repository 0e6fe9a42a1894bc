"""`noma` and `orthogonal` on the symbol bench."""

from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest

from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.experiments.run import run
from hil.schemes.digital import curves, slot_receiver
from hil.schemes.digital.modes import MODES
from hil.schemes.registry import make_scheme
from hil.updates import Dense
from sim_backend.symbol import SymbolLink
from tests.hil.schemes.digital.quantized_rows import compute_quantized_rows

CONFIGS = Path(__file__).parents[4] / "configs"
DECODED_NOMA = {"kind": "noma", "coding": "ldpc"}
ALLOCATIONS = ["fastest", "least_energy", "dynamic", "fixed", "full_search", "iterative"]


class RecordingLink(SymbolLink):
    """Records its bursts, and calls `corrupt` to modify the received values in place."""

    def __init__(self, bench="noma", seed=0, gains=None, corrupt=None, **overrides):
        super().__init__(load_bench(CONFIGS / f"benches/{bench}.yaml", overrides), seed)
        self.bursts, self._corrupt = [], corrupt
        if gains is not None:
            self.channel_model.compute_gains = lambda states, round_index: np.array(gains, dtype=complex)[:, states]

    def send(self, burst):
        self.bursts.append(burst)
        reception = super().send(burst)
        if self._corrupt:
            self._corrupt(reception.values[0], burst, len(self.bursts))
        return reception


def create_unit_link(gains, **overrides):
    """Return a link with `gains`, (devices, states), a power budget of 1 and a noise power of 1."""
    mirrors = {"count": len(gains[0]).bit_length() - 1}
    return RecordingLink("paper", gains=gains, devices=len(gains), max_power=1, mirrors=mirrors, **overrides)


def run_round(link, scheme=None, *, length=1500, round_index=1, senders=None, **scheme_settings):
    """Return the aggregate and the expected estimate: the mean of the delivered senders' quantized updates."""
    senders = np.arange(link.info.devices) if senders is None else np.array(senders)
    rows = np.random.default_rng(round_index).standard_t(3, (len(senders), length))
    weights = np.linspace(1, 2, len(senders)) / np.linspace(1, 2, len(senders)).sum()
    link.begin_round(round_index)
    scheme = scheme or make_scheme(DECODED_NOMA | scheme_settings)
    aggregate = scheme.aggregate(Dense(rows, senders), weights, link, np.random.default_rng(round_index))
    rng, delivered_weights = np.random.default_rng(round_index), weights * (1 - np.array(aggregate.metrics["left_out"]))
    quantized = compute_quantized_rows(rows, senders, scheme.settings.bits, rng)
    return aggregate, pytest.approx(delivered_weights @ quantized / (delivered_weights.sum() or 1), abs=1e-5)


def generate_noise(sample_count, power, seed=0):
    return np.random.default_rng(seed).standard_normal(2 * sample_count).view(complex) * np.sqrt(power / 2)


@pytest.mark.parametrize("allocation", ALLOCATIONS)
def test_every_allocation_delivers_exactly_and_within_the_total_power(allocation):
    link = RecordingLink()
    aggregate, expected = run_round(link, allocation=allocation, deadline_s=0.02, total_power=0.005)
    assert aggregate.estimate == expected
    assert aggregate.participants == 3
    assert [len(burst.payload.senders) for burst in link.bursts] == [3]
    assert np.sum(np.abs(link.bursts[0].precoders) ** 2) <= 0.005 * (1 + 1e-9)
    assert max(aggregate.metrics["raw_ber"]) > 0.01


@pytest.mark.parametrize(("allocation", "states"), [("fastest", "best"), ("dynamic", "best"), ("fastest", "random")])
def test_all_twenty_devices_of_the_paper_bench_are_decoded(allocation, states):
    aggregate, expected = run_round(RecordingLink("paper"), length=400, allocation=allocation, states=states)
    assert aggregate.participants == 20
    assert aggregate.estimate == expected


@pytest.mark.parametrize(("bits", "length"), [(2, 1), (5, 755), (16, 237)])
def test_other_bit_depths_are_exact_for_a_subset_of_devices(bits, length):
    aggregate, expected = run_round(RecordingLink(), length=length, bits=bits, senders=[2, 0])
    assert aggregate.participants == 2
    assert aggregate.estimate == expected


def test_the_rate_rises_with_the_sinr_up_to_the_fastest_mode():
    rounds = [run_round(create_unit_link([[10 ** (snr_db / 20)]]), length=400) for snr_db in (-12, 0, 15, 60)]
    assert all(aggregate.participants == 1 and aggregate.estimate == expected for aggregate, expected in rounds)
    rates = [aggregate.metrics["bits_per_symbol"][0] for aggregate, _ in rounds]
    assert rates == pytest.approx([0.05, 0.7, 4, 6.67], rel=0.35)
    assert rounds[-1][0].metrics["sinr_db"] == pytest.approx([MODES[-1].threshold_db + 0.5])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("coding", "allocation"), [("ldpc", "fastest"), ("ldpc", "dynamic"), ("none", "fastest")])
def test_delivery_is_exact_with_negligible_noise(coding, allocation):
    aggregate, expected = run_round(RecordingLink(noise_power=1e-60), length=400, coding=coding, allocation=allocation)
    assert (aggregate.participants, aggregate.estimate) == (3, expected)


def test_least_energy_meets_its_deadline_on_the_coded_link():
    fastest, _ = run_round(RecordingLink())
    low_energy, _ = run_round(RecordingLink(), allocation="least_energy", deadline_s=0.02)
    assert 0.015 < low_energy.cost.payload_uses / 1e6 <= 0.02
    assert sum(low_energy.metrics["device_energy"]) < sum(fastest.metrics["device_energy"]) / 4


def test_a_device_with_no_feasible_mode_in_its_group_gets_a_separate_slot():
    aggregate, expected = run_round(create_unit_link([[100], [1]]), allocation="dynamic")
    assert (aggregate.metrics["groups"], aggregate.participants) == (2, 2)
    assert aggregate.estimate == expected


@pytest.mark.parametrize("coding", ["ldpc", "curves"])
def test_a_device_with_zero_gain_is_reported_as_left_out(coding):
    aggregate, expected = run_round(create_unit_link([[10], [0], [20j]]), coding=coding)
    assert (aggregate.metrics["left_out"], aggregate.participants) == ([0, 1, 0], 2)
    assert aggregate.metrics["sinr_db"][1] is None
    assert aggregate.estimate == expected


def test_only_corrupt_blocks_are_retransmitted():
    def add_interference(values, burst, burst_count):
        if burst_count == 1:
            values[100:700] += generate_noise(600, 1e5)

    link = create_unit_link([[30], [10]], corrupt=add_interference)
    aggregate, expected = run_round(link, length=4000, margin_db=2)  # With this margin, noise corrupts no block.
    assert aggregate.metrics["resent_blocks"] == [1, 1]
    assert (aggregate.participants, aggregate.cost.resends) == (2, 1)
    assert aggregate.estimate == expected


def test_the_estimate_is_zero_if_every_burst_is_corrupt():
    def shift_by_one_symbol(values, burst, burst_count):
        values[:] = np.roll(values, 1)

    aggregate, _ = run_round(create_unit_link([[30], [10]], corrupt=shift_by_one_symbol), length=400, max_resends=2)
    assert (aggregate.participants, aggregate.cost.resends) == (0, 2)
    assert not aggregate.estimate.any()


def test_distortion_estimated_from_bursts_is_restored_from_a_checkpoint():
    def distort(values, burst, burst_count):
        values += values * generate_noise(len(values), 10**-2.5, burst_count)

    link, scheme = create_unit_link([[300], [200], [100]], corrupt=distort), make_scheme(DECODED_NOMA)
    first, expected = run_round(link, scheme)
    assert first.cost.resends > 0
    assert (first.participants, first.estimate) == (3, expected)
    resumed = make_scheme(DECODED_NOMA)
    resumed.restore(scheme.state())
    second, expected = run_round(link, resumed, round_index=2)
    assert (second.participants, second.cost.resends, second.estimate) == (3, 0, expected)
    assert min(second.metrics["bits_per_symbol"]) >= 2


@pytest.mark.parametrize("coding", ["ldpc", "none"])
@pytest.mark.parametrize("bits", [3, 8, 11])
def test_a_long_update_is_split_into_several_bursts(coding, bits, monkeypatch):
    monkeypatch.setattr(slot_receiver, "MAX_BURST_SYMBOLS", 3001)
    link = create_unit_link([[300], [20]])
    aggregate, expected = run_round(link, length=11_000, coding=coding, bits=bits, allocation="fixed")
    assert len(link.bursts) > 2
    assert max(burst.payload.length for burst in link.bursts) <= 3001
    assert aggregate.estimate == expected


def test_devices_that_share_a_transmitter_never_send_simultaneously():
    link = create_unit_link([[30]] * 5)
    link.info = replace(link.info, transmitters=2)
    aggregate, expected = run_round(link, senders=[0, 2, 3, 4])
    assert [burst.payload.senders.tolist() for burst in link.bursts] == [[0, 3], [2], [4]]
    assert aggregate.estimate == expected


def test_the_best_mirror_state_is_chosen_for_the_group_or_for_each_device():
    gains = [[30, 1, 10, 2], [1, 30, 10, 2]]
    noma_link, orthogonal_link = create_unit_link(gains), create_unit_link(gains)
    run_round(noma_link)
    aggregate, expected = run_round(orthogonal_link, kind="orthogonal")
    assert [burst.states.tolist() for burst in noma_link.bursts] == [[2]]
    assert [(burst.payload.senders.tolist(), burst.states.tolist()) for burst in orthogonal_link.bursts] == [
        ([0], [0]),
        ([1], [1]),
    ]
    assert aggregate.estimate == expected


def test_shannon_is_charged_by_the_papers_equations():
    link = create_unit_link([[np.sqrt(24)], [np.sqrt(6)]], channel_knowledge="perfect")
    aggregate, expected = run_round(link, length=472, coding="shannon", allocation="dynamic", exponent=0)
    # At half power each, the received powers are 12 and 3.
    # Both SINRs are 3, or 2 bit/symbol, for one block of 3,840 bits.
    assert aggregate.metrics["shannon_rate_bps"] == pytest.approx([2e6, 2e6])
    assert aggregate.metrics["shannon_energy"] == aggregate.metrics["device_energy"] == pytest.approx([0.96e-3] * 2)
    assert (aggregate.cost.air_time_s, aggregate.cost.energy) == pytest.approx((1.92e-3, 1.92e-3))
    assert aggregate.estimate == expected
    assert not link.bursts


def test_per_device_costs_match_the_round_cost():
    aggregate, _ = run_round(RecordingLink(channel_knowledge="perfect"), allocation="dynamic")
    metrics = aggregate.metrics
    assert sum(metrics["device_energy"]) == pytest.approx(aggregate.cost.energy, rel=0.02)
    assert max(metrics["device_air_time_s"]) == pytest.approx(aggregate.cost.air_time_s)
    assert np.greater(metrics["device_air_time_s"], metrics["shannon_time_s"]).all()


def test_uncoded_bit_errors_change_the_estimate():
    aggregate, expected = run_round(create_unit_link([[3], [2]]), coding="none")
    assert min(aggregate.metrics["raw_ber"]) > 0.01
    assert np.isfinite(aggregate.estimate).all()
    assert aggregate.estimate != expected


@pytest.mark.parametrize("settings", [{"allocation": "fastest"}, {"allocation": "dynamic"}, {"kind": "orthogonal"}])
def test_curves_charge_what_the_decoder_does_when_no_block_fails(settings, monkeypatch):
    monkeypatch.setattr(slot_receiver, "MAX_BURST_SYMBOLS", 5000)
    (decoded, _), (drawn, expected) = (
        run_round(RecordingLink(), length=4000, coding=coding, margin_db=2, **settings) for coding in ("ldpc", "auto")
    )
    assert (decoded.metrics["coding"], drawn.metrics["coding"]) == ("ldpc", "curves")
    assert drawn.estimate == expected
    assert astuple(drawn.cost) == pytest.approx(astuple(decoded.cost), rel=0.01)
    assert drawn.metrics["device_energy"] == pytest.approx(decoded.metrics["device_energy"], rel=0.05)
    # The last device to be decoded has only Gaussian noise, for which the formula holds.
    assert drawn.metrics["raw_ber"][2] == pytest.approx(decoded.metrics["raw_ber"][2], rel=0.3)


def test_a_block_that_the_curves_fail_also_fails_the_weaker_devices_block_under_it(monkeypatch):
    def fail_one_block(mode, sinrs):
        monkeypatch.undo()
        return np.arange(sinrs.size).reshape(sinrs.shape) == 2

    monkeypatch.setattr(curves, "compute_block_error_rates", fail_one_block)
    aggregate, expected = run_round(create_unit_link([[30], [10], [3]]), length=4000, coding="curves", margin_db=2)
    assert (aggregate.metrics["resent_blocks"], aggregate.cost.resends) == ([1, 1, 1], 1)
    assert aggregate.estimate == expected


@pytest.mark.parametrize(("coding", "snr_db"), [("ldpc", -21), ("curves", -21), ("curves", -45)])
def test_a_device_below_the_slowest_mode_arrives_and_pays_for_its_repetitions(coding, snr_db):
    aggregate, expected = run_round(create_unit_link([[10], [10 ** (snr_db / 20)]]), length=400, coding=coding)
    assert (aggregate.participants, aggregate.estimate) == (2, expected)
    shannon_time_s = 3840 / np.log2(1 + 10 ** (snr_db / 10)) / 1e6
    assert 1.3 < aggregate.metrics["device_air_time_s"][1] / shannon_time_s < 4


@pytest.mark.parametrize("kind", ["noma", "orthogonal"])
@pytest.mark.parametrize(("deadline_s", "expected"), [(1, [0, 1]), (20, [0, 0])])
def test_a_deadline_cuts_off_a_weak_device(kind, deadline_s, expected):
    link = create_unit_link([[10], [10 ** (-30 / 20)]])
    aggregate, _ = run_round(link, length=400, kind=kind, coding="curves", deadline_s=deadline_s)
    assert aggregate.metrics["left_out"] == expected


def test_every_device_of_the_example_cell_arrives():
    aggregate, expected = run_round(RecordingLink("cell"), coding="auto")
    assert (aggregate.participants, aggregate.estimate) == (20, expected)


def test_invalid_settings_are_rejected():
    with pytest.raises(InputError, match="needs deadline_s"):
        make_scheme({"kind": "noma", "allocation": "least_energy"})
    with pytest.raises(InputError, match="allocation: unknown key"):
        make_scheme({"kind": "orthogonal", "allocation": "dynamic"})
    for coding in "shannon", "curves":
        with pytest.raises(InputError, match="only on the symbol bench"):
            make_scheme({"kind": "noma", "coding": coding}).check(replace(RecordingLink().info, symbol_level=False))


@pytest.mark.slow
@pytest.mark.usefixtures("skip_reports")
def test_the_bundled_experiment_matches_the_ideal_scheme(tmp_path):
    def run_training(name, **overrides):
        experiment, bench = CONFIGS / "experiments/noma.yaml", CONFIGS / "benches/noma.yaml"
        return run(experiment, bench, tmp_path / name, overrides={"rounds": 6} | overrides).rounds[-1]

    noma, ideal = run_training("noma"), run_training("ideal", scheme={"kind": "ideal"})
    assert noma["accuracy"] == pytest.approx(ideal["accuracy"], abs=0.01)
    assert noma["nmse_db"] < -30
    for key in ("train_accuracy", "power", "sinr_db", "shannon_time_s", "device_energy", "raw_ber", "resent_blocks"):
        assert len(noma[key]) == 3
