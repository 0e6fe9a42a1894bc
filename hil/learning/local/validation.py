"""Validates the stacked trainer by comparing one trial step with the loop trainer's."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hil.arrays import Floats, Ints
from hil.learning.batches import Cohort
from hil.learning.data.samples import Samples
from hil.learning.local.loop import LoopTrainer
from hil.learning.local.sgd import SgdHyperparameters
from hil.learning.local.stacked.errors import UntraceableModelError
from hil.learning.local.stacked.tracer import disable_fused_layers
from hil.learning.local.trainer import Trainer, TrainingJob
from hil.learning.model.learner import Learner
from hil.learning.model.parameters import FlatParameters
from hil.learning.round_updates import RoundUpdates, UpdateBlock

RELATIVE_TOLERANCE = 0.01
"""The limit on the error in each parameter's update, over that update's norm. Rounding is far below it."""
ROUNDING_TOLERANCE = 100.0
"""For updates that are zero except for rounding: the limit, in machine epsilons of the weights and the whole update."""
MEASURED_ROUNDING_MARGIN = 10.0
"""The error may also reach this multiple of the loop trainer's own rounding error. A design choice."""


def validate_stacked_updates(learner: Learner, samples: Samples, stacked: Trainer, sample_indices: Ints) -> None:
    """Raise `UntraceableModelError` unless `stacked` and the loop trainer agree on one step.

    `sample_indices` is (device_count, batch_size).

    The step starts from random weights, since initial weights such as a zero gate hide the layers behind them. Each
    parameter is compared separately, so that a large gradient does not hide a small one.
    """
    parameters, (device_count, batch_size) = learner.parameters, sample_indices.shape
    senders = np.arange(device_count)
    job = TrainingJob([Cohort(senders, (batch_size,), sample_indices)], SgdHyperparameters(1.0))

    def compute_updates(trainer: Trainer) -> Floats:
        with learner.isolate_trial(), _use_full_precision(), disable_fused_layers(), np.errstate(all="ignore"):
            return RoundUpdates(senders, (UpdateBlock(group.segments) for group in trainer.train(job))).dense()

    def compute_norms(updates: Floats) -> Floats:
        """Return the norm of each parameter's columns in `updates`."""
        return np.array([np.linalg.norm(part) for part in np.hsplit(updates, np.cumsum(parameters.sizes)[:-1])])

    loop, epsilon = LoopTrainer(learner, samples, ""), torch.finfo(parameters.dtype).eps
    with _randomize_weights(parameters):
        expected, actual = compute_updates(loop), compute_updates(stacked)
        total_norm = float(np.linalg.norm(expected))
        if not 0 < total_norm < math.inf:
            raise UntraceableModelError("the updates of a trial step were zero or not finite")
        weight_norms = np.array([float(tensor.norm()) for tensor in parameters.tensors])
        limits = RELATIVE_TOLERANCE * compute_norms(expected)
        limits += ROUNDING_TOLERANCE * epsilon * (weight_norms + total_norm)
        errors = compute_norms(actual - expected)
        if (errors <= limits).all():
            return
        # A layer such as batch norm can amplify rounding. Changing the weights' last bit measures how much.
        parameters.shared.copy_(torch.nextafter(parameters.shared, parameters.shared.new_tensor(math.inf)))
        parameters.load_shared()
        rounding_errors = compute_norms(compute_updates(loop) - expected)
    max_allowance = math.sqrt(epsilon) * total_norm  # A larger response is a discontinuity, such as a flipped ReLU.
    allowances = np.minimum(MEASURED_ROUNDING_MARGIN * rounding_errors, max_allowance)
    if not (errors <= limits + allowances).all():
        raise UntraceableModelError("the stacked and loop trainers computed different updates in a trial step")


@contextmanager
def _use_full_precision() -> Iterator[None]:
    """Disable TF32 and bfloat16 in float32 operations. Their rounding flips enough ReLUs to fail the trial."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with backends.flags(fp32_precision="ieee"), ExitStack() as stack:
        # An explicit setting, as by `set_float32_matmul_precision`, overrides the general one. The others inherit it.
        for scope in (cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.rnn, mkldnn.matmul):
            if scope.fp32_precision != "ieee":
                stack.callback(setattr, scope, "fp32_precision", scope.fp32_precision)
                scope.fp32_precision = "ieee"
        yield


@contextmanager
def _randomize_weights(parameters: FlatParameters) -> Iterator[None]:
    original_weights, generator = parameters.shared.clone(), torch.Generator().manual_seed(0)
    try:
        for weights in parameters.split(parameters.shared):
            weights.copy_(_draw_weights(weights.shape, generator))
        parameters.load_shared()
        yield
    finally:
        parameters.shared.copy_(original_weights)
        parameters.load_shared()


def _draw_weights(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Matrices keep the scale of their input. Vectors and scalars are positive, as scales and variances must be."""
    if len(shape) < 2:
        return 0.25 + 0.5 * torch.rand(shape, generator=generator)
    return torch.randn(shape, generator=generator) / math.sqrt(math.prod(shape[1:]))
