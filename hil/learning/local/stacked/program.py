"""Compiles a trace into a program that runs for any number of devices."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hil.learning.local.stacked import operations
from hil.learning.local.stacked.errors import UntraceableModelError
from hil.learning.local.stacked.masks import MaskSampler, is_active_dropout
from hil.learning.local.stacked.tracer import Call, Slot, Trace, find_leaves, map_leaves

SlotValues = list[Any]
"""Indexed by slot: (device_count, ...)."""
Step = Callable[[SlotValues, int], Any]
"""Takes the slot values and the number of devices."""


class Program:
    def __init__(self, trace: Trace, parameter_sizes: Sequence[int]) -> None:
        self.trace, self.running_statistic_slots, self.counter_increments = (
            trace,
            trace.running_statistic_slots,
            trace.counter_increments,
        )
        self._slot_count, self._output_index = trace.slot_count, trace.output.index
        self.mask_samplers: list[MaskSampler] = []
        self._mask_slots: list[int] = []
        self._steps = [(self._compile_call(call), [slot.index for slot in call.output_slots]) for call in trace.calls]
        self.activation_count = trace.input_element_count + sum(
            tensor.numel()
            for call in trace.calls
            if not call.is_view
            for tensor in find_leaves(call.meta_output, Tensor)
        )
        """The number of elements that one device's step computes."""
        self.mask_element_count = sum(call.meta_output.numel() for call in trace.calls if is_active_dropout(call))
        self.fused_step_count = sum(
            call.meta_output[0].shape[0] for call in trace.calls if _is_fused_recurrence(call, trace.device)
        )
        """The time steps of all recurrent layers that the loop trainer runs in a fused kernel."""
        use_counts = Counter(slot.index for call in trace.calls for slot in find_leaves((call.args, call.kwargs), Slot))
        self.linear_row_counts = {
            weight.index: call.meta_output.numel() // call.meta_output.shape[-1]
            for call in trace.calls
            if call.name == "linear" and not call.is_vmapped
            if isinstance(weight := call.args[1], Slot)
            if weight.index < len(parameter_sizes) and use_counts[weight.index] == 1
        }
        """For each parameter that is used only as the weight of one linear layer, that layer's input row count."""
        _validate_transposed_convolutions(trace, parameter_sizes)

    def run(self, arguments: SlotValues, running_statistics: dict[str, Tensor], masks: Sequence[Tensor]) -> Tensor:
        """Return the scores. `arguments` holds the parameters and then the inputs, each (device_count, ...)."""
        values, device_count = arguments + [None] * (self._slot_count - len(arguments)), len(arguments[-1])
        for name, slot in self.running_statistic_slots.items():
            values[slot.index] = running_statistics[name]
        for index, mask in zip(self._mask_slots, masks, strict=True):
            values[index] = mask
        for step, results in self._steps:
            result = step(values, device_count)
            for index, tensor in zip(results, [result] if isinstance(result, Tensor) else result, strict=True):
                values[index] = tensor
        output: Tensor = values[self._output_index]
        return output

    def _compile_call(self, call: Call) -> Step:
        if call.is_vmapped:
            return _compile_vmapped_call(call)
        if is_active_dropout(call):
            return self._compile_dropout(call)
        if call.name in operations.RESHAPES | operations.DROPOUTS:
            source_index, shape = call.args[0].index, call.meta_output.shape
            return lambda values, device_count: values[source_index].reshape(device_count, *shape)
        if call.name in operations.ELEMENTWISE:
            return _bind_arguments(call.function, call, partial(_create_broadcast_getter, call.meta_output.ndim + 1))
        return _bind_arguments(
            partial(operations.STACKED_OPERATIONS[call.name], call.function), call, _create_stacked_getter
        )

    def _compile_dropout(self, call: Call) -> Step:
        source_index, mask_index = call.args[0].index, self._slot_count
        self._slot_count += 1
        self._mask_slots.append(mask_index)
        self.mask_samplers.append(MaskSampler(call, self.trace.device))
        return lambda values, _: values[source_index] * values[mask_index]


def _is_fused_recurrence(call: Call, device: torch.device) -> bool:
    """Return whether `call` runs over a sequence in PyTorch's oneDNN kernel for LSTMs, or in cuDNN."""
    is_sequence = call.name == "run_recurrence" and len(call.meta_output[0]) > 1
    return is_sequence and (device.type == "cuda" or call.args[-1] == "lstm")


def _bind_arguments(function: Callable[..., Tensor], call: Call, create_getter: Callable[[Any], Step | None]) -> Step:
    """Return a step that calls `function`. Arguments for which `create_getter` returns None are constant."""
    positions = [(index, getter) for index, value in enumerate(call.args) if (getter := create_getter(value))]
    keywords = [(key, getter) for key, value in call.kwargs.items() if (getter := create_getter(value))]
    fixed_args, fixed_kwargs = call.args, call.kwargs

    def run_step(values: SlotValues, device_count: int) -> Tensor:
        args, kwargs = list(fixed_args), dict(fixed_kwargs)
        for index, getter in positions:
            args[index] = getter(values, device_count)
        for key, getter in keywords:
            kwargs[key] = getter(values, device_count)
        return function(*args, **kwargs)

    return run_step


def _create_broadcast_getter(rank: int, value: Any) -> Step | None:
    return (lambda values, _: operations.expand_to_rank(values[value.index], rank)) if isinstance(value, Slot) else None


def _create_stacked_getter(value: Any) -> Step | None:
    if isinstance(value, Slot):
        return lambda values, _: values[value.index]
    if isinstance(value, Tensor):
        return lambda _, device_count: value.expand(device_count, *value.shape)
    if isinstance(value, list | tuple) and (
        getters := [getter for item in value if (getter := _create_stacked_getter(item))]
    ):
        return lambda values, device_count: [getter(values, device_count) for getter in getters]
    return None


def _compile_vmapped_call(call: Call) -> Step:
    slots = list(dict.fromkeys(find_leaves((call.args, call.kwargs), Slot)))

    @torch.vmap
    def run_device(*tensors: Tensor) -> list[Tensor]:
        slot_values = dict(zip(slots, tensors, strict=True))
        args, kwargs = map_leaves(
            lambda value: slot_values[value] if isinstance(value, Slot) else value, (call.args, call.kwargs)
        )
        return find_leaves(call.function(*args, **kwargs), Tensor)

    return lambda values, _: run_device(*(values[slot.index] for slot in slots))


def _validate_transposed_convolutions(trace: Trace, parameter_sizes: Sequence[int]) -> None:
    """Reject a model that has most of its weights in transposed convolutions, which are slower when grouped."""
    calls = [call for call in trace.calls if call.name == "conv_transpose2d"]
    used_indices = {slot.index for call in calls for slot in find_leaves((call.args, call.kwargs), Slot)}
    if 2 * sum(size for index, size in enumerate(parameter_sizes) if index in used_indices) > sum(parameter_sizes):
        raise UntraceableModelError("most of the model's weights are in transposed convolutions")
