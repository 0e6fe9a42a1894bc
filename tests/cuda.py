"""Marks and helpers for the tests that need a GPU. `pytest -k cuda` runs only those."""

from contextlib import contextmanager

import pytest
import torch

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
parametrize_torch_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])


@contextmanager
def use_tf32_matmul():
    """Select TF32 as users do, and restore the defaults, in which matrix products inherit their precision."""
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
