from dataclasses import replace

import numpy as np
import pytest

from hil.errors import InputError
from hil.schemes.registry import make_scheme
from hil.updates import Dense
from sim_backend.symbol import SymbolBench, SymbolLink

GAINS = np.array([[1j, 0.1], [0.2, -0.5], [2, 0.3j]])
WEIGHTS = np.array([0.5, 0.3, 0.2])
LENGTH = 40_000


def create_link(gains, **overrides):
    bench = SymbolBench(backend="symbol", devices=len(gains), mirrors={"count": 1}, **overrides)
    link = SymbolLink(bench, seed=0)
    link.channel_model.compute_gains = lambda states, round_index: gains[:, states]
    return link


def run_round(link, **scheme_settings):
    rows = np.random.default_rng(0).standard_normal((3, LENGTH))
    scheme = make_scheme({"kind": "tdma"} | scheme_settings, task="sum")
    aggregate = scheme.aggregate(Dense(rows, np.arange(3)), WEIGHTS, link, np.random.default_rng(1))
    return aggregate, np.mean((aggregate.estimate - WEIGHTS @ rows) ** 2)


@pytest.mark.parametrize(("packing", "noise_power", "slots"), [("real", 0.5, 3), ("iq", 1.0, 1.5)])
def test_each_device_has_a_slot_in_its_best_state_with_minimum_mse(packing, noise_power, slots):
    aggregate, error = run_round(create_link(GAINS, channel_knowledge="perfect"), packing=packing)
    snr = 20 * np.array([1, 0.25, 4]) / noise_power
    assert aggregate.metrics["states"] == [0, 1, 0]
    assert aggregate.cost.payload_uses == slots * LENGTH
    assert error == pytest.approx(WEIGHTS**2 @ (1 / (1 + snr)), rel=0.03)


def test_listed_states_are_used_with_the_predicted_error():
    aggregate, error = run_round(create_link(GAINS), states=[1])
    assert aggregate.metrics["states"] == [1, 1, 1]
    assert error == pytest.approx(aggregate.predicted_error, rel=0.15)


def test_sharing_a_transmitter_does_not_change_the_error():
    shared_link = create_link(GAINS)
    shared_link.info = replace(shared_link.info, transmitters=1)
    assert run_round(shared_link)[0].predicted_error == pytest.approx(run_round(create_link(GAINS))[0].predicted_error)


def test_too_many_devices_are_rejected():
    with pytest.raises(InputError, match="at most 512 devices"):
        make_scheme({"kind": "tdma"}).check(create_link(np.ones((513, 2))).info)
