"""Records a model's forward pass on one batch as a list of operations that can run for many devices at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hil.learning.local.stacked import operations
from hil.learning.local.stacked.decompositions import DECOMPOSITIONS
from hil.learning.local.stacked.errors import UntraceableModelError
from hil.learning.model.learner import Learner
from hil.learning.model_batch import ModelBatch
from hil.learning.outputs import extract_scores
from hil.learning.randomness import seed_generators, serialize_generator_states

_SUPPORTED_OPERATIONS = (
    operations.ELEMENTWISE
    | operations.RESHAPES
    | operations.DROPOUTS
    | operations.VMAPPED_OPERATIONS
    | set(operations.STACKED_OPERATIONS)
)
_IN_PLACE_OPERATORS = {
    "__iadd__": "add",
    "__isub__": "sub",
    "__imul__": "mul",
    "__idiv__": "div",
    "__itruediv__": "div",
}
_HOOK_TYPES = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


@dataclass(frozen=True)
class Slot:
    """A reference to a tensor whose value differs between devices."""

    index: int


class Call(NamedTuple):
    """One recorded operation, with a `Slot` in place of each traced tensor."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output_slots: tuple[Slot, ...]
    meta_output: Any
    """The return value, as tensors on the `meta` device."""
    is_vmapped: bool
    """Whether the call has no stacked implementation, and runs under `torch.vmap`."""
    is_view: bool
    """Whether the result shares the memory of the first argument."""


@dataclass
class Trace:
    """The first slots hold the trainable parameters, and the next ones the inputs."""

    batch_size: int
    input_element_count: int
    device: torch.device
    calls: list[Call] = field(default_factory=list)
    slot_count: int = 0
    output: Slot = Slot(0)
    running_statistic_slots: dict[str, Slot] = field(default_factory=dict)
    """The slot of each running mean or variance that batch norm updates, by buffer name."""
    counter_increments: dict[str, int] = field(default_factory=dict)
    """The increment per batch of each counter buffer, such as `num_batches_tracked`, by buffer name."""
    unused_parameter_indices: set[int] = field(default_factory=set)
    """The parameters that get no gradient from the output."""


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return `value` with `function` applied to each leaf of its nested lists, tuples and dicts."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def find_leaves(value: Any, leaf_type: type) -> list[Any]:
    """Return the instances of `leaf_type` in the nested lists, tuples and dicts of `value`."""
    matches: list[Any] = []
    map_leaves(lambda item: matches.append(item) if isinstance(item, leaf_type) else None, value)
    return matches


