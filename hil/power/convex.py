"""The convex form of the power control problem, and a primal-dual solver for it.

With SNRs G, weights t and noise variances `w = noise_power |combiner|^2`, the optimal precoders give

    MSE(w) = sum_k max(t_k - sqrt((G w)_k), 0)^2 + sum_n w_n,    w >= 0

and any dual variables `p >= 0` with `G^T p <= 1` prove that `MSE >= sum_k t_k^2 p_k / (1 + p_k)`.
Every function treats leading axes as a batch of independent problems.
"""

from dataclasses import dataclass

import numpy as np

from hil.arrays import Floats, Numbers

GAP_TOLERANCE = 1e-10
"""Relative duality gap at which the solver stops."""
MAX_STEPS = 100
_MIN_STEPS = 5
"""A step reduces the gap by a factor of at most about 100, so testing it before this many steps only costs time."""
_CHUNK_ELEMENT_COUNT = 2**15
"""The number of SNRs that are solved together, so that the temporary arrays stay in the CPU cache."""
_MIN_SNR = 1e-100
"""Replaces an SNR of zero, whose dual variable would be infinite. It changes no MSE by a representable amount."""


@dataclass(frozen=True)
class Solution:
    """The primal and dual solutions of a batch of problems, with their objective values."""

    noise_variances: Floats
    """w: (..., phases)."""
    duals: Floats
    """p: (..., devices)."""
    mse: Floats
    lower_bound: Floats


def compute_mse(snrs: Floats, weights: Floats, noise_variances: Floats) -> Floats:
    """Return MSE(w), (...), for `snrs`, (..., devices, phases), and w = `noise_variances`, (..., phases)."""
    shortfall = np.maximum(weights - np.sqrt(np.matvec(snrs, noise_variances)), 0)
    return np.asarray(np.vecdot(shortfall, shortfall) + noise_variances.sum(-1))


def compute_lower_bound(weights: Floats, duals: Floats, max_constraint: Floats) -> Floats:
    """Return the lower bound on the MSE, (...), that `duals / max_constraint` proves.

    Args:
        weights: t, (devices,).
        duals: p, (..., devices), non-negative and of any scale.
        max_constraint: The largest entry of `G^T p`, (...). Dividing by it makes p feasible.
    """
    return np.asarray((duals / (duals + np.maximum(max_constraint, _MIN_SNR)[..., None])) @ weights**2)


def minimize_single_phase_mse(snrs: Floats, weights: Floats) -> Floats:
    """Return the optimal w, (..., 1), in closed form for `snrs`, (..., devices, 1), and positive `weights`.

    With `r = sqrt(snrs)` and `a = sqrt(w)`, the MSE is `sum_k max(t_k - a r_k, 0)^2 + a^2`. The power-limited devices
    form a prefix in the order of r / t, so the derivative is zero at the maximum of `sum(t r) / (1 + sum(r^2))` over
    all prefixes.
    """
    phase_snrs = snrs[..., 0]
    floored_snrs = np.maximum(phase_snrs, _MIN_SNR)
    ratios = np.sqrt(floored_snrs) / weights
    sorted_squared_weights = (weights**2).take(ratios.argsort())
    ratios.sort()
    products = ratios * sorted_squared_weights
    amplitudes = products.cumsum(-1) / (1 + (products * ratios).cumsum(-1))
    return np.asarray(amplitudes.max(-1, keepdims=True) ** 2)


