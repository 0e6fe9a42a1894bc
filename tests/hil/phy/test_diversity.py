"""A second receive channel and further carriers on simulated radios."""

import json

import numpy as np
import pytest

from hil.bench.opening import open_link
from hil.errors import InputError
from hil.experiments.replay import replay
from hil.experiments.summation import sum_vectors
from hil.link import Burst, state_of
from hil.phy.io.beamformer import Beamformer, encode_beam_states
from hil.updates import Dense
from tests.hil.phy.support import SumRunner, generate_rows, load_waveform_bench

pytestmark = pytest.mark.slow

CARRIERS_HZ = [915e6, 935e6]
ROWS = generate_rows(3, 9000)
JAMMER = {"kind": "interferer", "carrier_hz": 915e6, "duration_s": None}


def load_small_bench(**overrides):
    return load_waveform_bench(**{"devices": 3, "mirrors": {"count": 0}, "clock": "stock"} | overrides)


def measure_nmse_db(**overrides):
    with open_link(load_small_bench(**overrides)) as link:
        return SumRunner(link).run_round(ROWS)


@pytest.mark.parametrize(
    ("fault", "diversity"),
    [
        ({"kind": "fade", "radio": 1}, {"antennas": 2}),
        ({"kind": "fade", "radio": 1, "carrier_hz": 915e6}, {"carriers_hz": CARRIERS_HZ}),
        (JAMMER | {"power_db": -10}, {"carriers_hz": [915e6, 2.45e9], "clock": "tcxo"}),
    ],
)
def test_second_antenna_or_carrier_lowers_nmse_by_10_db(fault, diversity):
    assert measure_nmse_db(faults=[fault], **diversity) < measure_nmse_db(faults=[fault]) - 10


@pytest.mark.parametrize(
    "overrides",
    [
        {"faults": [{"kind": "fade", "radio": 1, "gain_db": -100}], "antennas": 2},
        {"faults": [{"kind": "fade", "radio": 1, "gain_db": -100, "carrier_hz": 915e6}], "carriers_hz": CARRIERS_HZ},
        {"faults": [JAMMER | {"power_db": 40}], "carriers_hz": CARRIERS_HZ},
    ],
)
def test_link_locks_on_the_usable_antenna_or_carrier(overrides):
    assert measure_nmse_db(**overrides) < -25


@pytest.mark.parametrize("power_db", [0, 40])
def test_scheme_changes_carrier_when_a_jammer_starts(power_db):
    with open_link(load_small_bench(carriers_hz=CARRIERS_HZ)) as link:
        runner = SumRunner(link)
        runner.run_round(ROWS)
        (selected_hz,) = runner.aggregate.metrics["carriers_hz"]
        link.rig.air.plant(JAMMER | {"carrier_hz": selected_hz, "power_db": power_db})
        runner.run_round(ROWS)
        assert runner.run_round(ROWS) < -25
        assert selected_hz not in runner.aggregate.metrics["carriers_hz"]


def test_burst_on_two_carriers_is_summed_and_charged_for_retuning():
    rows = Dense(ROWS, np.arange(3))
    with open_link(load_small_bench(carriers_hz=CARRIERS_HZ, clock="shared")) as link:
        sounding = link.sound(state_of(0, np.arange(2)), 1)
        precoders = np.abs(sounding.gains).min() / 2 / sounding.gains
        combiner = np.array([1, 3]) / (2 * np.abs(sounding.gains).min())
        single_carrier = link.send(Burst("real", rows, sounding.states[1:], precoders[:, 1:], combiner[1:]))
        before_s = link.rig.air.time_s
        dual_carrier = link.send(Burst("real", rows, sounding.states, precoders, combiner))
        assert dual_carrier.cost.air_time_s == pytest.approx(link.rig.air.time_s - before_s, abs=0.1)
        assert dual_carrier.cost.air_time_s - 2 * single_carrier.cost.air_time_s == pytest.approx(
            link.info.retune_s, rel=0.35
        )
    assert np.mean((dual_carrier.values - ROWS.sum(axis=0)) ** 2) < 0.02
    np.testing.assert_allclose(dual_carrier.gains.mean(axis=0), sounding.gains, rtol=0.1)
    assert dual_carrier.epoch == sounding.epoch


