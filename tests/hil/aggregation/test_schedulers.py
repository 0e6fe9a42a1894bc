"""Schedulers, computing times, deadlines and the accounting of energy."""

from dataclasses import dataclass

import numpy as np
import pytest

import airsum
from hil.aggregation.schedulers import Scheduler
from hil.aggregation.task import TaskReport
from hil.errors import AirsumError, InputError
from hil.experiments.configuration.experiment import load_setup
from hil.updates import Dense

BENCH = {"backend": "symbol", "devices": 4, "max_power": 1e4, "distances_m": [4, 1, 3, 2], "fading": "none"}
ROWS = np.random.default_rng(0).choice(np.float32([-1, 1]), (4, 200))


class RowTask:
    """Sends the rows of the selected devices."""

    def compute_updates(self, round_index, devices):
        return Dense(ROWS[devices], devices), np.full(len(devices), 1 / len(devices))

    def apply_result(self, result):
        return TaskReport({"devices": result.updates.senders.tolist()})


@dataclass
class FixedScheduler(Scheduler):
    devices: object

    def choose_devices(self, context):
        return self.devices


def run_rounds(training, round_count, scheme="ideal", **bench):
    setup = load_setup({"training": training, "scheme": scheme}, BENCH | bench)
    with setup.open_bench() as link:
        round_loop = setup.create_round_loop(link)
        return [round_loop.run_round(index + 1, RowTask()).record for index in range(round_count)]


def test_round_robin_cycles_without_pilots():
    records = run_rounds({"scheduler": "round_robin", "devices_per_round": 3}, 3)
    assert [record["devices"] for record in records] == [[0, 1, 2], [0, 1, 3], [0, 2, 3]]
    assert records[-1]["energy"] == 0


def test_best_channel_chooses_the_nearest_devices_and_pays_for_all_pilots():
    (record,) = run_rounds({"scheduler": "best_channel", "devices_per_round": 2}, 1)
    pilot_energy = 1e4 * 4 * 16 / 1e6
    assert (record["devices"], record["channel_uses"]) == ([1, 3], 4 * 16 + 100)
    assert record["device_energy"] == pytest.approx([pilot_energy] * 2)
    assert record["idle_device_energy"] == pytest.approx([pilot_energy, 0, pilot_energy, 0])


def test_proportional_fair_shares_rounds_evenly_and_uses_good_channels():
    training, bench = {"scheduler": "proportional_fair", "devices_per_round": 1}, {"fading": "per_round"}
    devices = [record["devices"][0] for record in run_rounds(training, 200, **bench)]
    with load_setup({}, BENCH | bench).open_bench() as link:
        model = link.channel_model
    gains = [model.compute_gains(np.array([0]), index)[device, 0] for index, device in enumerate(devices, 1)]
    assert np.bincount(devices) == pytest.approx([50] * 4, abs=10)
    assert np.mean(np.abs(gains) ** 2 / model.mean_power_gains[devices]) > 1.7  # The maximum of four has 2.08.


def test_scheduler_sees_energy_and_history():
    contexts = []

    class Recording(Scheduler):
        def choose_devices(self, context):
            contexts.append(context)
            return [2, 0] if context.round_index == 1 else [2]

    records = run_rounds({"scheduler": Recording}, 3, scheme="mirror")
    context = contexts[-1]
    assert context.selection_counts.tolist() == context.used_counts.tolist() == [1, 0, 2, 0]
    assert context.last_selected_rounds.tolist() == [1, 0, 2, 0]
    assert context.energy.sum() == pytest.approx(records[1]["energy"])


@pytest.mark.parametrize("devices", [[], [0, 0], [4], [-1], [0.5], [True], None, [[0]]], ids=str)
def test_invalid_choice_is_rejected(devices):
    with pytest.raises(AirsumError, match="round 1: the scheduler gave the devices"):
        run_rounds({"scheduler": FixedScheduler(devices)}, 1)


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"scheduler": "best_chanel"}, "did you mean best_channel"),
        ({"scheduler": FixedScheduler}, "required arguments"),
        ({"scheduler": "pathlib:Path"}, "not a subclass"),
        ({"compute_time_s": [1, 2]}, "2 times for 4 devices"),
        ({"compute_time_s": 2, "deadline_s": 1}, "no device can meet it"),
    ],
)
def test_invalid_settings_are_rejected(training, message):
    with pytest.raises(InputError, match=message):
        run_rounds(training, 1)


