"""Draws which of a round's devices drop out, and the sample indices of the others' batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from hil.arrays import Ints
from hil.learning.data.samples import BatchSource
from hil.learning.device_sampling import RNG_PURPOSE, sample_devices
from hil.learning.randomness import derive_torch_seed, seed_generators
from hil.learning.settings import TrainingSettings
from hil.seeds import create_rng


@dataclass(frozen=True)
class Cohort:
    """Consecutive senders whose batches have the same sizes."""

    senders: Ints
    batch_sizes: tuple[int, ...]
    """One for each local step."""
    sample_indices: Ints
    """The concatenated batches of all steps: (sender_count, sum(batch_sizes))."""

    def split_batches(self) -> list[Ints]:
        """Return the sample indices of each step: (sender_count, batch_size)."""
        ends = np.cumsum(self.batch_sizes).tolist()
        return [self.sample_indices[:, end - size : end] for end, size in zip(ends, self.batch_sizes, strict=True)]

    def split_groups(self, max_size: int) -> list[Cohort]:
        """Split the cohort into groups of at most `max_size` senders, as equal in size as possible."""
        if (group_count := -(-len(self.senders) // max_size)) == 1:
            return [self]
        parts = zip(
            np.array_split(self.senders, group_count), np.array_split(self.sample_indices, group_count), strict=True
        )
        return [Cohort(senders, self.batch_sizes, sample_indices) for senders, sample_indices in parts]


class BatchSchedule:
    """Draws the senders and batches of a round as a function of the seed and the round index."""

    def __init__(
        self,
        shards: list[Ints],
        settings: TrainingSettings,
        seed: int,
        min_batch_size: int,
        batch_sources: Sequence[BatchSource] = (),
    ) -> None:
        """Create the schedule.

        Args:
            shards: The training sample indices of each device.
            settings: The batch size, the number of steps or epochs, and the device sampling.
            seed: The run's seed.
            min_batch_size: An epoch's last batch is merged into the previous one if it has fewer samples.
            batch_sources: One sampler for each device. If given, they draw the indices and `shards` gives only sizes.
        """
        self._batch_sources = batch_sources
        self._settings, self._seed, self._min_batch_size = settings, seed, min_batch_size
        self.sizes = np.array([len(shard) for shard in shards])
        self._shard_offsets = self.sizes.cumsum() - self.sizes
        self._sample_indices = np.concatenate(shards)

    def compute_batch_sizes(self, sample_count: int) -> tuple[int, ...]:
        """Return the batch size of each local step of a device with `sample_count` samples."""
        settings = self._settings
        size = settings.batch_size or sample_count
        if not settings.local_epochs:
            return (size,) * settings.local_steps
        full_batch_count, remainder = divmod(sample_count, size)
        if full_batch_count and remainder < self._min_batch_size:
            return ((size,) * (full_batch_count - 1) + (size + remainder,)) * settings.local_epochs
        return ((size,) * full_batch_count + (remainder,)) * settings.local_epochs

    def collect_batch_sizes(self) -> set[tuple[int, ...]]:
        """Return the distinct results of `compute_batch_sizes` over all devices."""
        return {self.compute_batch_sizes(sample_count) for sample_count in set(self.sizes.tolist())}

    def compute_mean_cohort_size(self) -> float:
        """Return the mean cohort size if all devices send, limited to `training.devices_per_round`."""
        settings = self._settings
        has_uniform_batches = settings.batch_size and not settings.local_epochs
        cohort_count = 1 if has_uniform_batches else 1 + np.count_nonzero(np.diff(self.sizes))
        return min(len(self.sizes) / int(cohort_count), settings.devices_per_round or math.inf)

    def draw_cohorts(self, round_index: int, devices: Ints | None = None) -> list[Cohort]:
        """Return those `devices` that do not drop out in round `round_index`, with their batches.

        `devices` is in ascending order. The default is a uniform sample of `training.devices_per_round` devices.
        """
        settings, rng = self._settings, create_rng(self._seed, RNG_PURPOSE, round_index)
        # The sample is always drawn, so that the batches do not depend on whether `devices` was passed.
        sampled_devices = sample_devices(len(self.sizes), settings.devices_per_round, rng)
        senders = sampled_devices if devices is None else devices
        active_indices = self.draw_active_indices(len(senders), round_index)
        if self._batch_sources:
            return [self._draw_from_sampler(sender, round_index) for sender in senders[active_indices].tolist()]
        if settings.batch_size and not settings.local_epochs:
            shape = (len(senders), settings.local_steps * settings.batch_size)
            indices_in_shard = rng.integers(self.sizes[senders, None], size=shape)
            indices = self._shard_offsets[senders, None] + indices_in_shard
            active_sample_indices = indices[active_indices]
            return [
                Cohort(
                    senders[active_indices], self.compute_batch_sizes(0), self._sample_indices[active_sample_indices]
                )
            ]
        cohorts = []
        for sample_count, equal_size_senders in groupby(
            senders[active_indices].tolist(), key=self.sizes.tolist().__getitem__
        ):
            cohort_senders = np.array(list(equal_size_senders))
            epoch_indices = np.tile(
                np.arange(sample_count), (len(cohort_senders), settings.local_epochs or settings.local_steps, 1)
            )
            indices = (rng.permuted(epoch_indices, axis=2) if settings.batch_size else epoch_indices).reshape(
                len(cohort_senders), -1
            )
            offset_indices = self._shard_offsets[cohort_senders, None] + indices
            cohorts.append(
                Cohort(
                    cohort_senders,
                    self.compute_batch_sizes(sample_count),
                    self._sample_indices[offset_indices],
                )
            )
        return cohorts

    def _draw_from_sampler(self, sender: int, round_index: int) -> Cohort:
        """Iterate the device's sampler once for each local epoch. Local steps draw from one epoch with replacement."""
        settings, source = self._settings, self._batch_sources[sender]
        rng = create_rng(self._seed, "sampler steps", round_index, sender)
        batches: list[Ints] = []
        with seed_generators(derive_torch_seed(self._seed, "sampler", round_index, sender)):
            epochs = [source.draw_epoch() for _ in range(settings.local_epochs or 1)]
        for epoch in epochs:
            rows = np.concatenate(epoch)
            if source.keeps_batches and settings.batch_size:
                order = (
                    range(len(epoch)) if settings.local_epochs else rng.integers(len(epoch), size=settings.local_steps)
                )
                batches += [epoch[index] for index in order]
            elif settings.local_epochs:
                batch_ends = np.cumsum(self.compute_batch_sizes(len(rows)))
                batches += np.split(rows, batch_ends[batch_ends < len(rows)])
            else:
                size = settings.batch_size
                batches += [rng.choice(rows, size) if size else rows for _ in range(settings.local_steps)]
        return Cohort(np.array([sender]), tuple(map(len, batches)), np.concatenate(batches)[None])

    def draw_active_indices(self, selected_count: int, round_index: int) -> Ints | slice:
        """Return the indices of the `selected_count` devices that do not drop out. Redraw if all drop out."""
        if not self._settings.device_dropout:
            return slice(None)
        rng = create_rng(self._seed, "device dropout", round_index)
        while not len(active_indices := np.flatnonzero(rng.random(selected_count) >= self._settings.device_dropout)):
            pass
        return active_indices
