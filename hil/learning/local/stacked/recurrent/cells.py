"""One time step of each recurrent cell with its derivative, as defined by `nn.LSTM`, `nn.GRU` and `nn.RNN`.

A step takes `projected = W_ih x + b_ih` and `recurrent = W_hh h + b_hh`, both (gate_count, ..., hidden_size), and the
states, each (..., hidden_size). The hidden state h is the first. The step may overwrite `recurrent`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hil.arrays import Array
from hil.learning.arrays import get_array_module


class StepGradients(NamedTuple):
    projected: Sequence[Array]
    recurrent: Sequence[Array]
    """`projected` and `recurrent` have one entry for each gate."""
    states: Sequence[Array | None]
    """At the previous states, without the path through `recurrent`. None if there is no other path."""


BackwardStep = Callable[..., StepGradients]
"""Takes the gradient at each of a step's new states."""
StepResult = tuple[Sequence[Array], BackwardStep]
"""The new states, and the step's derivative."""


class Cell(NamedTuple):
    step: Callable[..., StepResult]
    is_additive: bool
    """Whether the step depends only on the sum of `projected` and `recurrent`, so that their gradients are equal."""


def _apply_tanh(values: Array) -> Array:
    """Return `tanh(values)`, computed in place."""
    return get_array_module(values).tanh(values, out=values)


def _apply_sigmoid(values: Array) -> Array:
    """Return `(1 + tanh(values / 2)) / 2`, computed in place. NumPy has no sigmoid."""
    values *= 0.5
    _apply_tanh(values)
    values *= 0.5
    values += 0.5
    return values


def _step_lstm(projected: Array, recurrent: Array, _: Array, previous_cell: Array) -> StepResult:
    recurrent += projected
    input_gate, forget_gate = _apply_sigmoid(recurrent[:2])
    candidate, output_gate = _apply_tanh(recurrent[2]), _apply_sigmoid(recurrent[3])
    cell = forget_gate * previous_cell
    cell += input_gate * candidate
    activated_cell = get_array_module(cell).tanh(cell)

    def backpropagate(hidden_gradient: Array, next_cell_gradient: Array) -> StepGradients:
        activated_gradient = hidden_gradient * output_gate
        output_gradient = activated_gradient * activated_cell
        cell_gradient = next_cell_gradient + activated_gradient
        cell_gradient -= output_gradient * activated_cell
        output_gradient *= 1 - output_gate
        candidate_gradient = cell_gradient * input_gate
        input_gradient = candidate_gradient * candidate
        candidate_gradient -= input_gradient * candidate
        input_gradient *= 1 - input_gate
        cell_gradient *= forget_gate
        forget_gradient = cell_gradient * previous_cell
        forget_gradient *= 1 - forget_gate
        gates = input_gradient, forget_gradient, candidate_gradient, output_gradient
        return StepGradients(gates, gates, (None, cell_gradient))

    return (output_gate * activated_cell, cell), backpropagate


def _step_gru(projected: Array, recurrent: Array, previous_hidden: Array) -> StepResult:
    gates = recurrent[:2]
    gates += projected[:2]
    reset_gate, update_gate = _apply_sigmoid(gates)
    reset_term = recurrent[2]
    reset_term *= reset_gate
    candidate = _apply_tanh(reset_term + projected[2])
    retained_term = previous_hidden - candidate
    retained_term *= update_gate

    def backpropagate(hidden_gradient: Array) -> StepGradients:
        previous_gradient = hidden_gradient * update_gate
        candidate_gradient = hidden_gradient - previous_gradient
        update_gradient = candidate_gradient * retained_term
        candidate_gradient *= 1 - candidate * candidate
        recurrent_gradient = candidate_gradient * reset_gate
        reset_gradient = candidate_gradient - recurrent_gradient
        reset_gradient *= reset_term
        return StepGradients(
            (reset_gradient, update_gradient, candidate_gradient),
            (reset_gradient, update_gradient, recurrent_gradient),
            (previous_gradient,),
        )

    return (candidate + retained_term,), backpropagate


def _step_tanh(projected: Array, recurrent: Array, _: Array) -> StepResult:
    hidden = _apply_tanh(recurrent[0] + projected[0])

    def backpropagate(hidden_gradient: Array) -> StepGradients:
        gates = (hidden_gradient * (1 - hidden * hidden),)
        return StepGradients(gates, gates, (None,))

    return (hidden,), backpropagate


def _step_relu(projected: Array, recurrent: Array, _: Array) -> StepResult:
    hidden = (recurrent[0] + projected[0]).clip(min=0)

    def backpropagate(hidden_gradient: Array) -> StepGradients:
        gates = (hidden_gradient * (hidden > 0),)
        return StepGradients(gates, gates, (None,))

    return (hidden,), backpropagate


CELLS = {
    "lstm": Cell(_step_lstm, is_additive=True),
    "gru": Cell(_step_gru, is_additive=False),
    "rnn_tanh": Cell(_step_tanh, is_additive=True),
    "rnn_relu": Cell(_step_relu, is_additive=True),
}
"""By the name of the PyTorch function that the recurrent modules call."""