@pytest.mark.parametrize(
    ("deadline_s", "devices", "wait_s"), [(None, [0, 1, 2, 3], 4), (2.5, [0, 2], 2.5), (9, [0, 1, 2, 3], 4)]
)
def test_server_waits_for_the_slowest_device_or_the_deadline(deadline_s, devices, wait_s):
    record = run_rounds({"compute_time_s": [1, 4, 2, 3], "deadline_s": deadline_s}, 2)[-1]
    assert record["devices"] == devices
    assert record["elapsed_s"] == pytest.approx(2 * wait_s + record["air_time_s"])


def test_wait_with_jitter_is_the_maximum_of_exponential_times():
    records = run_rounds({"compute_time_s": 2, "compute_jitter": 0.5}, 400)
    assert records[-1]["elapsed_s"] / 400 == pytest.approx(2 + 1 + 1 / 2 + 1 / 3 + 1 / 4, rel=0.05)


def test_server_waits_for_the_first_device_if_none_meets_the_deadline():
    (record,) = run_rounds({"compute_time_s": 1, "compute_jitter": 100, "deadline_s": 1}, 1)
    assert len(record["devices"]) == 1
    assert record["elapsed_s"] > 1.01


def test_device_energy_follows_channel_inversion_and_adds_up():
    scheme = {"kind": "truncated_inversion", "threshold": 0}
    (record,) = run_rounds({}, 1, scheme, channel_knowledge="perfect")
    assert record["device_energy"] == pytest.approx(1e4 * 100 / 1e6 * (np.array([4, 1, 3, 2]) / 4) ** 3)
    (record,) = run_rounds({}, 1, scheme)
    assert record["device_energy"].sum() == pytest.approx(record["energy"])


def test_energy_limit_rejects_a_scheme_without_energy():
    with pytest.raises(InputError, match="uses no energy"):
        airsum.run(bench=BENCH, model="logistic", scheme="ideal", rounds=None, energy=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mirror", "truncated_inversion"])
@pytest.mark.usefixtures("skip_reports")
def test_run_with_every_feature_resumes_exactly(kind, tmp_path):
    bench = BENCH | {"fading": "static", "doppler_hz": 2, "subcarriers": 8, "power_constraint": "average"}
    training = {"scheduler": "proportional_fair", "devices_per_round": 3, "compute_time_s": 0.1, "compute_jitter": 1}
    settings = {"bench": bench, "model": "logistic", "scheme": kind, "training": training, "rounds": None}
    expected = airsum.run(**settings, elapsed_s=2).table
    airsum.run(**settings, elapsed_s=1, out=tmp_path / "run")
    actual = airsum.run(**settings, elapsed_s=2, out=tmp_path / "run", resume=True).table
    assert expected["elapsed_s"].iloc[-2] < 2 <= expected["elapsed_s"].iloc[-1]
    assert actual[["elapsed_s", "energy"]].equals(expected[["elapsed_s", "energy"]])
    assert actual["loss"].iloc[-1] == expected["loss"].iloc[-1]


@pytest.mark.slow
def test_sweep_compares_at_equal_elapsed_time_and_energy():
    settings = {"bench": BENCH, "model": "logistic", "rounds": None, "energy": 100, "evaluate_every": 1}
    result = airsum.sweep(grid={"training.compute_time_s": [0.1, 0.2]}, workers=1, **settings)
    assert {"At equal elapsed time", "At equal energy"} <= {table.heading for table in result.tables.values()}
    assert result.table["energy"].max() == pytest.approx(100, rel=0.5)


def test_manual_page_runs(run_manual_page, capsys):
    run_manual_page("docs/scheduling.md")
    assert "device_energy" in capsys.readouterr().out
