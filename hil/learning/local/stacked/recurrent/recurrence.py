"""Runs a recurrent cell over a sequence, with explicit backpropagation through time.

Autograd would compute and add a gradient of the recurrent weights for each time step. Here it is a single product.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from hil.arrays import Array
from hil.learning.arrays import as_array, multiply_matrices
from hil.learning.local.stacked.recurrent.cells import CELLS, Cell


@wrap_torch_function(lambda projected, *_: (projected,))
def run_recurrence(
    projected: Tensor, initial_states: Sequence[Tensor], weight: Tensor, bias: Tensor | None, cell_name: str
) -> tuple[Tensor, ...]:
    """Return the hidden states of all time steps, (..., length, batch_size, hidden_size), and then the final states.

    The tracer records this function as one call. `...` is empty or the device dimension.

    Args:
        projected: `W_ih x + b_ih`, (..., length, batch_size, gate_count * hidden_size).
        initial_states: The hidden state and, for an LSTM, the cell state: each (..., batch_size, hidden_size).
        weight: `W_hh`, (..., gate_count * hidden_size, hidden_size).
        bias: `b_hh`, (..., gate_count * hidden_size).
        cell_name: A key of `CELLS`.
    """
    outputs: tuple[Tensor, ...] = _Recurrence.apply(CELLS[cell_name], projected, weight, bias, *initial_states)
    return outputs


def _view_by_gate(values: Tensor, hidden_size: int) -> Array:
    """View `values`, which has the shape of `projected`, as (length, gate_count, ..., batch_size, hidden_size)."""
    return as_array(torch.unflatten(values, -1, (-1, hidden_size)).movedim((-4, -2), (0, 1)))


class _Recurrence(torch.autograd.Function):
    """Each gate of a time step is a contiguous array, on which elementwise operations are several times as fast."""

    @staticmethod
    def forward(
        context: Any, cell: Cell, projected: Tensor, weight: Tensor, bias: Tensor | None, *initial_states: Tensor
    ) -> tuple[Tensor, ...]:
        hidden_size = weight.shape[-1]
        gate_weights = torch.unflatten(weight, -2, (-1, hidden_size)).movedim(-3, 0)
        # Products with contiguous matrices are faster, but a single time step does not amortize the copy.
        matrices = as_array(gate_weights.mT.contiguous() if projected.shape[-3] > 1 else gate_weights.mT)
        gate_biases = None if bias is None else _view_by_gate(bias[..., None, None, :], hidden_size)[0]
        outputs = projected.new_empty(*projected.shape[:-1], hidden_size)
        step_outputs = as_array(outputs.movedim(-3, 0))
        states: Sequence[Array] = [as_array(state) for state in initial_states]
        context.cell, context.backward_steps = cell, []
        for index, step_inputs in enumerate(_view_by_gate(projected, hidden_size)):
            recurrent = multiply_matrices(states[0], matrices)
            if gate_biases is not None:
                recurrent += gate_biases
            states, backward_step = cell.step(step_inputs, recurrent, *states)
            context.backward_steps.append(backward_step)
            step_outputs[index] = states[0]
        context.save_for_backward(weight, initial_states[0], outputs)
        return outputs, *(torch.asarray(state, copy=True) for state in states)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor, *final_gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, initial_hidden, outputs = context.saved_tensors
        is_additive, (gate_size, hidden_size) = context.cell.is_additive, weight.shape[-2:]
        projected_gradient = outputs.new_empty(*outputs.shape[:-1], gate_size)
        recurrent_gradient = projected_gradient if is_additive else torch.empty_like(projected_gradient)
        projected_gates = _view_by_gate(projected_gradient, hidden_size)
        recurrent_gates = _view_by_gate(recurrent_gradient, hidden_size)
        recurrent_rows, matrices = as_array(recurrent_gradient.movedim(-3, 0)), as_array(weight)
        step_output_gradients = as_array(output_gradient.movedim(-3, 0))
        hidden_gradient, *cell_gradients = map(as_array, final_gradients)
        for index in reversed(range(len(step_output_gradients))):
            gradients = context.backward_steps.pop()(hidden_gradient + step_output_gradients[index], *cell_gradients)
            for gate_index, gate_gradient in enumerate(gradients.projected):
                projected_gates[index, gate_index] = gate_gradient
                if not is_additive:
                    recurrent_gates[index, gate_index] = gradients.recurrent[gate_index]
            hidden_gradient = multiply_matrices(recurrent_rows[index], matrices)
            direct_gradient, *cell_gradients = gradients.states
            if direct_gradient is not None:
                hidden_gradient += direct_gradient
        _, _, needs_weight, needs_bias, *_ = context.needs_input_grad
        weight_gradient = None
        if needs_weight:
            previous_hidden = torch.cat([initial_hidden.unsqueeze(-3), outputs[..., :-1, :, :]], -3)
            gradient_rows, hidden_rows = recurrent_gradient.flatten(-3, -2), previous_hidden.flatten(-3, -2)
            weight_gradient = torch.as_tensor(multiply_matrices(as_array(gradient_rows).mT, as_array(hidden_rows)))
        bias_gradient = recurrent_gradient.sum((-3, -2)) if needs_bias else None
        state_gradients = map(torch.as_tensor, (hidden_gradient, *cell_gradients))
        return None, projected_gradient, weight_gradient, bias_gradient, *state_gradients
