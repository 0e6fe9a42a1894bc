"""Selection of the tensors of an update that are averaged exactly, as side information, instead of over the air.

These are integers, batch-norm statistics and the tensors that the caller names. Channel noise would make a small
variance negative.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby

from hil.arrays import Numbers
from hil.errors import InputError

type TensorNames = str | int | Iterable[str | int]

BATCH_NORM_VECTOR_COUNT = 4
"""A batch norm stores its scale, its offset, its mean and its variance, in this order in PyTorch and in Keras."""

_STATISTIC_NAME = re.compile(r"((running|moving)_(mean|var|variance)|num_batches_tracked)(:\d+)?$|/batch_stats/")
"""The names that PyTorch, Keras and Flax use."""
_NUMBERED_NAME = re.compile(r"/(arr_)?\d+$")
"""An index of a list, a key of Flower's `ArrayRecord(list)`, or a key of `numpy.savez`."""


def select_exact_names(tensors: Mapping[str, Numbers], exact: TensorNames) -> set[str]:
    """Return the names of the tensors that are averaged exactly.

    Args:
        tensors: One update's tensors in their order, by path, such as `/encoder/0`.
        exact: The caller's keys, indices, paths or wildcard patterns.
    """
    names = {name for name, tensor in tensors.items() if tensor.dtype.kind != "f" or _STATISTIC_NAME.search(name)}
    numbered_names = [name for name in tensors if _NUMBERED_NAME.search(name)]
    numbered_tensors = [tensors[name] for name in numbered_names]
    indices = list(_find_pytorch_statistics(numbered_tensors)) or _find_keras_statistics(numbered_tensors)
    names.update(numbered_names[index] for index in indices)
    for pattern in [exact] if isinstance(exact, str) or not isinstance(exact, Iterable) else exact:
        names.update(_match_names(list(tensors), str(pattern)))
    return names


def _match_names(names: Sequence[str], pattern: str) -> list[str]:
    """Return the paths in `names` that match `pattern`. The path of a dict or a list matches all tensors in it."""
    path = f"/{pattern.removeprefix('/')}"
    matches = [name for name in names if f"{name}/".startswith(f"{path}/") or fnmatchcase(name, path)]
    if not matches:
        examples = ", ".join(repr(name[1:]) for name in names[:5])
        raise InputError(f"exact={pattern!r} matches no tensor of the updates, whose names begin with {examples}")
    return matches


def _find_vector_runs(tensors: Sequence[Numbers]) -> Iterator[range]:
    """Yield the indices of each run of consecutive floating-point vectors of one length."""
    lengths = [tensor.size if tensor.ndim == 1 and tensor.dtype.kind == "f" else 0 for tensor in tensors]
    start = 0
    for length, group in groupby(lengths):
        stop = start + len(list(group))
        if length:
            yield range(start, stop)
        start = stop


def _find_pytorch_statistics(tensors: Sequence[Numbers]) -> Iterator[int]:
    """Yield the indices of each mean, variance and batch counter. PyTorch stores the scalar counter last.

    A counter that was converted to floating point is recognized only after all four vectors of its layer.
    """
    for run in _find_vector_runs(tensors):
        if run.stop == len(tensors) or (counter := tensors[run.stop]).size != 1:
            continue
        is_integer_counter = counter.dtype.kind in "iu" and len(run) >= 2
        if is_integer_counter or (counter.ndim == 0 and len(run) >= BATCH_NORM_VECTOR_COUNT):
            yield from (*run[-2:], run.stop)


def _find_keras_statistics(tensors: Sequence[Numbers]) -> Iterator[int]:
    """Yield the indices of each mean and variance in a layout that has no counters.

    A run of vectors is one or more batch norms, after the previous layer's bias if it has one.
    """
    shapes = {tensor.shape for tensor in tensors}
    if all(len(shape) < 2 for shape in shapes):  # Without any kernel, the vectors are not a model's.
        return
    for run in _find_vector_runs(tensors):
        width = tensors[run.start].size
        # PyTorch's transformer layers end in two layer norms. Their packed attention projection identifies them.
        if len(run) < BATCH_NORM_VECTOR_COUNT or (3 * width, width) in shapes:
            continue
        bias_count = len(run) % BATCH_NORM_VECTOR_COUNT
        if bias_count > 1:  # Another layer's vectors adjoin the batch norm, so any of these could be its statistics.
            yield from run[2:]
        else:
            yield from run[bias_count + 2 :: BATCH_NORM_VECTOR_COUNT]
            yield from run[bias_count + 3 :: BATCH_NORM_VECTOR_COUNT]
