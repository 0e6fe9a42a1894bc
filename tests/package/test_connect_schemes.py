"""`air.estimate_channel`, and schemes that change between calls of `air.mean`."""

import numpy as np
import pytest

import airsum
from hil.bench.settings import load_bench
from hil.schemes.ideal import Ideal
from sim_backend.symbol import SymbolLink

pytestmark = pytest.mark.slow

BENCH = {"backend": "symbol", "devices": 3, "mirrors": {"count": 2}, "max_power": 1e4, "fading": "per_round"}
UPDATES = list(np.random.default_rng(0).normal(size=(3, 2000)))


class CountingScheme(Ideal):
    call_count = 0

    def aggregate(self, updates, weights, link, rng):
        self.call_count += 1
        aggregate = super().aggregate(updates, weights, link, rng)
        aggregate.metrics["call_count"] = self.call_count
        return aggregate


def test_the_estimate_is_the_channel_of_the_next_round_and_does_not_change_it():
    true_channel = SymbolLink(load_bench(BENCH), 0).channel_model
    with airsum.connect(BENCH) as air, airsum.connect(BENCH) as other_air:
        for round_index in (1, 2):
            expected = true_channel.compute_gains(np.arange(4), round_index)
            np.testing.assert_allclose(air.estimate_channel(), expected, atol=0.01)
            np.testing.assert_allclose(air.estimate_channel([3, 0]), expected[:, [3, 0]], atol=0.01)
            np.testing.assert_array_equal(air.mean(UPDATES), other_air.mean(UPDATES))
    with pytest.raises(airsum.InputError, match="closed"):
        air.estimate_channel([0])


@pytest.mark.parametrize("states", [[], [4], [-1], [2**32], [2**70], [0.5], [True], "best", 0, [[0], [1, 2]]])
def test_invalid_states_are_rejected(states):
    with airsum.connect(BENCH) as air, pytest.raises(airsum.InputError, match="state"):
        air.estimate_channel(states)


def test_a_scheme_applies_to_one_call_and_inherits_no_setting():
    with airsum.connect(BENCH, scheme={"kind": "mirror", "states": [1], "packing": "real"}) as air:
        for scheme in ({"states": [3], "packing": "iq"}, None, {"phases": 2, "objective": "mse"}):
            air.mean(UPDATES, scheme=scheme)
        with pytest.raises(airsum.InputError, match="unknown scheme"):
            air.mean(UPDATES, scheme="mirrors")
    assert [(record["states"], record["packing"]) for record in air.rounds[:2]] == [([3], "iq"), ([1], "real")]
    assert len(air.rounds[2]["states"]) == 2


def test_each_scheme_keeps_its_state_between_its_calls():
    with airsum.connect(BENCH) as air:
        for scheme in (CountingScheme, "tdma", {"kind": CountingScheme}):
            air.mean(UPDATES, scheme=scheme)
    assert [record.get("call_count") for record in air.rounds] == [1, None, 2]


def test_schemes_alternate_on_radios_without_losing_the_lock_or_accuracy():
    bench = {"backend": "waveform", "devices": 3, "carrier_hz": 915e6, "clock": "ocxo", "mirrors": {"count": 1}}
    bench |= {"gains": {0: [[0, 0], [-20, 0], [0, 0]], 1: [[0, 0], [0, 90], [0, 45]]}, "snr_db": 25}
    with airsum.connect(bench) as air:
        for _ in range(2):
            gains = air.estimate_channel([0, 1])
            for state in (0, 1):
                air.mean(UPDATES, scheme={"states": [state], "objective": "mse", "packing": "real"})
    assert 20 * np.log10(abs(gains[1, 1] / gains[1, 0])) == pytest.approx(20, abs=2)
    nmse_db = air.table["nmse_db"].to_numpy().reshape(2, 2)
    assert (nmse_db[:, 0] - nmse_db[:, 1] > 15).all()
    assert nmse_db[1] == pytest.approx(nmse_db[0], abs=2)
    assert not air.table["relocks"].any()
