"""Recognizes the failures of memory and of a GPU, which say nothing about a model or its inputs.

They are matched by their messages, because PyTorch raises several of them as a plain `RuntimeError`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hil.errors import AirsumError

_OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|can't allocate memory|_ALLOC(ATION)?_FAILED")
_GPU_FAILURE_PATTERN = re.compile(r"(CUDA|CUDA driver|cuDNN|cuFFT|cusolver) error")


class ResourceError(AirsumError):
    """The machine could not execute an operation."""


class OutOfMemoryError(ResourceError):
    """An allocation failed on the host or on a GPU. It may succeed once other processes release memory."""


class GpuError(ResourceError):
    """A GPU operation failed. After a device-side assertion, so does every later one in the same process."""


def find_resource_error(error: BaseException) -> ResourceError | None:
    """Return the `ResourceError` that describes `error`, or None if it is a failure of another kind."""
    if isinstance(error, ResourceError):
        return error
    message = str(error).strip().partition("\n")[0]
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY_PATTERN.search(message)):
        summary = ". ".join(message.split(". ")[:3])  # The remainder is PyTorch's advice on its allocator's settings.
        return OutOfMemoryError(
            f"out of memory ({summary or type(error).__name__}); free memory that other processes hold, "
            "or use a smaller model, data set or training.batch_size"
        )
    if isinstance(error, RuntimeError) and _GPU_FAILURE_PATTERN.search(message):
        return GpuError(
            f"the GPU failed ({message}); if an index or a label may be out of range, "
            "set training.device to cpu, which reports its location"
        )
    return None


def reraise_resource_error(error: BaseException) -> None:
    """Raise a `ResourceError` if `error` is one. Call it first in a handler that attributes errors to the model."""
    if isinstance(error, ResourceError):
        raise error
    if resource_error := find_resource_error(error):
        raise resource_error from error


@contextmanager
def convert_resource_errors() -> Iterator[None]:
    """Raise the block's failures of memory or of a GPU as a `ResourceError`."""
    try:
        yield
    except Exception as error:
        reraise_resource_error(error)
        raise
