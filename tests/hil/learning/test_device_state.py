import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hil.learning.algorithms import Algorithm
from hil.learning.algorithms.base import Memory
from hil.learning.device_state import MIN_FILE_BYTES, DeviceStateStore
from hil.results.checkpoint import encode_state, load_checkpoint, save_checkpoint
from tests.hil.learning.support import create_federation, flatten_weights, train_rounds

LENGTH = MIN_FILE_BYTES // 8
DATA = torch.linspace(-1, 1, 60).reshape(30, 2), torch.arange(30) % 2
DEVICE_SETS = st.sets(st.integers(0, 3))


@given(st.lists(st.tuples(DEVICE_SETS, DEVICE_SETS), max_size=5), st.sampled_from([0, 3 * MIN_FILE_BYTES, 1 << 30]))
def test_in_place_changes_count_only_in_rounds_that_use_the_device(rounds, max_resident_bytes):
    store, expected_counts, snapshots = DeviceStateStore(max_resident_bytes), np.zeros(4), []
    store.restore({device: {"count": np.zeros(LENGTH), "unread": np.ones(LENGTH)} for device in range(4)})
    for senders, used_devices in rounds:
        for device in senders:
            state = store.read_state(device)
            state["count"] += 1
            store.stage_state(device, state)
            assert 0 <= store.resident_bytes <= max_resident_bytes
        store.commit_round(used_devices)
        expected_counts[list(senders & used_devices)] += 1
        snapshots.append((store.get_state(), expected_counts.copy()))
    for snapshot, counts in snapshots:
        assert [snapshot[device]["count"].mean() for device in range(4)] == counts.tolist()
        assert all(entries["unread"].all() for entries in snapshot.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64])
def test_tensors_in_files_survive_a_checkpoint(tmp_path, dtype):
    expected = torch.arange(2 * MIN_FILE_BYTES).reshape(2, -1).T.to(dtype)
    store, restored = DeviceStateStore(0), DeviceStateStore(0)
    store.restore({7: {"values": expected, "count": 3}})
    save_checkpoint(tmp_path / "checkpoint.pt", encode_state({"devices": store.get_state()}))
    restored.restore(load_checkpoint(tmp_path / "checkpoint.pt")["devices"])
    torch.testing.assert_close(dict(restored.read_state(7)), {"values": expected, "count": 3}, rtol=0, atol=0)


def test_neither_the_store_nor_its_checkpoint_holds_all_states_in_memory():
    store, row_bytes = DeviceStateStore(1 << 20), 1 << 18
    tracemalloc.start()
    try:
        for device in range(64):
            store.stage_state(device, {"residual": np.full(row_bytes, device, np.uint8)})
        store.commit_round(range(64))
        encoded_state = encode_state(store.get_state())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(encoded_state) == 64
    assert peak_bytes < 8 * row_bytes


def test_only_indexing_creates_a_missing_memory_entry():
    memory = Memory(torch.ones(2), {})
    assert (memory.get("a"), memory.pop("a", 1), memory.setdefault("b", 2), "a" in memory) == (None, 1, 2, False)
    assert memory["a"].tolist() == [0, 0]
    assert (memory.pop("b"), list(memory)) == (2, ["a"])


class RoundCounter(Algorithm):
    def message(self, update, device):
        device.memory["count"].add_(1)
        return update

    def server_step(self, mean, server):
        server.memory["weights"], server.memory["history"] = server.weights, [server.weights]
        return mean


def test_a_memory_changes_only_if_its_device_has_weight_in_the_estimate():
    federation = train_rounds(create_federation("logistic", (DATA, DATA), algorithm=RoundCounter), 1)
    federation.train(2, 0.1)  # A skipped round.
    federation.apply(np.zeros(federation.parameter_count), federation.train(3, 0.1), np.array([1, 0, 0.2]))
    memories = federation.get_state()["learning"]["memories"]
    assert [memories[device]["count"][0] for device in range(3)] == [2, 1, 2]


def test_a_memory_that_refers_to_the_shared_weights_keeps_their_old_values():
    federation = create_federation("logistic", (DATA, DATA), algorithm=RoundCounter)
    expected = flatten_weights(federation.model)
    memory = train_rounds(federation, 1).get_state()["learning"]["memories"]["server"]
    torch.testing.assert_close(memory, {"weights": expected, "history": [expected]}, rtol=0, atol=0)