def test_short_updates_use_one_carrier_when_retuning_costs_too_much():
    with open_link(load_small_bench(carriers_hz=CARRIERS_HZ, mirrors={"count": 2})) as link:
        runner = SumRunner(link)
        for _ in range(4):
            runner.run_round(ROWS)
    assert len(set(runner.aggregate.metrics["carriers_hz"])) == 1
    assert runner.aggregate.cost.air_time_s < link.info.retune_s


def test_sum_uses_and_records_both_carriers_if_each_has_a_deep_fade(tmp_path):
    fades = [{"kind": "fade", "radio": radio, "gain_db": -35, "carrier_hz": CARRIERS_HZ[radio]} for radio in (0, 1)]
    overrides = {"backend": "waveform", "devices": 3, "carriers_hz": CARRIERS_HZ, "faults": fades}
    result = sum_vectors(ROWS, overrides, record=tmp_path)
    assert result.nmse_db < -25
    assert sorted(result.metrics["carriers_hz"]) == CARRIERS_HZ
    assert [replay(path).values.shape for path in tmp_path.glob("*.sigmf-meta")] == [ROWS[0].shape] * 2


@pytest.mark.parametrize("seed", range(2))
def test_carrier_with_excessive_phase_noise_is_not_selected(seed):
    with open_link(load_small_bench(carrier_hz=2.45e9, carriers_hz=[2.45e9, 915e6]), seed) as link:
        runner = SumRunner(link)
        assert runner.run_round(ROWS) < -25
    assert runner.aggregate.metrics["carriers_hz"] == [915e6]


def test_restored_link_gives_identical_results():
    bench = load_small_bench(antennas=2, carriers_hz=CARRIERS_HZ, faults=[JAMMER | {"power_db": -10}])
    with open_link(bench) as link, open_link(bench) as resumed_link:
        runner, resumed = SumRunner(link), SumRunner(resumed_link)
        runner.run_round(ROWS)
        resumed_link.restore(link.state())
        resumed.scheme.restore(runner.scheme.state())
        resumed.round_index = 1
        assert resumed.run_round(ROWS) == runner.run_round(ROWS) < -25
        assert resumed.aggregate.cost == runner.aggregate.cost


def test_beamformed_recording_replays_and_stores_its_carrier(tmp_path):
    overrides = {"backend": "waveform", "devices": 3, "antennas": 2, "carriers_hz": CARRIERS_HZ}
    result = sum_vectors(ROWS, overrides | {"faults": [JAMMER]}, record=tmp_path)
    np.testing.assert_allclose(replay(tmp_path).values, result.values, atol=1e-4)
    (metadata_path,) = tmp_path.glob("*.sigmf-meta")
    assert json.loads(metadata_path.read_text())["captures"][0]["core:frequency"] == 935e6


class FakeArrayReceiver:
    name = "two channels"

    def __init__(self, block):
        self.block, self.backlog_count = block, 0

    def read_antennas(self):
        return self.block

    def backlog(self):
        return self.backlog_count


def test_beam_applies_only_to_later_blocks_and_preserves_clipping():
    block = np.array([[0.1, 0.2j], [1, -0.5], [0.3, 0]], np.complex64)
    receiver, beam = FakeArrayReceiver(block), np.array([0.6, 0.8j])
    beamformer, receiver.backlog_count = Beamformer(receiver, None), 1
    beamformer.apply(int(encode_beam_states(np.array([0]), beam[None])[0]))
    np.testing.assert_array_equal(beamformer.read(), block[:, 0])
    np.testing.assert_allclose(beamformer.read(), [0.22, 1, 0.18], atol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"antennas": 3}, "1 or 2 receive channels"), ({"carriers_hz": [935e6, 915e6]}, "must begin with carrier_hz")],
)
def test_invalid_antenna_and_carrier_settings_are_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        load_small_bench(**overrides)
