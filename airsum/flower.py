"""An example strategy for Flower: federated averaging with an over-the-air mean. It requires `airsum[flower]`."""

from collections.abc import Iterable
from logging import WARNING
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import sample_nodes

from airsum.air import Air
from airsum.exact_tensors import TensorNames
from airsum.flower_nodes import NodeRegistry
from airsum.structures import cast_values
from hil.arrays import Numbers
from hil.errors import InputError
from hil.seeds import create_rng


class OverTheAir(FedAvg):
    """Maps each node to one device. Node sampling depends on the bench's seed, and not on the node ids.

    Args:
        air: An open bench from `airsum.connect`.
        exact: Additional arrays to average exactly, as in `Air.mean`.
        **arguments: Any of `FedAvg`'s arguments.
    """

    def __init__(self, air: Air, *, exact: TensorNames = (), **arguments: Any) -> None:
        super().__init__(**arguments)
        self._air, self._exact = air, exact
        self._registry = NodeRegistry(air.devices)
        self._global_arrays = ArrayRecord()
        self._idle_node_ids: set[int] = set()
        """The connected nodes that were not asked to train in this round."""
        self._sample_size = 0

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask the sampled nodes to train, and also every new node, since only its reply can identify it."""
        if not self.fraction_train:
            return []
        _, node_ids = sample_nodes(grid, self.min_available_nodes, self.min_train_nodes)  # Waits for enough nodes.
        self._global_arrays, self._sample_size = (
            arrays,
            max(int(len(node_ids) * self.fraction_train), self.min_train_nodes),
        )
        self._idle_node_ids = set(self._rank_nodes(node_ids, "training", server_round)[self._sample_size :])
        training_node_ids = [node_id for node_id in node_ids if node_id not in self._idle_node_ids]
        return self._create_messages(MessageType.TRAIN, training_node_ids, server_round, arrays, config)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.fraction_evaluate:
            return []
        _, node_ids = sample_nodes(grid, self.min_available_nodes, self.min_evaluate_nodes)
        sample_size = max(int(len(node_ids) * self.fraction_evaluate), self.min_evaluate_nodes)
        new_node_ids = [node_id for node_id in node_ids if node_id not in self._registry.device_by_node]
        sampled_node_ids = (self._rank_nodes(node_ids, "evaluation", server_round) + new_node_ids)[:sample_size]
        return self._create_messages(MessageType.EVALUATE, sampled_node_ids, server_round, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        valid_replies, _ = self._check_and_log_replies(replies, is_train=True)
        content_by_node = {reply.metadata.src_node_id: reply.content for reply in valid_replies}
        self._registry.assign_devices(valid_replies, self._idle_node_ids | set(content_by_node), self.weighted_by_key)
        node_ids = self._rank_nodes(content_by_node, "training", server_round)
        if unassigned_count := len(content_by_node) - len(node_ids):
            log(WARNING, "%d new nodes are excluded until one of the bench's devices is free", unassigned_count)
        if not (node_ids := node_ids[: self._sample_size]):
            return None, None
        contents = [content_by_node[node_id] for node_id in node_ids]
        arrays = self._average_arrays(contents, [self._registry.device_by_node[node_id] for node_id in node_ids])
        return arrays, self.train_metrics_aggr_fn(contents, self.weighted_by_key)

    def _rank_nodes(self, node_ids: Iterable[int], purpose: str, server_round: int) -> list[int]:
        """Return the nodes that have a device, in a random order that depends only on the seed and their devices."""
        priorities = create_rng(self._air.seed, f"flower {purpose}", server_round).random(self._air.devices)
        device_by_node = self._registry.device_by_node
        return sorted(device_by_node.keys() & node_ids, key=lambda node_id: priorities[device_by_node[node_id]])

    def _create_messages(
        self, message_type: str, node_ids: list[int], server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> Iterable[Message]:
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return self._construct_messages(content, node_ids, message_type)

    def _average_arrays(self, contents: list[RecordDict], devices: list[int]) -> ArrayRecord:
        """Return the mean model. Only the changes are transmitted, since the noise scales with the values sent."""
        records = [next(iter(content.array_records.values())) for content in contents]
        if unknown_names := records[0].keys() - self._global_arrays.keys():
            raise InputError(f"the nodes returned the array {min(unknown_names)!r}, which the server did not send")
        global_arrays = {name: array.numpy() for name, array in self._global_arrays.items() if name in records[0]}
        dtypes = {
            name: np.result_type(global_arrays[name], *{record[name].dtype for record in records})
            for name in global_arrays
        }
        global_arrays = {name: widen_values(values, dtypes[name]) for name, values in global_arrays.items()}
        changes = [
            {name: widen_values(record[name].numpy(), dtypes[name]) - global_arrays[name] for name in global_arrays}
            for record in records
        ]
        weights = [next(iter(content.metric_records.values()))[self.weighted_by_key] for content in contents]
        mean = self._air.mean(changes, None if self._air.is_private else np.array(weights), devices, exact=self._exact)
        return ArrayRecord(
            {name: Array(cast_values(global_arrays[name] + mean[name], dtypes[name])) for name in global_arrays}
        )


def widen_values(values: Numbers, dtype: np.dtype[Any]) -> Numbers:
    """Return `values` in a type in which the difference of two values of `dtype` neither wraps nor overflows."""
    return np.asarray(values, np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.int64)
