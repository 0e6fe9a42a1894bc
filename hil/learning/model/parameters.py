"""A model's trainable parameters as one flat vector."""

from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor, nn


def as_real(tensor: Tensor) -> Tensor:
    """Return a complex `tensor` as real, with a last axis of size 2. A real one is returned unchanged."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class FlatParameters:
    """Maps the trainable parameters to a vector of float32 or wider, whatever their dtypes and memory formats."""

    def __init__(self, model: nn.Module) -> None:
        self.trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.dtype = reduce(torch.promote_types, (tensor.dtype for tensor in self.tensors), torch.float32)
        self.sizes = [tensor.numel() for tensor in self.tensors]
        self.count = sum(self.sizes)
        self._shapes = [tensor.shape for tensor in self.tensors]
        self.shared = self.join(self.tensors)
        """The server's weights. The vector retains small steps that low-precision parameters would round off."""
        self._shared_parts = self.split(self.shared)

    @property
    def tensors(self) -> list[Tensor]:
        """Detached real views of the parameters. Not cached: `forward` may reallocate, as `flatten_parameters` does."""
        return [as_real(parameter.detach()) for parameter in self.trainable]

    @property
    def has_lower_precision(self) -> bool:
        """Whether any parameter has less precision than the vector."""
        return any(tensor.dtype != self.dtype for tensor in self.tensors)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Return views of `vector` in the parameters' shapes."""
        return [part.view(shape) for part, shape in zip(vector.split(self.sizes), self._shapes, strict=True)]

    def join(self, parts: Iterable[Tensor]) -> Tensor:
        return torch.cat([part.flatten() for part in parts]).to(self.dtype)

    def as_tensors(self, vector: Tensor) -> list[Tensor]:
        """Return `vector` in the parameters' shapes and dtypes. Parts that keep the vector's dtype are views."""
        return [part.to(tensor.dtype) for part, tensor in zip(self.split(vector), self.tensors, strict=True)]

    def compute_gradients(self, loss: Tensor) -> list[Tensor | None]:
        """Return a dense, real gradient for each of `tensors`, or None if `loss` does not depend on it."""
        gradients: Sequence[Tensor | None] = torch.autograd.grad(loss, self.trainable, allow_unused=True)
        return [None if gradient is None else as_real(gradient.detach().to_dense()) for gradient in gradients]

    def load_shared(self) -> None:
        self.load(self._shared_parts)

    def load(self, parts: Sequence[Tensor]) -> None:
        torch._foreach_copy_(self.tensors, list(parts))
