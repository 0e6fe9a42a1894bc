"""Assignment of Flower's nodes to the bench's devices without using their ids, which are random."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

from flwr.app import Message

from hil.errors import InputError

PARTITION_KEY = "partition-id"
"""Flower's name for a node's index in its `node_config`."""


class NodeRegistry:
    """A node gets its device with its first training reply, and keeps it until a new node replaces it."""

    def __init__(self, device_count: int) -> None:
        self._device_count = device_count
        self.device_by_node: dict[int, int] = {}

    def assign_devices(self, replies: Sequence[Message], live_node_ids: Collection[int], weight_key: str) -> None:
        """Give each new node among `replies` a device, if one is free.

        A restarted node has a new id, so new nodes first replace the nodes that are not in `live_node_ids`.
        """
        if len(replies) > self._device_count:
            raise InputError(
                f"Flower has more nodes ({len(replies)}) than the bench's {self._device_count} devices; raise `devices`"
            )
        node_by_device = {device: node_id for node_id, device in self.device_by_node.items()}
        vacated_devices = sorted(device for device, node_id in node_by_device.items() if node_id not in live_node_ids)
        unused_devices = [device for device in range(self._device_count) if device not in node_by_device]
        new_replies = [reply for reply in replies if reply.metadata.src_node_id not in self.device_by_node]
        new_replies.sort(key=lambda reply: _compute_sort_key(reply, weight_key))
        for reply, device in zip(new_replies, vacated_devices + unused_devices, strict=False):
            node_by_device[device] = reply.metadata.src_node_id
        self.device_by_node = {node_id: device for device, node_id in node_by_device.items()}


def _compute_sort_key(reply: Message, weight_key: str) -> tuple[float, bytes, bytes]:
    """Order by `partition-id` if the reply has one, then by the digests of its weight and of its arrays.

    The weight is hashed so that a node's sample count does not correlate with its device's distance.
    """
    content = reply.content
    records: list[Any] = [*content.metric_records.values(), *content.config_records.values()]
    partition = next((record[PARTITION_KEY] for record in records if PARTITION_KEY in record), None)
    weight = next(iter(content.metric_records.values()))[weight_key]
    array_hash = hashlib.sha256()
    for _, array in sorted(next(iter(content.array_records.values())).items()):
        array_hash.update(array.data)
    partition_index = partition if isinstance(partition, int | float) else float("inf")
    return partition_index, hashlib.sha256(repr(weight).encode()).digest(), array_hash.digest()
