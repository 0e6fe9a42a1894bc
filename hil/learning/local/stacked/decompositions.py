"""The replacements that the tracer calls for PyTorch's fused functions, which have no stacked implementation.

Each has the signature of the function that it replaces, and applies dropout to the same shapes in the same order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from hil.learning.local.stacked.attention import compute_attention, compute_multi_head_attention
from hil.learning.local.stacked.recurrent.cells import CELLS
from hil.learning.local.stacked.recurrent.layers import run_cell, run_layers


def _add_product(input: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """Return `beta input + alpha left @ right`."""
    product = left @ right if alpha == 1 else alpha * (left @ right)
    return product.add(input, alpha=beta) if beta else product


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "addmm": _add_product,
    "baddbmm": _add_product,
    "multi_head_attention_forward": compute_multi_head_attention,
    "scaled_dot_product_attention": compute_attention,
    **{name: partial(run_layers, name) for name in CELLS},
    **{f"{name}_cell": partial(run_cell, name) for name in CELLS},
}
"""By the name of the function that each replaces."""
