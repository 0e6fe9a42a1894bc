"""The stacked trainer, which runs the model's trace with the devices as an extra dimension."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hil.arrays import Array, Ints, to_numpy
from hil.learning.arrays import as_array, get_array_module
from hil.learning.batches import Cohort
from hil.learning.data.samples import Samples
from hil.learning.local.sgd import SgdHyperparameters, SgdStepper
from hil.learning.local.stacked.gradients import StackedModels, compute_stacked_gradients
from hil.learning.local.stacked.linear import DenseLinear, LowRankLinear, StackedLinear, is_low_rank_cheaper
from hil.learning.local.stacked.masks import draw_group_masks, draw_loop_masks
from hil.learning.local.stacked.perceptron import Perceptron
from hil.learning.local.stacked.program import Program
from hil.learning.local.trainer import GroupResult, TrainingJob, compute_buffer_change
from hil.learning.model.learner import Learner
from hil.learning.round_updates import DenseSegment, UpdateSegment
from hil.learning.tasks import Classification

MAX_GROUP_ELEMENTS = {"cpu": 1 << 24, "cuda": 1 << 27}
"""The limit on a group's weights and activations. A design choice: larger groups cost memory and save little time."""
KERNEL_COST = 8
"""The cost of a convolution kernel's element against `MAX_GROUP_ELEMENTS`. A design choice: kernels are reordered in
every step, so large grouped convolutions are slower than the loop trainer.
"""


class _GroupPlan(NamedTuple):
    """The execution plan for devices with one sequence of batch sizes."""

    programs: list[Program]
    low_rank_row_counts: dict[int, list[int]]
    max_group_size: int


