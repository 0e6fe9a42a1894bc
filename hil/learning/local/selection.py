"""Selects the trainer from the model's operations. Nothing is timed, so the selection is deterministic."""

import numpy as np

from hil.arrays import Ints
from hil.learning.batches import BatchSchedule
from hil.learning.data.samples import Samples
from hil.learning.local.loop import LoopTrainer
from hil.learning.local.stacked.errors import UntraceableModelError
from hil.learning.local.stacked.program import Program
from hil.learning.local.stacked.python_state import PythonState
from hil.learning.local.stacked.tracer import trace_model, validate_no_hooks
from hil.learning.local.stacked.trainer import StackedTrainer
from hil.learning.local.trainer import Trainer
from hil.learning.local.validation import validate_stacked_updates
from hil.learning.model.learner import Learner
from hil.learning.user_code import format_error
from hil.resource_errors import reraise_resource_error

MAX_MASK_ELEMENTS = 1 << 27
"""The limit on one device's dropout masks, which are drawn in advance for all its steps. A design choice."""
GROUP_MASK_DEVICE_TYPES = {"cuda"}
"""Where a group's dropout masks are drawn in one call. On the CPU that saves little, so they equal the loop's."""
MIN_GROUP_SIZE = 2
"""With fewer devices in a group the loop trainer is faster, except for a perceptron."""
FUSED_STEPS_PER_DEVICE = 12
MAX_REQUIRED_GROUP_SIZE = 8
"""A stacked recurrent layer has an overhead for each time step, which PyTorch's fused kernels lack. To amortize it, a
group needs one device for each `FUSED_STEPS_PER_DEVICE` steps, up to this size. Both are fitted to LSTMs on the CPU.
"""


class TrainerSelector:
    """Selects the stacked trainer if it supports the model and is faster, or else the loop trainer."""

    def __init__(self, learner: Learner, samples: Samples, schedule: BatchSchedule, loop_reason: str | None) -> None:
        """A `loop_reason` forces the loop trainer, and is reported as the reason for it."""
        self._learner, self._samples = learner, samples
        self._monitored_state: tuple[PythonState, bytes] | None = None
        try:
            if loop_reason := loop_reason or samples.unstackable_reason:
                raise UntraceableModelError(loop_reason)
            self._trainer: Trainer = self._create_stacked_trainer(schedule)
        except UntraceableModelError as trace_error:
            self._trainer = LoopTrainer(learner, samples, str(trace_error))
        except Exception as error:  # The model has passed validation, so only the stacked trainer fails on it.
            reraise_resource_error(error)  # The trainers round differently, so free memory must not select one.
            self._trainer = LoopTrainer(learner, samples, f"the model cannot be stacked ({format_error(error)})")

    @property
    def trainer(self) -> Trainer:
        """The current trainer. It becomes the loop if a callback changes a traced constant, such as a global."""
        if self._monitored_state and self._monitored_state[0].snapshot_external_values() != self._monitored_state[1]:
            self._monitored_state = None
            self._trainer = LoopTrainer(
                self._learner, self._samples, "a value that the model reads changed during the run"
            )
        return self._trainer

    def _create_stacked_trainer(self, schedule: BatchSchedule) -> StackedTrainer:
        learner, parameters, size_sequences = self._learner, self._learner.parameters, schedule.collect_batch_sizes()
        if parameters.has_lower_precision or any(parameter.is_complex() for parameter in parameters.trainable):
            raise UntraceableModelError("the model has parameters with reduced-precision, mixed or complex dtypes")
        validate_no_hooks(learner.model)
        with learner.isolate_trial():
            python_state = PythonState(learner.model)
            initial_snapshots = python_state.snapshot_attributes(), python_state.snapshot_external_values()
            sizes = sorted({size for batch_sizes in size_sequences for size in batch_sizes})
            programs = {
                size: Program(
                    trace_model(learner, learner.load_batch(self._samples, self._draw_sample_indices(size))),
                    parameters.sizes,
                )
                for size in sizes
            }
            learner.model.eval()
            if trace_model(learner, learner.load_batch(self._samples, self._draw_sample_indices(2))).counter_increments:
                raise UntraceableModelError("the model increments a state buffer in evaluation mode")
            learner.model.train()
            if (python_state.snapshot_attributes(), python_state.snapshot_external_values()) != initial_snapshots:
                raise UntraceableModelError("the model's forward pass mutates Python state")
        if any(
            program.linear_row_counts.keys() != programs[sizes[0]].linear_row_counts.keys()
            for program in programs.values()
        ):
            raise UntraceableModelError("the model's operations depend on the batch size")
        if (
            max(sum(programs[size].mask_element_count for size in batch_sizes) for batch_sizes in size_sequences)
            > MAX_MASK_ELEMENTS
        ):
            raise UntraceableModelError(
                f"the dropout masks of one device's steps exceed {MAX_MASK_ELEMENTS:,} elements"
            )
        stacked_trainer = StackedTrainer(learner, self._samples, programs)
        if not stacked_trainer.is_perceptron:
            step_count = max(program.fused_step_count for program in programs.values())
            min_group_size = max(MIN_GROUP_SIZE, min(step_count / FUSED_STEPS_PER_DEVICE, MAX_REQUIRED_GROUP_SIZE))
            if schedule.compute_mean_cohort_size() < min_group_size:
                raise UntraceableModelError("too few devices have batches of the same sizes")
            if min(map(stacked_trainer.compute_max_group_size, size_sequences)) < min_group_size:
                raise UntraceableModelError("the model and its batches are too large to gain from stacking")
        validate_stacked_updates(
            learner, self._samples, stacked_trainer, self._draw_sample_indices(2 * sizes[-1]).reshape(2, -1)
        )
        stacked_trainer.matches_loop_masks = parameters.shared.device.type not in GROUP_MASK_DEVICE_TYPES
        self._monitored_state = python_state, initial_snapshots[1]
        return stacked_trainer

    def _draw_sample_indices(self, sample_count: int) -> Ints:
        return np.random.default_rng(0).integers(len(self._samples), size=sample_count)
