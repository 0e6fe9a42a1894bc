"""Analog schemes on subcarriers and under an average power constraint, against theory."""

import numpy as np
import pytest
from scipy.special import exp1

from hil.aggregation.task import VectorTask
from hil.errors import InputError
from hil.experiments.configuration.experiment import load_setup
from hil.link import state_of
from hil.updates import Dense

BENCH = {"backend": "symbol", "devices": 4, "subcarriers": 64, "delay_spread_s": 2e-5, "fading": "per_round"}
PERFECT_CSI = {"channel_knowledge": "perfect"}
SIGNS = np.random.default_rng(0).choice(np.float32([-1, 1]), (4, 4097))


def open_link(**bench):
    return load_setup({}, BENCH | bench).open_bench()


def run_sums(scheme, round_count, **bench):
    """Return the record and the estimate of each round."""
    setup = load_setup({"scheme": {"objective": "mse", "packing": "real"} | scheme}, BENCH | bench)
    task = VectorTask(Dense(SIGNS, np.arange(4)), np.full(4, 0.25))
    with setup.open_bench() as link:
        round_loop = setup.create_round_loop(link)
        rounds = [round_loop.run_round(index + 1, task) for index in range(round_count)]
    return [completed.record for completed in rounds], [completed.result.aggregate for completed in rounds]


def compute_mse(aggregates):
    return np.mean([(aggregate.estimate - SIGNS.mean(axis=0)) ** 2 for aggregate in aggregates])


def sound_subcarriers(link, repeat_count=1):
    sounding = link.sound(state_of(0, antennas=np.arange(link.info.gains_per_state)), repeat_count)
    return sounding, sounding.gains @ link.info.subcarrier_basis


def test_subcarriers_correlate_as_an_exponential_delay_profile():
    with open_link(devices=1600, delay_spread_s=1e-6, **PERFECT_CSI) as link:
        _, gains = sound_subcarriers(link)
    offsets_hz = np.arange(20) * 1e6 / 64
    actual = np.abs(np.mean(gains[:, :1].conj() * gains[:, :20], axis=0))
    assert actual == pytest.approx(1 / np.hypot(1, 2 * np.pi * 1e-6 * offsets_hz), abs=0.08)


def test_pilots_are_charged_for_each_coefficient_and_have_the_reported_error():
    with open_link(devices=100, delay_spread_s=1e-6, **PERFECT_CSI) as link:
        _, expected = sound_subcarriers(link)
    with open_link(devices=100, delay_spread_s=1e-6) as link:
        sounding, gains = sound_subcarriers(link, 4)
    assert 4 < link.info.gains_per_state < 12
    assert sounding.cost.channel_uses == 100 * 4 * link.info.gains_per_state
    assert np.mean(np.abs(gains - expected) ** 2) == pytest.approx(sounding.gain_variance.mean(), rel=0.15)


@pytest.mark.parametrize("packing", ["real", "iq"])
def test_default_scheme_reaches_its_lower_bound(packing):
    records, aggregates = run_sums({"packing": packing}, 10, max_power=2, **PERFECT_CSI)
    assert compute_mse(aggregates) == pytest.approx(np.mean([record["lower_bound"] for record in records]), rel=0.04)


@pytest.mark.parametrize("kind", ["mirror", "truncated_inversion"])
def test_predicted_error_holds_with_pilots_and_mirrors(kind):
    _, aggregates = run_sums({"kind": kind, "states": "best"}, 10, mirrors={"count": 2})
    assert compute_mse(aggregates) == pytest.approx(np.mean([item.predicted_error for item in aggregates]), rel=0.1)
    assert not any(aggregate.cost.resends for aggregate in aggregates)


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0.1, 0.5])
def test_broadband_aggregation_has_the_truncated_share_and_snr_of_zhu_wang_and_huang(threshold):
    bench = {"power_constraint": "average", "max_power": 0.2, "distances_m": [1, 1, 1, 2], **PERFECT_CSI}
    records, aggregates = run_sums({"kind": "truncated_inversion", "threshold": threshold}, 150, **bench)
    share, snr = 1 - np.exp(-threshold), 0.2 * 2**-3 / exp1(threshold)
    assert np.mean([record["truncated_share"] for record in records]) == pytest.approx(share, rel=0.05)
    assert np.mean([record["received_power"] for record in records[30:]]) == pytest.approx(snr, rel=0.06)
    assert compute_mse(aggregates[30:]) == pytest.approx(share / 4 + 0.5 / snr / 4**2, rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mirror", "truncated_inversion"])
@pytest.mark.parametrize("subcarrier_count", [1, 64])
def test_average_power_holds_after_every_round_and_lowers_the_error(kind, subcarrier_count):
    bench = {"subcarriers": subcarrier_count, "delay_spread_s": 2e-7, "max_power": 5, **PERFECT_CSI}
    powers, errors = {}, {}
    for constraint in "burst", "average":
        records, aggregates = run_sums({"kind": kind}, 30, power_constraint=constraint, **bench)
        powers[constraint] = np.array([record["device_energy"] for record in records]) / (4097 / 1e6 * 5)
        errors[constraint] = compute_mse(aggregates)
    assert powers["burst"].max() <= 1 + 1e-6 < 1.5 < powers["average"].max()
    assert (np.arange(1, 31) + 1e-6 >= powers["average"].cumsum(axis=0).T).all()
    assert errors["average"] < errors["burst"]


@pytest.mark.parametrize(
    ("scheme", "message"),
    [({"kind": "tdma"}, "Tdma does not support"), ({"phases": 2}, "1 phase"), ({"solver": "alternating"}, "optimal")],
)
def test_unsupported_scheme_is_rejected(scheme, message):
    with pytest.raises(InputError, match=message):
        run_sums(scheme, 1, mirrors={"count": 1})


def test_manual_page_runs(run_manual_page, capsys):
    run_manual_page("docs/broadband.md")
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(1 - np.exp(-0.1), abs=0.02)