def _get_storage_address(tensor: Tensor) -> int:
    """Return the address of the memory that `tensor` shares with its views, or its `id` if it is sparse."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _create_meta_tensor(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _find_unused_parameters(parameters: list[nn.Parameter], output: Tensor) -> set[int]:
    """Return the indices of the `parameters` that are not in the autograd graph of `output`."""
    visited_nodes: set[Any] = set()
    pending_nodes: list[Any] = [output.grad_fn]
    while pending_nodes:
        if (node := pending_nodes.pop()) is not None and node not in visited_nodes:
            visited_nodes.add(node)
            pending_nodes += [next_node for next_node, _ in node.next_functions]
    used_ids = {id(node.variable) for node in visited_nodes if hasattr(node, "variable")}
    return {index for index, parameter in enumerate(parameters) if id(parameter) not in used_ids}


def validate_no_hooks(model: nn.Module) -> None:
    has_module_hooks = any(getattr(module, f"_{hook_type}") for module in model.modules() for hook_type in _HOOK_TYPES)
    has_global_hooks = any(getattr(nn.modules.module, f"_global_{hook_type}") for hook_type in _HOOK_TYPES)
    if has_module_hooks or has_global_hooks or any(parameter._backward_hooks for parameter in model.parameters()):
        raise UntraceableModelError("the model has forward or backward hooks")


@contextmanager
def disable_fused_layers() -> Iterator[None]:
    """Disable cuDNN and the fast path of PyTorch's attention modules, which a trace cannot reproduce.

    With cuDNN, recurrent layers reallocate their weights and draw dropout masks from a generator of their own. The
    fast path branches on the values of the padding mask.
    """
    backends: Any = torch.backends
    had_cudnn, had_fast_path = backends.cudnn.enabled, backends.mha.get_fastpath_enabled()
    backends.cudnn.enabled = False
    backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        backends.cudnn.enabled = had_cudnn
        backends.mha.set_fastpath_enabled(had_fast_path)


def trace_model(learner: Learner, batch: ModelBatch) -> Trace:
    """Return the trace of the model on `batch`, or raise `UntraceableModelError`."""
    recorder = _Recorder(learner.model, learner.parameters.trainable, batch)
    with disable_fused_layers(), recorder:
        outputs = learner.compute_outputs(batch)
    if not isinstance(outputs, Tensor) and not learner.task.averages:
        raise UntraceableModelError("the loss takes several outputs")
    return recorder.finalize_trace(extract_scores(outputs))


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, parameters: list[nn.Parameter], batch: ModelBatch) -> None:
        self._trace = Trace(len(batch.labels), sum(tensor.numel() for tensor in batch.inputs), batch.labels.device)
        self._parameters, arguments = parameters, [*parameters, *batch.inputs]
        self._traced_tensors: dict[int, tuple[Tensor, Slot, int]] = {}
        """By `id`: the tensor, whose reference prevents reuse of that `id`, its slot, and its recorded version."""
        self._argument_storages = set(map(_get_storage_address, arguments))
        self._scratch_tensors: dict[int, Tensor] = {}
        """By storage address: constants that this forward pass allocated, and that no recorded call has read."""
        self._buffer_names = {id(buffer): name for name, buffer in model.named_buffers()}
        self._accessed_buffer_names: set[str] = set()
        self._generator_states = serialize_generator_states()
        self._first_error: UntraceableModelError | None = None
        for tensor in arguments:
            self._register_tensor(tensor)

    def finalize_trace(self, scores: Tensor) -> Trace:
        if self._first_error:  # The model's own code may have caught it.
            raise self._first_error
        if serialize_generator_states() != self._generator_states:
            raise UntraceableModelError("the model draws random numbers outside dropout")
        if self._accessed_buffer_names & {*self._trace.running_statistic_slots, *self._trace.counter_increments}:
            raise UntraceableModelError("the model reads a state buffer that its forward pass also updates")
        self._trace.output = self._get_slot(scores)
        self._trace.unused_parameter_indices = _find_unused_parameters(self._parameters, scores)
        return self._trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._record_call(func, tuple(args), dict(kwargs or {}))
        except UntraceableModelError as error:
            self._first_error = self._first_error or error
            raise

    def _record_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        tensors = find_leaves((args, kwargs), Tensor)
        if name in operations.SHAPE_QUERIES:
            return function(*args, **kwargs)
        if not any(id(tensor) in self._traced_tensors for tensor in tensors):
            return self._run_constant_operation(name, function, args, kwargs, tensors)
        if name in DECOMPOSITIONS:
            with self:
                return DECOMPOSITIONS[name](*args, **kwargs)
        in_place = kwargs.pop("inplace", False) or name in _IN_PLACE_OPERATORS or name.rstrip("_") + "_" == name
        if in_place and name not in _SUPPORTED_OPERATIONS:
            name = _IN_PLACE_OPERATORS.get(name, name[:-1])
            function = getattr(Tensor, name, None) or getattr(nn.functional, name, None)
        self._validate_call(name, args, kwargs)
        statistic_slots = self._register_running_statistics(args, kwargs) if name == "batch_norm" else {}
        self._record_buffer_reads([tensor for tensor in tensors if id(tensor) not in statistic_slots])
        for tensor in tensors:
            self._scratch_tensors.pop(_get_storage_address(tensor), None)
        recorded_args, recorded_kwargs = map_leaves(
            lambda value: statistic_slots.get(id(value)) or self._convert_argument(value), (args, kwargs)
        )
        with seed_generators(0, self._trace.device) if name in operations.DROPOUTS else nullcontext():
            result = function(*args, **kwargs)
        if (in_place or name in operations.RESHAPES) and result.dtype != args[0].dtype:
            raise UntraceableModelError("the model reinterprets or overwrites a tensor with a different dtype")
        if in_place:
            if id(args[0]) not in self._traced_tensors or _get_storage_address(args[0]) in self._argument_storages:
                raise UntraceableModelError("the model modifies its inputs, parameters or state in place")
            result = args[0].copy_(result)
        outputs = find_leaves(result, Tensor)
        is_vmapped = name in operations.VMAPPED_OPERATIONS or (
            name in operations.STACKED_OPERATIONS and not operations.is_stackable(name, args, kwargs)
        )
        is_view = not in_place and _get_storage_address(outputs[0]) == _get_storage_address(tensors[0])
        self._trace.calls.append(
            Call(
                name,
                function,
                recorded_args,
                recorded_kwargs,
                tuple(map(self._register_tensor, outputs)),
                map_leaves(_create_meta_tensor, result),
                is_vmapped,
                is_view,
            )
        )
        return result

    def _validate_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name in ("__bool__", "item", "__float__", "__int__", "__index__", "tolist"):
            raise UntraceableModelError("the model's control flow may depend on tensor values")
        if (
            name not in _SUPPORTED_OPERATIONS
            or "out" in kwargs
            or kwargs.get("max_norm")
            or kwargs.get("return_indices")
        ):
            raise UntraceableModelError(f"the model calls {name}, and the stacked trainer does not support this call")
        if not torch.is_grad_enabled() or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            raise UntraceableModelError("the model runs an operation with autograd disabled or autocast enabled")
        shape_tensors = find_leaves([(span.start, span.stop, span.step) for span in find_leaves(args, slice)], Tensor)
        if name in operations.RESHAPES:
            shape_tensors += find_leaves((args[1:], kwargs), Tensor)
        elif name == "__getitem__":  # A mask selects a variable number of elements, and a scalar is read as an int.
            indices = find_leaves(args[1:], Tensor)
            shape_tensors += [index for index in indices if index.dtype in (torch.bool, torch.uint8) or not index.ndim]
        elif name == "where" and len(args) + len(kwargs) == 1:
            shape_tensors += find_leaves((args, kwargs), Tensor)
        if any(id(tensor) in self._traced_tensors for tensor in shape_tensors):
            raise UntraceableModelError("the model's indices or shapes depend on tensor values")

    def _run_constant_operation(self, name: str, function: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """Run an operation whose result is the same for all devices and steps."""
        buffer_name = self._buffer_names.get(id(args[0])) if args else None
        if buffer_name and name == "add_" and len(args) == 2 and isinstance(args[1], int) and not kwargs:
            self._trace.counter_increments[buffer_name] = self._trace.counter_increments.get(buffer_name, 0) + args[1]
            return function(*args)
        self._record_buffer_reads(tensors)
        versions = [tensor._version for tensor in tensors]
        result = function(*args, **kwargs)
        mutates_state = any(
            tensor._version != version and _get_storage_address(tensor) not in self._scratch_tensors
            for tensor, version in zip(tensors, versions, strict=True)
        )
        if mutates_state or name in ("data", "__set__", "batch_norm"):
            raise UntraceableModelError(f"the model applies {name} to an untraced tensor, which may mutate its state")
        # A storage that is not resizable belongs to a NumPy array.
        if isinstance(result, Tensor) and result.layout == torch.strided and result.untyped_storage().resizable():
            address = _get_storage_address(result)
            if address not in map(_get_storage_address, tensors):
                self._scratch_tensors[address] = result
        return result

    def _register_running_statistics(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int, Slot]:
        """Return the slots of the running statistics that this batch norm call updates, by tensor `id`."""
        slots = {}
        for tensor in find_leaves(args[1:3], Tensor) if kwargs["training"] else ():
            if id(tensor) not in self._buffer_names:
                raise UntraceableModelError("the model's batch norm state is not in registered buffers")
            name = self._buffer_names[id(tensor)]
            slots[id(tensor)] = self._trace.running_statistic_slots[name] = (
                self._trace.running_statistic_slots.get(name) or self._allocate_slot()
            )
        return slots

    def _record_buffer_reads(self, tensors: list[Tensor]) -> None:
        self._accessed_buffer_names |= {
            self._buffer_names[id(tensor)] for tensor in tensors if id(tensor) in self._buffer_names
        }

    def _convert_argument(self, value: Any) -> Any:
        is_traced = isinstance(value, Tensor) and (id(value) in self._traced_tensors or value.requires_grad)
        return self._get_slot(value) if is_traced else value

    def _get_slot(self, tensor: Tensor) -> Slot:
        if id(tensor) not in self._traced_tensors:
            raise UntraceableModelError("the model uses a tensor that no traced operation produced")
        _, slot, version = self._traced_tensors[id(tensor)]
        if tensor._version != version:
            raise UntraceableModelError("the model modifies a tensor in place through a view")
        return slot

    def _register_tensor(self, tensor: Tensor) -> Slot:
        slot = self._allocate_slot()
        self._traced_tensors[id(tensor)] = tensor, slot, tensor._version
        return slot

    def _allocate_slot(self) -> Slot:
        self._trace.slot_count += 1
        return Slot(self._trace.slot_count - 1)
