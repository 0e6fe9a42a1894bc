"""Seeds and restores the global random generators, which layers, transforms and user code draw from."""

import pickle
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hil.seeds import create_rng

CPU = torch.device("cpu")


def derive_torch_seed(seed: int, purpose: str, *indices: int) -> int:
    """Return a 63-bit seed for the random stream that `seed`, `purpose` and `indices` identify."""
    return int(create_rng(seed, purpose, *indices).integers(2**63))


@contextmanager
def seed_generators(seed: int, device: torch.device = CPU, *, only_torch: bool = False) -> Iterator[None]:
    """Seed the generators of PyTorch, NumPy and Python, and restore their previous states on exit."""
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        if only_torch:
            yield
            return
        np.random.seed(seed % 2**32)  # noqa: NPY002
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)


@contextmanager
def _configure_deterministic_cuda() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    settings: Any = torch.utils.deterministic
    mode, was_benchmarking, was_filling_memory = (
        torch.get_deterministic_debug_mode(),
        cudnn.benchmark,
        settings.fill_uninitialized_memory,
    )
    torch.set_deterministic_debug_mode(mode or "warn")
    cudnn.benchmark = settings.fill_uninitialized_memory = False
    try:
        # Fused attention has a deterministic backward pass only in the strict mode, which rejects common layers.
        with sdpa_kernel(SDPBackend.MATH) if torch.is_deterministic_algorithms_warn_only_enabled() else nullcontext():
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark, settings.fill_uninitialized_memory = was_benchmarking, was_filling_memory


def use_deterministic_kernels(device: torch.device) -> AbstractContextManager[None]:
    """Select deterministic kernels on a GPU. Some default kernels sum in any order, so their rounding varies."""
    return _configure_deterministic_cuda() if device.type == "cuda" else nullcontext()


def serialize_generator_states() -> bytes:
    """Return the serialized generator states, which change whenever code draws a random number."""
    torch_states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
    return pickle.dumps(([state.numpy() for state in torch_states], np.random.get_state(), random.getstate()))  # noqa: NPY002
