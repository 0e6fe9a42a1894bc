"""Compares a device's model with the server's, from which it receives only the weights and the buffers."""

import math

import torch

from hil.errors import InputError
from hil.learning.model.learner import Learner
from hil.remote.training.messages import ModelDescription

FROZEN_NORM_TOLERANCE = 1e-5
"""The relative tolerance for frozen parameters that another processor initialized from the same seed."""


def describe_model(learner: Learner) -> ModelDescription:
    frozen_norms = [
        float(torch.linalg.vector_norm(parameter.detach().abs().double()))
        for name, parameter in learner.model.named_parameters()
        if not parameter.requires_grad and name not in learner.mutated_parameter_names
    ]
    shapes = tuple(tuple(tensor.shape) for tensor in learner.parameters.tensors)
    return ModelDescription(parameter_shapes=shapes, frozen_norm=math.hypot(*frozen_norms))


def validate_same_model(device_model: ModelDescription, server_model: ModelDescription) -> None:
    if device_model.parameter_shapes != server_model.parameter_shapes:
        device_count, server_count = (
            sum(map(math.prod, model.parameter_shapes)) for model in (device_model, server_model)
        )
        raise InputError(
            f"model: its {device_count} trainable parameters differ in shape from the server's {server_count}; "
            "give both the same model, and data with the same inputs and classes"
        )
    if not math.isclose(device_model.frozen_norm, server_model.frozen_norm, rel_tol=FROZEN_NORM_TOLERANCE):
        raise InputError("model: its frozen parameters differ from the server's; load the same pretrained weights")
