"""Draws dropout masks, whose elements are 0 with probability p and `1 / (1 - p)` otherwise."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hil.learning.local.stacked.operations import DROPOUTS
from hil.learning.local.stacked.tracer import Call


def is_active_dropout(call: Call) -> bool:
    """Return whether `call` is a dropout in training mode with a nonzero probability."""
    return call.name in DROPOUTS and call.kwargs.get("training", True) and call.kwargs.get("p") != 0


class MaskSampler:
    """Draws the masks of one dropout call, by applying it to ones."""

    def __init__(self, call: Call, device: torch.device) -> None:
        meta_output = call.meta_output
        shape, strides = meta_output.shape, meta_output.stride()
        if meta_output.ndim == {"dropout1d": 3, "dropout2d": 4}.get(call.name):
            ones = (1,) * (meta_output.ndim - 2)
            shape, strides = (*shape[:2], *ones), (shape[1], 1, *ones)
        # Random numbers are drawn in memory order, so the mask has the strides of the model's own.
        self._ones = torch.empty_strided(shape, strides, dtype=meta_output.dtype, device=device).fill_(1)
        self._call = call

    def draw_device_mask(self) -> Tensor:
        """Return one device's mask, from the random numbers that the model's own call would use."""
        return self._apply_dropout(self._ones)

    def draw_group_mask(self, device_count: int) -> Tensor:
        """Return independent masks from a single call: (device_count, ...)."""
        draw_masks = torch.vmap(self._apply_dropout, randomness="different")
        masks: Tensor = draw_masks(self._ones.expand(device_count, *self._ones.shape))
        return masks

    def _apply_dropout(self, values: Tensor) -> Tensor:
        output: Tensor = self._call.function(values, *self._call.args[1:], **self._call.kwargs)
        return output


def draw_loop_masks(step_samplers: Sequence[Sequence[MaskSampler]], device_count: int) -> Iterator[list[Tensor]]:
    """Yield each step's masks, (device_count, ...). They equal the loop trainer's, which takes each device in turn."""
    device_masks = [
        [[sampler.draw_device_mask() for sampler in samplers] for samplers in step_samplers]
        for _ in range(device_count if any(step_samplers) else 1)
    ]
    for step_masks in zip(*device_masks, strict=True):
        yield [torch.stack(masks) for masks in zip(*step_masks, strict=True)]


def draw_group_masks(step_samplers: Sequence[Sequence[MaskSampler]], device_count: int) -> Iterator[list[Tensor]]:
    """Like `draw_loop_masks`, with one call for each step and dropout. The masks differ from the loop trainer's."""
    for samplers in step_samplers:
        yield [sampler.draw_group_mask(device_count) for sampler in samplers]
