from dataclasses import replace

import numpy as np
import pytest
import torch

import airsum
from airsum.air import WEIGHT_FIT_INTERVAL
from hil.aggregation.pipeline import AggregationPipeline
from hil.aggregation.round_loop import RoundLoop
from hil.aggregation.selection import DeviceSelector, RandomSelector, Selection
from hil.aggregation.task import TaskReport, VectorTask
from hil.aggregation.transforms.base import UpdateTransform
from hil.errors import AirsumError
from hil.experiments.configuration.experiment import Setup, load_setup
from hil.experiments.summation import sum_vectors
from hil.link import Cost
from hil.schemes.base import Aggregate, Scheme
from hil.updates import Dense

BENCH = {"backend": "symbol", "devices": 3}
ROWS = np.random.default_rng(0).standard_normal((3, 40))
TASK = VectorTask(Dense(ROWS, np.arange(3)), np.full(3, 1 / 3))


class AlternatingHalves(UpdateTransform):
    """Sends the even or the odd values in turn, and keeps the others as each device's residual."""

    def __init__(self):
        self.parity = 0

    def encode_update(self, updates, device_states, context):
        sent_rows = []
        for device, row in zip(updates.senders.tolist(), updates.each_row(), strict=True):
            state = device_states.read_state(device)
            residual = state.setdefault("residual", np.zeros_like(row))
            residual += row
            sent_rows.append(residual[self.parity :: 2].copy())
            residual[self.parity :: 2] = 0
            device_states.stage_state(device, state)
        return Dense(np.array(sent_rows), updates.senders)

    def decode_mean(self, aggregate, context):
        estimate = np.zeros(context.length)
        estimate[self.parity :: 2], self.parity = aggregate.estimate, 1 - self.parity
        return replace(aggregate, estimate=estimate, metrics=aggregate.metrics | {"values": len(aggregate.estimate)})

    def get_state(self):
        return {"parity": self.parity}

    def restore(self, state):
        self.parity = state["parity"]


class ScriptedScheme(Scheme):
    """Returns the exact mean, except that round 2 is skipped and that device 1 is lost in round 3."""

    round_count = 0

    def aggregate(self, updates, weights, link, rng):
        self.round_count += 1
        arriving_weight = np.array([1, self.round_count != 3, 1], float)
        estimate = updates.mix(weights * arriving_weight)
        return Aggregate(estimate, Cost(), 3, arriving_weight=arriving_weight, skipped=self.round_count == 2)


class SoundingRoundRobin(DeviceSelector):
    def __init__(self):
        self.next_device = 0

    def select_devices(self, round_index, link):
        return Selection(np.array([self.next_device]), link.sound(np.array([0]), 4).cost)

    def observe_round(self, result):
        self.next_device = int(result.used_devices[-1]) + 1

    def get_state(self):
        return {"next_device": self.next_device}

    def restore(self, state):
        self.next_device = state["next_device"]


class SelectedRows:
    def compute_updates(self, round_index, devices):
        return Dense(ROWS[devices], devices), np.ones(1)

    def apply_result(self, result):
        return TaskReport({})


@pytest.fixture
def link():
    with load_setup({}, BENCH).open_bench() as link:
        yield link


@pytest.fixture
def with_transform(monkeypatch):
    monkeypatch.setattr(Setup, "create_transforms", lambda *_: [AlternatingHalves()])
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)


def create_loop(link, transforms=(), selector=None, scheme=ScriptedScheme):
    pipeline = AggregationPipeline(load_setup({"scheme": scheme}, BENCH).create_scheme(), transforms, 0)
    return RoundLoop(link, pipeline, selector or RandomSelector(0, None), 5)


def test_a_residual_is_committed_only_if_the_round_used_its_device(link):
    loop = create_loop(link, [AlternatingHalves()])
    used_devices = [loop.run_round(index, TASK).result.used_devices.tolist() for index in (1, 2, 3)]
    assert used_devices == [[0, 1, 2], [], [0, 2]]
    states, is_odd = loop.get_state()["transforms"][0]["devices"], np.arange(40) % 2
    expected = ROWS * [1 - is_odd, is_odd, 1 - is_odd]
    np.testing.assert_array_equal([states[device]["residual"] for device in range(3)], expected)


def test_transforms_are_decoded_in_reverse_order_and_are_not_scored_as_channel_error(link):
    completed = create_loop(link, [AlternatingHalves(), AlternatingHalves()]).run_round(1, TASK)
    np.testing.assert_allclose(completed.result.aggregate.estimate, ROWS.mean(axis=0) * (np.arange(40) % 4 == 0))
    assert (completed.result.sent_updates.length, completed.record["nmse_db"]) == (10, -300)


def test_a_transform_that_does_not_restore_the_length_is_rejected(link):
    class Undecoded(AlternatingHalves):
        decode_mean = UpdateTransform.decode_mean

    with pytest.raises(AirsumError, match=r"round 1: Undecoded.decode_mean .* \(20,\), not \(40,\)"):
        create_loop(link, [Undecoded()]).run_round(1, TASK)


def test_a_selector_chooses_the_devices_pays_for_its_pilots_and_resumes(link):
    first, second, unsounded = (
        create_loop(link, selector=selector, scheme="ideal")
        for selector in (SoundingRoundRobin(), SoundingRoundRobin(), RandomSelector(0, 1))
    )
    record, baseline = (loop.run_round(1, SelectedRows()).json_record for loop in (first, unsounded))
    assert record["channel_uses"] - baseline["channel_uses"] == link.sound(np.array([0]), 4).cost.channel_uses > 0
    second.restore(first.get_state())
    assert (record["senders"], second.run_round(2, SelectedRows()).json_record["senders"]) == ([0], [1])


@pytest.mark.usefixtures("with_transform")
def test_a_run_with_a_transform_resumes_exactly(tmp_path):
    samples = torch.linspace(-1, 1, 60).reshape(30, 2), torch.arange(30) % 2
    keys = {"model": "logistic", "data": (samples, samples), "bench": BENCH, "training": {"devices_per_round": 2}}
    airsum.run(**keys, rounds=3, out=tmp_path / "run")
    resumed, expected = airsum.run(**keys, rounds=6, out=tmp_path / "run", resume=True), airsum.run(**keys, rounds=6)
    torch.testing.assert_close(resumed.state_dict, expected.state_dict, rtol=0, atol=0)
    assert set(resumed.table["values"]) == {3}


@pytest.mark.usefixtures("with_transform")
def test_sums_and_connections_apply_the_transforms_with_one_state_for_each_structure():
    assert sum_vectors(ROWS, BENCH).metrics["values"] == 20
    with airsum.connect(BENCH, scheme="ideal") as air:
        means = [air.mean([{name: np.ones(2)}])[name].tolist() for name in "aba"]
    assert means == [[1, 0], [1, 0], [0, 2]]


def test_a_connection_scores_every_round_but_fits_the_true_weights_at_an_interval():
    with airsum.connect(BENCH) as air:
        for _ in range(WEIGHT_FIT_INTERVAL + 1):
            air.mean(list(ROWS))
    assert air.table["nmse_db"].notna().all()
    assert air.table.dropna(subset="true_arriving_weight")["round"].tolist() == [1, WEIGHT_FIT_INTERVAL + 1]