def minimize_mse(snrs: Floats, weights: Floats) -> Solution:
    """Minimize MSE(w) by `InteriorPoint`, for linear `snrs`, (..., devices, phases), and positive `weights`."""
    *batch_shape, device_count, phase_count = snrs.shape
    snrs = snrs.reshape(-1, device_count, phase_count)
    noise_variances, duals = np.empty((len(snrs), phase_count)), np.empty((len(snrs), device_count))
    mse, lower_bound = np.empty(len(snrs)), np.empty(len(snrs))
    chunk_size = max(_CHUNK_ELEMENT_COUNT // (device_count * phase_count), 1)
    for start in range(0, len(snrs), chunk_size):
        iterate = InteriorPoint(snrs[start : start + chunk_size], weights)
        rows = np.arange(start, min(start + chunk_size, len(snrs)))
        for _ in range(_MIN_STEPS):
            iterate.take_step()
        for step_index in range(_MIN_STEPS, MAX_STEPS):
            solution = iterate.compute_solution()
            pending_mask = solution.mse - solution.lower_bound > GAP_TOLERANCE * solution.mse
            if step_index == MAX_STEPS - 1 or not pending_mask.all():
                noise_variances[rows], duals[rows] = solution.noise_variances, solution.duals
                mse[rows], lower_bound[rows] = solution.mse, solution.lower_bound
                rows = rows[pending_mask]
                if not len(rows):
                    break
                iterate.retain_rows(pending_mask)
            iterate.take_step()
    return Solution(
        noise_variances.reshape(*batch_shape, phase_count),
        duals.reshape(*batch_shape, device_count),
        mse.reshape(batch_shape),
        np.minimum(lower_bound, mse).reshape(batch_shape),
    )


class InteriorPoint:
    """The iterate of Mehrotra's primal-dual interior-point method, with one row for each problem.

    With v_k the squared effective gain of device k, and slack variables z and s, the optimality conditions are
    `(1 + p)^2 v = t^2`, `v + z = G w`, `G^T p + s = 1`, `p z = 0` and `w s = 0`.

    Args:
        snrs: G, linear, (problems, devices, phases).
        weights: t, positive, (devices,).
    """

    def __init__(self, snrs: Floats, weights: Floats) -> None:
        _, device_count, phase_count = snrs.shape
        self._snrs = snrs = np.maximum(snrs, _MIN_SNR)
        self._weights, self._squared_weights = weights, weights[None] ** 2
        # Two thirds of the initial dual variables go to the devices that need the most power, which saves two steps.
        total_snrs = snrs.sum(-1)
        required_powers = self._squared_weights / total_snrs
        priorities = (required_powers / required_powers.max(-1, keepdims=True)) ** 2
        duals = 0.3 / (device_count * snrs.max(-1))
        duals += priorities * (0.6 / np.vecmat(priorities, snrs).max(-1, keepdims=True))
        self._squared_gains = squared_gains = self._squared_weights / (1 + duals) ** 2
        noise_variances = np.repeat(1.2 * (squared_gains / total_snrs).max(-1, keepdims=True), phase_count, axis=-1)
        # Each entry of x = (p, w) is complementary to the same entry of y = (z, s).
        self._x = np.concatenate([duals, noise_variances], axis=-1)
        self._y = np.concatenate([np.matvec(snrs, noise_variances) - squared_gains, 1 - np.vecmat(duals, snrs)], -1)

    def compute_solution(self) -> Solution:
        """Return the current point, with its MSE and the lower bound that its dual variables prove."""
        snrs, weights = self._snrs, self._weights
        duals, noise_variances = self._x[:, : len(weights)], self._x[:, len(weights) :]
        lower_bound = compute_lower_bound(weights, duals, np.vecmat(duals, snrs).max(-1))
        return Solution(noise_variances, duals, compute_mse(snrs, weights, noise_variances), lower_bound)

    def take_step(self) -> None:
        """Advance every problem by one predictor-corrector step."""
        x, y, squared_gains = self._x, self._y, self._squared_gains
        dx, dy, d_squared_gains = _compute_newton_step(self._snrs, self._squared_weights, x, y, squared_gains)
        relative_changes = np.concatenate([dx / x, dy / y, d_squared_gains / squared_gains], axis=-1)
        step = np.minimum(_compute_step_length(relative_changes, 2) * 0.99, 1)
        self._x, self._y, self._squared_gains = x + step * dx, y + step * dy, squared_gains + step * d_squared_gains

    def retain_rows(self, row_mask: Numbers) -> None:
        """Discard the problems that are not in `row_mask`."""
        self._snrs, self._squared_gains = self._snrs[row_mask], self._squared_gains[row_mask]
        self._x, self._y = self._x[row_mask], self._y[row_mask]


def _compute_step_length(relative_change: Floats, max_length: float) -> Floats:
    """Return the step length at which the first variable reaches zero, limited to `max_length`: (..., 1)."""
    return np.asarray(-1 / np.minimum.reduce(relative_change, -1, keepdims=True, initial=-1 / max_length))


def _compute_newton_step(
    snrs: Floats, squared_weights: Floats, x: Floats, y: Floats, squared_gains: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the predictor-corrector directions of `x`, `y` and `squared_gains`."""
    device_count, phase_count = snrs.shape[-2:]
    one_plus_duals = 1 + x[..., :device_count]
    residual = squared_weights / one_plus_duals**2 - squared_gains
    slope = 2 * squared_gains / one_plus_duals
    ratio = y / x
    device_diagonal = slope + ratio[..., :device_count]
    scaled_snrs = snrs / device_diagonal[..., None]
    normal_matrix = np.ascontiguousarray(scaled_snrs.mT @ snrs)
    diagonal = normal_matrix.reshape(len(snrs), -1)[:, :: phase_count + 1]
    diagonal *= 1 + 1e-14  # Duplicate states make the matrix singular.
    diagonal += ratio[..., device_count:]

    def solve_direction(complementarity_rhs: Floats) -> tuple[Floats, Floats]:
        """Solve the linearized optimality conditions, with `dy + ratio dx = complementarity_rhs`."""
        device_rhs = residual + complementarity_rhs[..., :device_count]
        d_noise_variances = np.linalg.solve(
            normal_matrix, (complementarity_rhs[..., device_count:] + np.vecmat(device_rhs, scaled_snrs))[..., None]
        )[..., 0]
        dx = np.concatenate(
            [(device_rhs - np.matvec(snrs, d_noise_variances)) / device_diagonal, d_noise_variances], axis=-1
        )
        return dx, complementarity_rhs - ratio * dx

    dx, dy = solve_direction(-y)
    relative_changes = np.minimum(dx / x, dy / y)
    step = _compute_step_length(relative_changes, 1)
    gap = np.vecdot(x, y)[..., None]
    barrier_parameter = np.maximum(1 - step, 0.05) ** 2 * gap / (device_count + phase_count)
    dx, dy = solve_direction((barrier_parameter - step * dx * dy) / x - y)
    return dx, dy, residual - slope * dx[..., :device_count]