class StackedTrainer:
    name = "stacked"

    def __init__(self, learner: Learner, samples: Samples, programs: Mapping[int, Program]) -> None:
        """`programs` is keyed by batch size."""
        self._learner, self._samples, self._programs = learner, samples, programs
        self._initial_weights = learner.parameters.tensors
        self._plans: dict[tuple[int, ...], _GroupPlan] = {}
        self.uses_rng = not learner.task.averages or any(program.mask_samplers for program in programs.values())
        self.matches_loop_masks = True
        """Whether dropout draws the loop trainer's masks, which takes one call for each device."""
        perceptrons = {Perceptron.from_program(program, len(self._initial_weights)) for program in programs.values()}
        supports_perceptron = (
            len(perceptrons) == 1
            and type(learner.task) is Classification
            and isinstance(as_array(self._initial_weights[0]), np.ndarray)
        )
        self._perceptron = perceptrons.pop() if supports_perceptron and len(learner.binding.keys) == 1 else None
        model_description = (
            "is a multilayer perceptron" if self._perceptron else "does the same known operations on every batch"
        )
        self.reason = f"the model {model_description}"

    @property
    def is_perceptron(self) -> bool:
        return self._perceptron is not None

    def compute_max_group_size(self, batch_sizes: tuple[int, ...]) -> int:
        return self._create_plan(batch_sizes).max_group_size

    def train(self, job: TrainingJob) -> Iterator[GroupResult]:
        self._initial_weights = self._learner.parameters.tensors
        for cohort in job.cohorts:
            if cohort.batch_sizes not in self._plans:
                self._plans[cohort.batch_sizes] = self._create_plan(cohort.batch_sizes)
            plan = self._plans[cohort.batch_sizes]
            for group in cohort.split_groups(plan.max_group_size):
                yield self._train_group(group, plan, job.sgd)

    def _create_plan(self, batch_sizes: tuple[int, ...]) -> _GroupPlan:
        programs = [self._programs[size] for size in batch_sizes]
        row_counts = {
            index: [program.linear_row_counts[index] for program in programs] for index in programs[0].linear_row_counts
        }
        low_rank_row_counts = {
            index: counts
            for index, counts in row_counts.items()
            if is_low_rank_cheaper(self._initial_weights[index], sum(counts))
        }
        element_count = max(program.activation_count for program in programs)
        element_count += sum(program.mask_element_count for program in programs)
        for index, initial_weights in enumerate(self._initial_weights):
            element_count += (
                sum(low_rank_row_counts[index]) * sum(initial_weights.shape)
                if index in low_rank_row_counts
                else initial_weights.numel()
            )
        kernel_element_count = sum(
            initial_weights.numel()
            for index, initial_weights in enumerate(self._initial_weights)
            if index not in row_counts
        )
        element_count = max(element_count, KERNEL_COST * kernel_element_count)
        return _GroupPlan(
            programs,
            low_rank_row_counts,
            max(1, MAX_GROUP_ELEMENTS[self._initial_weights[0].device.type] // element_count),
        )

    def _train_group(self, group: Cohort, plan: _GroupPlan, sgd: SgdHyperparameters) -> GroupResult:
        device_count, programs = len(group.senders), plan.programs
        model, perceptron = self._learner.model, self._perceptron
        first_layer_index = perceptron.stages[0].weight_index if perceptron else None
        # A first layer in low-rank form stores the inputs of all steps anyway, so they are gathered at once.
        all_batches = (
            self._load_flat_batch(group.sample_indices) if first_layer_index in plan.low_rank_row_counts else None
        )
        layers: dict[int, StackedLinear] = {}
        for index in programs[0].linear_row_counts:
            initial_weights, row_counts = self._initial_weights[index], plan.low_rank_row_counts.get(index)
            precomputed_inputs = all_batches[0] if all_batches and index == first_layer_index else None
            # An unused layer steps with zero gradients, so without weight decay it is skipped as in `SgdStepper`.
            is_unused = all(index in program.trace.unused_parameter_indices for program in programs)
            layer_sgd = replace(sgd, weight_decay=0.0) if is_unused and not sgd.proximal_mu else sgd
            layers[index] = (
                LowRankLinear(initial_weights, layer_sgd, device_count, row_counts, precomputed_inputs)
                if row_counts
                else DenseLinear(initial_weights, layer_sgd)
            )
        dense_weights = {
            index: _replicate_tensor(initial_weights, device_count)
            for index, initial_weights in enumerate(self._initial_weights)
            if index not in layers
        }
        statistics = {
            name: _replicate_tensor(model.get_buffer(name), device_count)
            for name in programs[0].running_statistic_slots
        }
        models = StackedModels(layers, dense_weights, statistics)
        stepper = SgdStepper(sgd, [self._initial_weights[index] for index in dense_weights])
        spans = [slice(*ends) for ends in pairwise([0, *accumulate(group.batch_sizes)])]
        score_sums: Array = 0
        gradients: Sequence[Tensor | None]
        label_counts = np.zeros(device_count)
        draw_masks = draw_loop_masks if self.matches_loop_masks else draw_group_masks
        step_masks = draw_masks([program.mask_samplers for program in programs], device_count)
        for program, span, masks in zip(programs, spans, step_masks, strict=True):
            if perceptron:
                batch = (
                    [part[:, span] for part in all_batches]
                    if all_batches
                    else self._load_flat_batch(group.sample_indices[:, span])
                )
                gradients, step_score_sums = perceptron.compute_gradients(models, batch[0], batch[1], masks)
                label_counts += span.stop - span.start
            else:
                inputs, labels = self._load_batch(group.sample_indices[:, span])
                gradients, step_score_sums = compute_stacked_gradients(
                    self._learner, program, models, inputs, labels, masks
                )
                label_counts += list(map(self._learner.task.count_labels, labels))
            stepper.step(list(dense_weights.values()), gradients)
            score_sums = score_sums + step_score_sums
        changes = {name: compute_buffer_change(values, model.get_buffer(name)) for name, values in statistics.items()}
        for name, count in programs[0].counter_increments.items():
            changes[name] = _replicate_tensor(
                torch.full_like(model.get_buffer(name), count * len(programs)), device_count
            ).double()
        return GroupResult(
            group.senders, list(self._generate_segments(models)), to_numpy(score_sums) / label_counts.clip(1), changes
        )

    def _load_batch(self, sample_indices: Ints) -> tuple[list[Tensor], Tensor]:
        inputs, labels = self._learner.binding.prepare_batch(self._samples.view(sample_indices.ravel()))
        shape = sample_indices.shape
        return [tensor.unflatten(0, shape) for tensor in inputs], labels.unflatten(0, shape)

    def _load_flat_batch(self, sample_indices: Ints) -> tuple[Array, Array]:
        (inputs,), labels = self._learner.binding.prepare_batch(self._samples.view(sample_indices.ravel()))
        return inputs.numpy().reshape(*sample_indices.shape, -1), labels.numpy().reshape(sample_indices.shape)

    def _generate_segments(self, models: StackedModels) -> Iterator[UpdateSegment]:
        for is_layer, indices in groupby(range(len(self._initial_weights)), key=models.layers.__contains__):
            if is_layer:
                yield from (models.layers[index].compute_update() for index in indices)
            else:
                updates = [
                    as_array(models.dense_weights[index].sub_(self._initial_weights[index])) for index in indices
                ]
                yield DenseSegment(
                    get_array_module(updates[0]).concat([update.reshape(len(update), -1) for update in updates], axis=1)
                )


def _replicate_tensor(tensor: Tensor, device_count: int) -> Tensor:
    """Return `device_count` stacked copies. Kernels are channels-last like the images, to avoid reordering them."""
    if tensor.ndim == 4:
        return tensor.new_empty(device_count, *tensor.movedim(1, 3).shape).movedim(4, 2).copy_(tensor)
    return tensor.new_empty(device_count, *tensor.shape).copy_(tensor)
