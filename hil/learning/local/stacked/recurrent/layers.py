"""Decomposes PyTorch's recurrent functions into linear layers, dropout and `run_recurrence`, for one device."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hil.learning.local.stacked.errors import UntraceableModelError
from hil.learning.local.stacked.recurrent.cells import CELLS
from hil.learning.local.stacked.recurrent.recurrence import run_recurrence


def _run_direction(
    cell_name: str,
    inputs: Tensor,
    states: Sequence[Tensor],
    input_weight: Tensor,
    recurrent_weight: Tensor,
    input_bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return the result of `run_recurrence` for `inputs` of shape (length, batch_size, input_size)."""
    if CELLS[cell_name].is_additive and input_bias is not None and recurrent_bias is not None:
        input_bias, recurrent_bias = input_bias + recurrent_bias, None
    projected = functional.linear(inputs, input_weight, input_bias)
    outputs: tuple[Tensor, ...] = run_recurrence(projected, list(states), recurrent_weight, recurrent_bias, cell_name)
    return outputs


def run_cell(cell_name: str, input: Tensor, hx: Tensor | Sequence[Tensor], *parameters: Tensor) -> Any:
    """Replace the function that `nn.LSTMCell`, `nn.GRUCell` or `nn.RNNCell` calls."""
    _, *states = _run_direction(cell_name, input.unsqueeze(0), [hx] if isinstance(hx, Tensor) else hx, *parameters)
    return states[0] if isinstance(hx, Tensor) else tuple(states)


def run_layers(
    cell_name: str,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Replace the function that `nn.LSTM`, `nn.GRU` or `nn.RNN` calls. Return the outputs, then the final states."""
    if not isinstance(has_biases, bool):  # The overload for packed sequences has its parameters at this position.
        raise UntraceableModelError("the model passes a packed sequence to a recurrent layer")
    initial_states, direction_count = [hx] if isinstance(hx, Tensor) else hx, 1 + bidirectional
    if initial_states[0].shape != initial_states[-1].shape:
        raise UntraceableModelError("the model has an LSTM with proj_size")
    direction_parameters = list(batched(params, 4 if has_biases else 2, strict=True))
    sequence = input.transpose(0, 1) if batch_first else input
    final_states = []
    for layer_index in range(num_layers):
        if layer_index and dropout and train:
            sequence = functional.dropout(sequence, dropout)
        outputs = []
        for is_reversed in range(direction_count):
            index = layer_index * direction_count + is_reversed
            output, *states = _run_direction(
                cell_name,
                sequence.flip(0) if is_reversed else sequence,
                [state[index] for state in initial_states],
                *direction_parameters[index],
            )
            outputs.append(output.flip(0) if is_reversed else output)
            final_states.append(states)
        sequence = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return sequence.transpose(0, 1) if batch_first else sequence, *map(torch.stack, zip(*final_states, strict=True))
