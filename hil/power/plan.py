"""The power control problem for a sum over several phases, and the type of its solution.

Device k sends `precoders[k, n] * x_k` in phase n, and the receiver combines the phases with `combiner[n]` to estimate
`sum_k weights[k] * x_k`. For uncorrelated x_k of unit variance the MSE is

    sum_k |sum_n combiner[n] gains[k, n] precoders[k, n] - weights[k]|^2 + noise_power sum_n |combiner[n]|^2
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hil.arrays import Complexes, Floats
from hil.errors import InputError

_ROUNDING_BACKOFF = 1 - 1e-14
"""Amplitude factor that keeps rounding errors from raising a device at full power above `max_power`."""


@dataclass(frozen=True)
class Plan:
    """Precoders and a combiner, with their MSE. For a batch of channels, every field has the batch's leading axes.

    Attributes:
        precoders: The factor on each device's values in each phase: (..., devices, phases).
        combiner: (..., phases). A phase whose entry is zero need not be sent.
        mse: A float for one channel, and an array for a batch.
        lower_bound: Proven lower bound on the MSE of any plan for these gains.
    """

    precoders: Complexes
    combiner: Complexes
    mse: Any
    lower_bound: Any


@dataclass(frozen=True)
class PowerProblem:
    """A validated power control problem. Powers are linear."""

    gains: Complexes
    """(..., devices, phases)."""
    max_power: Floats
    """(devices,)."""
    noise_power: float
    weights: Floats
    """(devices,)."""

    @classmethod
    def from_arguments(
        cls, gains: ArrayLike, max_power: ArrayLike, noise_power: float, weights: ArrayLike | None
    ) -> PowerProblem:
        """Validate the arguments of `optimal_plan`, or raise `InputError`. `gains` may have leading batch axes."""
        channel = np.asarray(gains, dtype=complex)
        if channel.ndim < 2 or 0 in channel.shape[-2:]:
            raise InputError(f"gains must have the shape (..., devices, phases), not {channel.shape}")
        if not np.isfinite(channel).all():
            raise InputError("gains must be finite")
        if np.ndim(noise_power) or not 0 < noise_power < np.inf:
            raise InputError(f"noise_power must be one positive and finite number, not {noise_power}")
        device_count = channel.shape[-2]
        targets = _broadcast_to_devices("weights", 1.0 if weights is None else weights, device_count)
        if not targets.any():
            raise InputError("weights must not all be zero")
        return cls(channel, _broadcast_to_devices("max_power", max_power, device_count), float(noise_power), targets)

    def require_unbatched(self) -> PowerProblem:
        """Return this problem, or raise `InputError` if `gains` has batch axes."""
        if self.gains.ndim != 2:
            raise InputError(f"gains must have the shape (devices, phases), not {self.gains.shape}")
        return self

    def to_convex_form(self) -> tuple[Floats, Floats]:
        """Return the SNRs and the weights of the devices of positive weight."""
        active_mask = self.weights > 0
        return self.compute_snrs()[..., active_mask, :], self.weights[active_mask]

    def compute_snrs(self) -> Floats:
        """Return `|gains|^2 max_power / noise_power`, the SNR at full power: (..., devices, phases)."""
        return np.asarray(np.abs(self.gains) ** 2 * (self.max_power / self.noise_power)[:, None])

    def compute_precoders(self, combiner: Complexes) -> Complexes:
        """Return the optimal precoders, (..., devices, phases), for `combiner`, (..., phases).

        Each device attains its weight with minimum power, or transmits at `max_power` if it cannot.
        """
        effective_gains = self.gains * combiner[..., None, :]
        gain_norms = np.sqrt(np.vecdot(effective_gains, effective_gains).real)
        gain_norms[gain_norms == 0] = np.inf
        amplitude = np.minimum(self.weights / gain_norms, np.sqrt(self.max_power) * _ROUNDING_BACKOFF)
        return np.asarray(effective_gains.conj() * (amplitude / gain_norms)[..., None])

    def compute_mse(self, precoders: Complexes, combiner: Complexes) -> Floats:
        """Return the MSE, as defined in the module docstring, of `precoders` and `combiner`: (...)."""
        gain_errors = np.matvec(self.gains * precoders, combiner) - self.weights
        noise_variance = self.noise_power * np.vecdot(combiner, combiner).real
        mse: Floats = np.vecdot(gain_errors, gain_errors).real + noise_variance
        return mse


def _broadcast_to_devices(name: str, value: ArrayLike, device_count: int) -> Floats:
    """Validate the argument called `name`, and broadcast its `value` to (device_count,)."""
    values = np.asarray(value, dtype=float)
    if values.shape not in ((), (device_count,)):
        raise InputError(
            f"{name} must be one number or one for each of {device_count} devices, not shape {values.shape}"
        )
    if not ((values >= 0) & (values < np.inf)).all():
        raise InputError(f"{name} must be finite and not negative")
    return np.full(device_count, values)
