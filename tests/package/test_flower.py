"""The example strategy in Flower's training loop, with in-process nodes: no server, no Ray, no telemetry."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.supercore import telemetry
from flwr.supercore.task_identity import TaskIdentity

import airsum
from airsum.flower import OverTheAir

BENCH = {"backend": "symbol", "devices": 3, "mirrors": {"count": 2}}
OPTIMA = dict(zip((907, 13, 555), np.random.default_rng(0).normal(size=(3, 300)), strict=True))


class InProcessGrid:
    """An in-process Flower grid. Each node moves the weights halfway to its optimum in `OPTIMA`."""

    def get_node_ids(self):
        return list(OPTIMA)

    def push_messages(self, messages):
        self.pending_messages = {str(index): message for index, message in enumerate(messages)}
        for message_id, message in self.pending_messages.items():
            vars(message.metadata)["_message_id"] = message_id  # As Flower's own grids do.
        return list(self.pending_messages)

    def pull_messages(self, message_ids):
        return [self.create_reply(self.pending_messages[message_id]) for message_id in message_ids]

    def create_reply(self, message):
        node_id, arrays = message.metadata.dst_node_id, message.content["arrays"]
        trained = {"w": (arrays["w"].numpy() + OPTIMA[node_id]) / 2, "steps": np.asarray(arrays["steps"].numpy() + 1)}
        record = ArrayRecord({name: Array(values) for name, values in trained.items()})
        return Message(
            RecordDict({"arrays": record, "metrics": MetricRecord({"num-examples": node_id})}), reply_to=message
        )


@pytest.fixture(autouse=True)
def _server_app_identity(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def train_with_strategy(strategy):
    initial = ArrayRecord({"w": Array(np.full(300, 50.0)), "steps": Array(np.array(0))})
    return {
        name: array.numpy() for name, array in strategy.start(InProcessGrid(), initial, num_rounds=12).arrays.items()
    }


@pytest.mark.parametrize(("scheme", "min_rms_error", "max_rms_error"), [("ideal", 0, 1e-12), ("mirror", 1e-4, 0.2)])
def test_final_model_matches_flower_fedavg(scheme, min_rms_error, max_rms_error):
    assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
    with airsum.connect(BENCH, scheme=scheme) as air:
        actual = train_with_strategy(OverTheAir(air, fraction_evaluate=0))
    assert (
        min_rms_error
        <= np.sqrt(np.mean((actual["w"] - train_with_strategy(FedAvg(fraction_evaluate=0))["w"]) ** 2))
        < max_rms_error
    )
    assert actual["steps"] == len(air.rounds) == 12


def test_more_nodes_than_devices_are_rejected():
    with airsum.connect(BENCH | {"devices": 2}) as air, pytest.raises(airsum.InputError, match="more nodes"):
        train_with_strategy(OverTheAir(air, fraction_evaluate=0))


class ScriptedGrid(InProcessGrid):
    """Node `node_ids[index]` replies with `train_partition(index, arrays)`. Nodes in `failing_node_ids` fail."""

    def __init__(self, node_ids, train_partition, *, reports_partition=False):
        self.partition_by_node = {node_id: index for index, node_id in enumerate(node_ids)}
        self.train_partition, self.reports_partition = train_partition, reports_partition
        self.failing_node_ids = set()

    def get_node_ids(self):
        return sorted(self.partition_by_node)

    def create_reply(self, message):
        node_id = message.metadata.dst_node_id
        if node_id in self.failing_node_ids:
            return Message(Error(0, "node unavailable"), reply_to=message)
        partition = self.partition_by_node[node_id]
        arrays = {name: array.numpy() for name, array in message.content["arrays"].items()}
        metrics = {"num-examples": 10} | ({"partition-id": partition} if self.reports_partition else {})
        record = create_record(self.train_partition(partition, arrays))
        return Message(RecordDict({"arrays": record, "metrics": MetricRecord(metrics)}), reply_to=message)


def create_record(arrays):
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in arrays.items()})


def run_strategy(grid, initial, round_count=1, *, bench=BENCH, on_round=None, scheme="mirror", seed=0, **arguments):
    with airsum.connect(bench, seed, scheme=scheme) as air:
        strategy = OverTheAir(air, fraction_evaluate=0, **arguments)
        result = strategy.start(grid, create_record(initial), num_rounds=round_count, evaluate_fn=on_round)
    return {name: array.numpy() for name, array in result.arrays.items()}, air.rounds


def move_to_optimum(partition, arrays):
    return {"w": (arrays["w"] + np.random.default_rng(partition).normal(size=50)) / 2}


@pytest.mark.parametrize(
    ("dtype", "initial", "trained", "expected"),
    [
        (np.uint8, 5, [4, 5, 6], 5),
        (np.uint8, 255, [0, 1, 2], 1),
        (np.int8, -128, [127, 127, 124], 126),
        (np.uint64, 2**64 - 9, [2**64 - 1, 2**64 - 2, 2**64 - 3], 2**64 - 2),
        (np.bool, False, [True, True, False], True),
        (np.bool, True, [False, True, False], False),
        (np.float16, -60000, [60000, 60000, 60000], 60000),
    ],
)
def test_arrays_of_any_dtype_are_averaged_without_overflow(dtype, initial, trained, expected):
    grid = ScriptedGrid([7, 8, 9], lambda index, arrays: arrays | {"value": np.full(2, trained[index], dtype)})
    actual, _ = run_strategy(grid, {"w": np.ones(4), "value": np.full(2, initial, dtype)}, scheme="ideal")
    np.testing.assert_array_equal(actual["value"], np.full(2, expected, dtype), strict=True)


def test_numbered_batch_norm_statistics_and_named_arrays_are_exact():
    initial = {str(index): np.ones(shape) for index, shape in enumerate([(3, 4), 4, 4, 4, 4, (4, 2)])}
    grid = ScriptedGrid([7, 8, 9], lambda index, arrays: {name: value * index for name, value in arrays.items()})
    actual, _ = run_strategy(
        grid, {name: value * np.arange(value.shape[-1]) for name, value in initial.items()}, exact=5
    )
    exact_names = [name for name, value in actual.items() if np.allclose(value, np.arange(value.shape[-1]), 0, 1e-12)]
    assert exact_names == ["3", "4", "5"]


@pytest.mark.parametrize("fraction_train", [1.0, 0.5])
def test_result_depends_on_the_seed_and_not_on_node_ids(fraction_train):
    bench = BENCH | {"devices": 6, "distances_m": [1, 2, 3, 5, 8, 13]}

    def run_with_nodes(node_ids, seed=0):
        grid = ScriptedGrid(node_ids, move_to_optimum)
        return run_strategy(grid, {"w": np.zeros(50)}, 3, bench=bench, seed=seed, fraction_train=fraction_train)

    expected, rounds = run_with_nodes([1, 2, 3, 4, 5, 6])
    np.testing.assert_array_equal(run_with_nodes([60, 11, 52, 23, 44, 35])[0]["w"], expected["w"])
    assert not np.array_equal(run_with_nodes([1, 2, 3, 4, 5, 6], seed=1)[0]["w"], expected["w"])
    assert {len(record["arriving_weight"]) for record in rounds} == {6 * fraction_train}


@pytest.mark.parametrize("is_old_id_listed", [False, True])
@pytest.mark.parametrize("device_count", [3, 5])
def test_restarted_node_keeps_its_device(is_old_id_listed, device_count):
    bench, grid = BENCH | {"devices": device_count}, ScriptedGrid([7, 8, 9], move_to_optimum)
    expected, _ = run_strategy(grid, {"w": np.zeros(50)}, 4, bench=bench)

    def restart_node(server_round, _):
        if server_round == 2:
            grid.partition_by_node[1] = grid.partition_by_node[8] if is_old_id_listed else grid.partition_by_node.pop(8)
            grid.failing_node_ids.add(8)

    actual, _ = run_strategy(grid, {"w": np.zeros(50)}, 4, bench=bench, on_round=restart_node)
    np.testing.assert_array_equal(actual["w"], expected["w"])


@pytest.mark.parametrize("far_device", range(3))
def test_reported_partition_id_becomes_the_device_index(far_device):
    grid = ScriptedGrid([9, 7, 8], lambda index, _: {"w": np.eye(3)[index]}, reports_partition=True)
    bench = BENCH | {"max_power": 1e6, "distances_m": [1e4 if index == far_device else 1 for index in range(3)]}
    scheme = {"kind": "truncated_inversion", "threshold": 1e-4}
    actual, _ = run_strategy(grid, {"w": np.zeros(3)}, bench=bench, scheme=scheme)
    assert np.flatnonzero(actual["w"] < 0.25).tolist() == [far_device]
