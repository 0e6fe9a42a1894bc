"""A Flower client mod and strategy with which updates cross only the air. They require `airsum[flower]`."""

import time
from collections.abc import Iterable
from logging import WARNING
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import sample_nodes

from airsum.air import Air
from airsum.device import Device
from airsum.exact_tensors import TensorNames
from airsum.flower import widen_values
from airsum.structures import cast_values
from hil.errors import BenchError, InputError
from hil.experiments.joining import open_device
from hil.remote.codec import decode_value, encode_value
from hil.remote.device_settings import load_device_settings
from hil.remote.keys import load_device_keys

DEVICE_FILE_KEY = "airsum-device"
"""The key of a SuperNode's `--node-config` that holds the path of its device file."""
RECORD_KEY = "airsum"
"""The name of the config record with which the strategy asks for a node's device index, and the mod answers."""
POLL_INTERVAL_S = 0.2


class OverTheAirMod:
    """Sends the change of a training reply's arrays over the air, and removes the arrays from the reply.

    Args:
        exact: Additional arrays to average exactly, as in `Air.mean`. They cross the network.
        weighted_by_key: The metric that holds the node's weight.
    """

    def __init__(self, *, exact: TensorNames = (), weighted_by_key: str = "num-examples") -> None:
        self._exact, self._weighted_by_key = exact, weighted_by_key

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        device_path = context.node_config.get(DEVICE_FILE_KEY)
        if message.metadata.message_type.partition(".")[0] != MessageType.TRAIN:
            if isinstance(device_path, str) and load_device_settings(device_path)[0].privacy:
                raise InputError(
                    f"privacy: the reply to a message of type {message.metadata.message_type!r:.60} would bypass the "
                    "noise; this node only trains, so give the strategy fraction_evaluate=0"
                )
            return call_next(message, context)
        if not isinstance(device_path, str):
            raise InputError(f"start the SuperNode with --node-config '{DEVICE_FILE_KEY}=\"/path/to/device.yaml\"'")
        if RECORD_KEY in message.content.config_records:
            index = load_device_keys(load_device_settings(device_path)[0].key).index
            return Message(RecordDict({RECORD_KEY: ConfigRecord({"device": index})}), reply_to=message)
        received_arrays = _read_arrays(message.content, "the server's message")
        reply = call_next(message, context)
        if reply.has_error():
            return reply
        trained_arrays = _read_arrays(reply.content, "the reply")
        if unknown_names := trained_arrays.keys() - received_arrays.keys():
            raise InputError(f"the reply has the array {min(unknown_names)!r}, which the server did not send")
        changes = {}
        for name, values in trained_arrays.items():
            dtype = np.result_type(values, received_arrays[name])
            difference = widen_values(values, dtype) - widen_values(received_arrays[name], dtype)
            changes[name] = np.asarray(difference)
        del reply.content[next(iter(reply.content.array_records))]
        if load_device_settings(device_path)[0].privacy:  # The metrics and the weight would bypass the noise.
            reply.content = RecordDict({"metrics": MetricRecord({self._weighted_by_key: 1})})
        is_used = self._send_changes(device_path, changes, self._get_weight(reply.content), context)
        reply.content[RECORD_KEY] = ConfigRecord({"used": is_used})
        return reply

    def _send_changes(self, device_path: str, changes: dict[str, Any], weight: float, context: Context) -> bool:
        """Flower runs each message in a new process, so the error feedback is kept in the node's `context`."""
        with open_device(device_path) as device:
            if (record := context.state.config_records.get(RECORD_KEY)) is not None:
                device.restore(decode_value(cast(bytes, record["transforms"]), dict[str, Any]))
            is_used = Device(device).send_update(changes, weight, exact=self._exact)
            context.state[RECORD_KEY] = ConfigRecord({"transforms": encode_value(device.get_state())})
        return is_used

    def _get_weight(self, content: RecordDict) -> float:
        for record in content.metric_records.values():
            if isinstance(weight := record.get(self._weighted_by_key), int | float):
                return weight
        raise InputError(f"the reply has no metric {self._weighted_by_key!r}, which is the node's weight")


