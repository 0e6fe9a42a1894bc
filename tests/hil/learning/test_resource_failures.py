"""A failure of memory or of a GPU is reported as such, whichever call of the model it interrupts."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

from hil.resource_errors import GpuError, OutOfMemoryError, find_resource_error
from tests.hil.learning.support import create_federation, train_rounds


class FailingTagger(nn.Module):
    """Calls `count_call` in `forward`. Its shapes make airsum probe the labels, the class axis and single samples."""

    def __init__(self, count_call):
        super().__init__()
        self.embedding, self.count_call = nn.Embedding(3, 3), count_call

    def forward(self, tokens, targets=None):
        self.count_call()
        return self.embedding(tokens)


class FailingCounter:
    def __init__(self, error, failing_call_index):
        self.error, self.failing_call_index, self.indices = error, failing_call_index, itertools.count()

    def __call__(self):
        if next(self.indices) == self.failing_call_index:
            raise self.error


def train_tagger(counter):
    tokens = torch.randint(3, (12, 3), generator=torch.Generator().manual_seed(0))
    data = ((tokens, tokens.roll(1, 1)),) * 2
    federation = create_federation(
        partial(FailingTagger, counter), data, 2, batch_size=1, local_steps=1, data_keys={"labels_per_device": None}
    )
    train_rounds(federation, 1).evaluate()


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB."), OutOfMemoryError),
        (RuntimeError("CUDA error: device-side assert triggered\nSearch for cudaErrorAssert"), GpuError),
    ],
)
def test_no_call_of_the_model_hides_the_failure_or_blames_the_input(error, expected_type):
    counter = FailingCounter(error, -1)
    train_tagger(counter)
    call_count = next(counter.indices)
    assert call_count > 5
    for call_index in range(call_count):
        with pytest.raises(expected_type):
            train_tagger(FailingCounter(error, call_index))


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (RuntimeError("CUDA error: out of memory"), OutOfMemoryError),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), OutOfMemoryError),
        (MemoryError(), OutOfMemoryError),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), GpuError),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), GpuError),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), type(None)),
        (ValueError("the file 'out of memory' does not exist"), type(None)),
    ],
)
def test_errors_are_classified_by_type_and_message(error, expected_type):
    assert type(find_resource_error(error)) is expected_type


def test_a_failed_allocation_on_the_host_is_recognized():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert isinstance(find_resource_error(failure.value), OutOfMemoryError)
