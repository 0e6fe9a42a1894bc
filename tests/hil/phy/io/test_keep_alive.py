import os
import sys
from types import SimpleNamespace

import numpy as np  # noqa: F401  (It loads BLAS.)
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from hil.phy.io.keep_alive import KeepAlive


def get_blas_thread_counts():
    return {pool["filepath"]: pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.mark.parametrize(("core_count", "expected_count"), [(2, 1), (8, 6), (64, 8)])
def test_thread_pools_are_limited_until_the_keep_alive_closes(monkeypatch, core_count, expected_count):
    thread_counts = [8]
    torch = SimpleNamespace(get_num_threads=lambda: thread_counts[-1], set_num_threads=thread_counts.append)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(core_count), raising=False)
    with threadpool_limits(2, "blas"):
        initial_counts = get_blas_thread_counts()  # Another test may have loaded a BLAS that was built without threads.
        keep_alive = KeepAlive(lambda: None)
        with keep_alive.pause():
            assert set(get_blas_thread_counts().values()) == {1}
        keep_alive.close()
        assert get_blas_thread_counts() == initial_counts
        assert 2 in initial_counts.values()
    assert thread_counts == [8, expected_count, 8]