class OverTheAirFleet(FedAvg):
    """`FedAvg` for nodes with an `OverTheAirMod`. Flower broadcasts the model, and the mean arrives over the air.

    Args:
        air: An open remote bench from `airsum.connect`.
        reply_timeout_s: How long to wait for a node's device index, and for its metrics after the mean has arrived.
        **arguments: Any of `FedAvg`'s arguments.
    """

    def __init__(self, air: Air, *, reply_timeout_s: float = 60.0, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._air, self._reply_timeout_s = air, reply_timeout_s
        self._device_by_node: dict[int, int] = {}
        self._round_result: tuple[ArrayRecord | None, MetricRecord | None] = None, None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Run the whole round here, since a node replies only after the server has received its transmission."""
        self._round_result = None, None
        if not self.fraction_train:
            return []
        sample_size = max(int(len(list(grid.get_node_ids())) * self.fraction_train), self.min_train_nodes)
        node_ids, _ = sample_nodes(grid, self.min_available_nodes, sample_size)
        self._identify_nodes([node_id for node_id in node_ids if node_id not in self._device_by_node], grid)
        if not (node_ids := [node_id for node_id in node_ids if node_id in self._device_by_node]):
            return []
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        message_ids = set(grid.push_messages(self._construct_messages(content, node_ids, MessageType.TRAIN)))
        try:
            mean = self._air.receive_mean(sorted({self._device_by_node[node_id] for node_id in node_ids}))
        except BenchError:
            self._check_and_log_replies(list(grid.pull_messages(message_ids)), is_train=True, validate=False)
            raise
        self._round_result = _add_changes(arrays, mean), self._collect_metrics(message_ids, grid)
        return []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self._round_result

    def _identify_nodes(self, node_ids: list[int], grid: Grid) -> None:
        """Ask each node for its device. A node without the mod gets no model, so it cannot upload an update."""
        if not node_ids:
            return
        request = RecordDict({RECORD_KEY: ConfigRecord({"request": "device"})})
        message_ids = set(grid.push_messages(self._construct_messages(request, node_ids, MessageType.TRAIN)))
        for reply in self._pull_replies(message_ids, grid):
            node_id, index = reply.metadata.src_node_id, _get_record_value(reply, "device")
            if isinstance(index, int) and 0 <= index < self._air.devices:
                self._device_by_node[node_id] = index
            else:
                reason = reply.error.reason if reply.has_error() else f"its device index is {index!r:.20}"
                log(WARNING, "Node %d is excluded; it requires OverTheAirMod and a device file: %s", node_id, reason)

    def _collect_metrics(self, message_ids: set[str], grid: Grid) -> MetricRecord | None:
        """Return the mean metrics of the nodes whose updates were used."""
        replies, _ = self._check_and_log_replies(self._pull_replies(message_ids, grid), is_train=True, validate=False)
        contents = [reply.content for reply in replies if _get_record_value(reply, "used")]
        return self.train_metrics_aggr_fn(contents, self.weighted_by_key) if contents else None

    def _pull_replies(self, message_ids: set[str], grid: Grid) -> list[Message]:
        deadline, replies = time.monotonic() + self._reply_timeout_s, list[Message]()
        while True:
            new_replies = list(grid.pull_messages(message_ids))
            replies += new_replies
            message_ids = message_ids - {reply.metadata.reply_to_message_id for reply in new_replies}
            if not message_ids or time.monotonic() >= deadline:
                return replies
            time.sleep(POLL_INTERVAL_S)


def _read_arrays(content: RecordDict, description: str) -> dict[str, Any]:
    if len(content.array_records) != 1:
        raise InputError(f"{description} must have one ArrayRecord, not {len(content.array_records)}")
    return {name: array.numpy() for name, array in next(iter(content.array_records.values())).items()}


def _get_record_value(reply: Message, key: str) -> object:
    record = None if reply.has_error() else reply.content.config_records.get(RECORD_KEY)
    return None if record is None else record.get(key)


def _add_changes(arrays: ArrayRecord, changes: dict[str, Any]) -> ArrayRecord:
    """Return `arrays` plus `changes`, in their original dtypes. An array without a change is kept."""
    new_arrays = dict(arrays)
    for name, change in changes.items():
        values = arrays[name].numpy()
        new_arrays[name] = Array(cast_values(np.asarray(widen_values(values, values.dtype) + change), values.dtype))
    return ArrayRecord(new_arrays)
