"""One pipeline for each scheme and structure of updates, so that calls that differ in either share no state."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable

from airsum.structures import Structure
from hil.aggregation.pipeline import AggregationPipeline
from hil.experiments.configuration.experiment import Setup

MAX_STRUCTURE_COUNT = 256
"""A design choice: enough for a loop that sends each layer of a large model in its own call."""
MAX_SIZE_RATIO = 16
"""A scheme may keep a vector as long as its updates, so all structures together are limited to this many times the
size of the largest.
"""
MIN_VALUE_LIMIT = 2**24
"""Structures of up to this many values in total are exempt from `MAX_SIZE_RATIO`."""


class PipelineCache:
    """Evicts the least recently used pipeline, whose next call then starts with a new one."""

    def __init__(self, create_pipeline: Callable[[Setup], AggregationPipeline]) -> None:
        self._create_pipeline = create_pipeline
        self._pipelines: OrderedDict[Hashable, tuple[AggregationPipeline, object]] = OrderedDict()
        """Each entry also references the scheme's `kind`, so that no other object can get its `id`."""
        self._value_counts: dict[Hashable, int] = {}

    def get_pipeline(self, structure: Structure, setup: Setup) -> AggregationPipeline:
        """Return the pipeline for `structure` and the scheme of `setup`, creating it on first use."""
        settings = dict(setup.experiment.scheme)
        kind = settings.pop("kind")
        key = structure, kind if isinstance(kind, str) else id(kind), repr(settings)  # An instance may be unhashable.
        if key not in self._pipelines:
            self._pipelines[key] = self._create_pipeline(setup), kind
            self._value_counts[key] = sum(math.prod(shape) for _, shape in structure)
            value_limit = max(MAX_SIZE_RATIO * max(self._value_counts.values()), MIN_VALUE_LIMIT)
            while len(self._pipelines) > MAX_STRUCTURE_COUNT or sum(self._value_counts.values()) > value_limit:
                evicted_key, _ = self._pipelines.popitem(last=False)
                del self._value_counts[evicted_key]
        self._pipelines.move_to_end(key)
        return self._pipelines[key][0]
