"""What the trainers need on a GPU, as far as it can be observed on a CPU."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.backends import cuda, cudnn, mkldnn

from hil.learning.local.stacked.trainer import StackedTrainer
from hil.learning.randomness import use_deterministic_kernels
from hil.learning.round_updates import _get_max_resident_bytes
from hil.resource_errors import OutOfMemoryError
from tests.cuda import use_tf32_matmul
from tests.hil.learning.support import create_federation

INPUTS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
DATA = ((INPUTS, torch.arange(60) % 2),) * 2
GPU = torch.device("cuda")


class HostReadCounter(torch.overrides.TorchFunctionMode):
    """Counts the calls that move values between a tensor's device and the host."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("equal", "item", "tolist", "cpu", "nonzero", "__bool__", "__float__", "__int__"):
            self.counts[func.__name__] += 1
        return func(*args, **kwargs or {})


def get_precisions():
    return [scope.fp32_precision for scope in (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)]


def test_running_out_of_memory_in_the_trial_does_not_select_the_loop_trainer(monkeypatch):
    def fail_allocation(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(StackedTrainer, "train", fail_allocation)
    with pytest.raises(OutOfMemoryError):
        create_federation("mlp", DATA)


def test_the_trial_uses_full_precision_and_restores_the_users_setting(monkeypatch):
    trial_precisions, train = set(), StackedTrainer.train
    monkeypatch.setattr(
        StackedTrainer, "train", lambda *args: trial_precisions.update(get_precisions()) or train(*args)
    )
    with use_tf32_matmul():
        expected_precisions = get_precisions()
        create_federation("mlp", DATA)
        assert get_precisions() == expected_precisions
    assert trial_precisions == {"ieee"}


@pytest.mark.parametrize(("mode", "expects_fused_attention"), [("default", False), ("warn", False), ("error", True)])
def test_fused_attention_is_used_only_in_the_mode_that_makes_it_deterministic(mode, expects_fused_attention):
    getters = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled
    torch.set_deterministic_debug_mode(mode)
    try:
        with use_deterministic_kernels(GPU):
            assert {is_enabled() for is_enabled in getters} == {expects_fused_attention}
    finally:
        torch.set_deterministic_debug_mode("default")
    assert all(is_enabled() for is_enabled in getters)


def test_the_host_reads_of_the_loop_trainer_do_not_grow_with_devices_steps_or_buffers():
    def count_host_reads(size):
        def create_model():
            return nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(size)), nn.Linear(4, 2))

        federation = create_federation(create_model, DATA, size, local_steps=size, algorithm="scaffold")
        with HostReadCounter() as counter:
            federation.train(1, 0.1)
        return counter.counts

    assert count_host_reads(4) == count_host_reads(2) != Counter()


def test_updates_take_a_quarter_of_the_gpu_memory_that_other_processes_leave(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (300, 8000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 100)
    assert _get_max_resident_bytes(GPU) == 100
