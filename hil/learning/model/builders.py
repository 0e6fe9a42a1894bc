"""Builds the built-in models and users' models."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hil.errors import InputError
from hil.learning.user_code import resolve_object
from hil.settings.imports import get_signature

NORM_GROUP_COUNT = 2


class DataDimensions(NamedTuple):
    """The properties of the data that determine a model's input and output sizes."""

    input_shape: tuple[int, ...]
    output_count: int
    has_complex_inputs: bool
    has_complex_labels: bool


def create_logistic(input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Return one linear layer: logistic regression, or linear regression with the loss `mse`."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), class_count))


def create_mlp(input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Return the mirror paper's model, with one hidden layer: 101,770 parameters on MNIST."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), 128), nn.ReLU(), nn.Linear(128, class_count))


def create_cnn(input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Return a network with two convolutions: 21,840 parameters on MNIST."""
    if len(input_shape) == 2:
        return _build_single_channel(create_cnn, input_shape, class_count)
    if len(input_shape) != 3 or min(input_shape[1:]) < 16:
        raise InputError(f"cnn needs images (channels, height, width) of 16 pixels or more, not {input_shape}")
    channel_count, *image_size = input_shape
    return nn.Sequential(
        nn.Conv2d(channel_count, 10, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(10, 20, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(20 * math.prod((side - 12) // 4 for side in image_size), 50),
        nn.ReLU(),
        nn.Linear(50, class_count),
    )


def _build_single_channel(build: Any, image_size: tuple[int, ...], class_count: int) -> nn.Module:
    return nn.Sequential(nn.Unflatten(1, (1, image_size[0])), build((1, *image_size), class_count))


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if out_channels == in_channels else 2
        self.body = nn.Sequential(
            *_create_conv_norm(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            *_create_conv_norm(out_channels, out_channels, 3, 1),
        )
        self.shortcut = nn.Sequential(*(_create_conv_norm(in_channels, out_channels, 1, stride) if stride > 1 else ()))

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.relu(self.body(images) + self.shortcut(images))


def _create_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False), nn.GroupNorm(
        NORM_GROUP_COUNT, out_channels
    )


def create_resnet18(input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Return ResNet-18 for small images: 11,173,962 parameters on CIFAR-10.

    The first convolution is 3 by 3, with no pooling after it. Group norm replaces batch norm, whose statistics would
    differ between devices.
    """
    if len(input_shape) == 2:
        return _build_single_channel(create_resnet18, input_shape, class_count)
    if len(input_shape) != 3:
        raise InputError(f"resnet18 needs images (channels, height, width), not {input_shape}")
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    return nn.Sequential(
        *_create_conv_norm(input_shape[0], widths[0], 3, 1),
        nn.ReLU(),
        *map(_ResidualBlock, widths, widths[1:], strict=False),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], class_count),
    )


_BUILT_IN_MODELS: dict[str, Any] = {
    "mlp": create_mlp,
    "cnn": create_cnn,
    "logistic": create_logistic,
    "resnet18": create_resnet18,
}


def _copy_model(model: nn.Module) -> nn.Module:
    """Return a deep copy. Pruning and the legacy weight norms cache non-leaf tensors, which `deepcopy` rejects."""
    values = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in values if not value.is_leaf})


class _SplitComplex(nn.Module):
    """Converts real and imaginary parts to channels: (batch_size, *shape) -> (batch_size, *output_shape)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.output_shape = (2 * shape[0], *shape[1:]) if len(shape) == 3 else (2, *shape)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([inputs.real, inputs.imag], 1).reshape(-1, *self.output_shape)


def _create_built_in(name: str, dimensions: DataDimensions) -> nn.Module:
    """The built-in models are real-valued, so each complex input or output maps to two real ones."""
    output_count = dimensions.output_count * (2 if dimensions.has_complex_labels else 1)
    if not dimensions.has_complex_inputs:
        model: nn.Module = _BUILT_IN_MODELS[name](dimensions.input_shape, output_count)
        return model
    splitter = _SplitComplex(dimensions.input_shape)
    return nn.Sequential(splitter, _BUILT_IN_MODELS[name](splitter.output_shape, output_count))


def build_model(setting: Any, get_dimensions: Callable[[], DataDimensions], module_directory: Path) -> nn.Module:
    """Return a new model, initialized from PyTorch's global generator, or a copy of the module in `setting`.

    Args:
        setting: The `model` key: a built-in name, `module:object`, a builder or a module.
        get_dimensions: Called only if the builder needs them, since it requires labels that suit the loss.
        module_directory: Searched for the user's module.
    """
    if isinstance(setting, str) and setting in _BUILT_IN_MODELS:
        return _create_built_in(setting, get_dimensions())
    build = resolve_object(setting, module_directory)
    if isinstance(build, nn.Module):
        return _copy_model(build)
    if not callable(build):
        raise InputError(
            f"expected a torch.nn.Module, or a class or function that returns one, not {type(build).__name__}"
        )
    parameters = get_signature(build).parameters.values()
    required_names = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if len(required_names) not in (0, 2):
        raise InputError(
            f"it must take (input_shape, classes) or nothing, not ({', '.join(required_names)}); "
            "wrap it in a function, or pass a model instance"
        )
    model = build(*get_dimensions()[:2]) if required_names else build()
    if not isinstance(model, nn.Module):
        raise InputError(f"it returned a {type(model).__name__}, not a torch.nn.Module")
    return model
