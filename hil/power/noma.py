"""Power allocation for simultaneous transmissions that are separated by successive interference cancellation (SIC).

Equation numbers are those of Li, Wang, Cai and Sun, "Dynamic Power Allocation in NOMA-Based Federated Learning
System" (WCSP 2023). `power_gains` are |h|^2, (..., devices); leading axes hold separate problems, such as fades or
mirror states. Results have the same shape and order. `total_power` limits the sum of the powers, and
`max_power` each device's power. All powers and SINRs are linear.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hil.arrays import Floats, Ints
from hil.errors import InputError

MAX_SEARCH_SIZE = 5_000_000
"""Limit on candidates * devices in a full search. It bounds the memory use."""


@dataclass(frozen=True)
class Upload:
    """SINR, rate, upload time and energy of each device, by equations (11) to (13)."""

    sinr: Floats
    rate_bps: Floats
    time_s: Floats
    energy: Floats


def compute_sic_sinrs(received_powers: Floats, noise_power: float) -> Floats:
    """Return each device's SINR for decoding in descending order of `received_powers`: only weaker ones interfere."""
    order = np.argsort(received_powers, axis=-1, kind="stable")
    sorted_powers = np.take_along_axis(received_powers, order, axis=-1)
    interference_powers = np.zeros_like(sorted_powers)
    np.cumsum(sorted_powers[..., :-1], axis=-1, out=interference_powers[..., 1:])
    return _restore_order(sorted_powers / (interference_powers + noise_power), order)


def shannon_upload(
    power_gains: ArrayLike, powers: Floats, noise_power: float, bits: float, bandwidth_hz: float
) -> Upload:
    """Compute each device's upload of `bits` at `powers`, at the rate `bandwidth_hz * log2(1 + sinr)`.

    Unlike (11) as printed, the SINR includes `power_gains`.
    """
    sinr = compute_sic_sinrs(_validate_arguments(power_gains, noise_power=noise_power) * powers, noise_power)
    rate_bps = bandwidth_hz * np.log1p(sinr) / np.log(2)
    return Upload(sinr, rate_bps, bits / rate_bps, powers * bits / rate_bps)


def dynamic_powers(
    power_gains: ArrayLike, total_power: float, noise_power: float, exponent: float = 0.6, max_power: ArrayLike = np.inf
) -> Floats:
    """Divide `total_power` in proportion to `sinr ** exponent`, with the SINRs at equal powers: (9) and (10).

    As printed, (10) omits a device from its own denominator. Here the fractions sum to 1.
    """
    gains = _validate_arguments(power_gains, total_power=total_power, noise_power=noise_power)
    received_powers = gains * total_power / gains.shape[-1]
    sinr = received_powers / (received_powers.sum(axis=-1, keepdims=True) - received_powers + noise_power)
    priorities = (sinr / sinr.max(axis=-1, keepdims=True)) ** exponent
    return _clip_powers(total_power * priorities / priorities.sum(axis=-1, keepdims=True), max_power)


def allocate_fixed_powers(
    power_gains: ArrayLike, total_power: float, fraction: float = 0.6, max_power: ArrayLike = np.inf
) -> Floats:
    """Give each device `fraction` of the remaining `total_power`, in descending order of `power_gains`: (8)."""
    gains = _validate_arguments(power_gains, total_power=total_power)
    if not 0 < fraction < 1:
        raise InputError(f"fraction must lie between 0 and 1, not {fraction}")
    descending_powers = total_power * fraction * (1 - fraction) ** np.arange(gains.shape[-1])
    if descending_powers[-1] < total_power * 1e-100:
        raise InputError(
            f"a fraction of {fraction} leaves the last of {len(descending_powers)} devices no power; lower it"
        )
    return _clip_powers(_restore_order(descending_powers, np.argsort(-gains, axis=-1, kind="stable")), max_power)


def allocate_full_search_powers(
    power_gains: ArrayLike, total_power: float, noise_power: float, steps: int = 100, max_power: ArrayLike = np.inf
) -> Floats:
    """Search all allocations of `total_power` in `steps` equal increments for the highest minimum SINR."""
    gains = _validate_arguments(power_gains, total_power=total_power, noise_power=noise_power)
    device_count = gains.shape[-1]
    _validate_step_count(steps, device_count)
    if math.comb(steps - 1, device_count - 1) * device_count > MAX_SEARCH_SIZE:
        raise InputError(
            f"a full search over {steps} steps for {device_count} devices is too large; "
            "lower steps, or use the fastest allocation, which is exact"
        )
    split_points = np.array(list(itertools.combinations(range(1, steps), device_count - 1)), dtype=int)
    candidates = np.minimum(np.diff(split_points, prepend=0, append=steps) * (total_power / steps), max_power)

    def find_best_candidate(problem_gains: Floats) -> Floats:
        best_index = compute_sic_sinrs(candidates * problem_gains, noise_power).min(axis=-1).argmax()
        return np.asarray(candidates[best_index])

    return np.apply_along_axis(find_best_candidate, -1, gains)


def allocate_iterative_powers(
    power_gains: ArrayLike, total_power: float, noise_power: float, steps: int = 100, max_power: ArrayLike = np.inf
) -> Floats:
    """Allocate `total_power` greedily in `steps` equal increments, each to the device with the lowest SINR."""
    gains = _validate_arguments(power_gains, total_power=total_power, noise_power=noise_power)
    device_count = gains.shape[-1]
    _validate_step_count(steps, device_count)
    powers = np.zeros_like(gains)
    for _ in range(steps):
        slowest_index = compute_sic_sinrs(gains * powers, noise_power).argmin(axis=-1, keepdims=True)
        powers = np.minimum(powers + (np.arange(device_count) == slowest_index) * (total_power / steps), max_power)
    return powers


def fastest_powers(
    power_gains: ArrayLike, total_power: float, noise_power: float, max_power: ArrayLike = np.inf
) -> Floats:
    """Minimize the upload time: give all devices the highest common SINR that `total_power` and `max_power` allow.

    The result is exact if all devices have the same `max_power`. Otherwise it is the better of two decoding orders: by
    `power_gains`, and by `power_gains * max_power`.
    """
    gains = _validate_arguments(power_gains, total_power=total_power, noise_power=noise_power)
    budgets = _clip_powers(np.full(gains.shape, total_power), max_power)
    ranks = np.stack([_compute_ranks(gains), _compute_ranks(gains * budgets)])
    log_sinr = _compute_max_log_sinr(np.log(noise_power / gains), ranks, total_power, budgets)
    powers = _compute_equal_sinr_powers(gains, noise_power, np.exp(log_sinr), ranks)
    return _clip_powers(np.where(log_sinr[0] >= log_sinr[1], powers[0], powers[1]), budgets)


def allocate_least_energy_powers(
    power_gains: ArrayLike,
    total_power: float,
    noise_power: float,
    bits: float,
    bandwidth_hz: float,
    deadline_s: ArrayLike,
    max_power: ArrayLike = np.inf,
) -> Floats:
    """Give all devices the lowest common SINR that transmits `bits` within `deadline_s`, a scalar or (...).

    Where the deadline is infeasible, the result is that of `fastest_powers`.
    """
    gains = _validate_arguments(power_gains, bits=bits, bandwidth_hz=bandwidth_hz, deadline_s=deadline_s)
    fastest = fastest_powers(gains, total_power, noise_power, max_power)
    max_sinr = compute_sic_sinrs(gains * fastest, noise_power).min(axis=-1, keepdims=True)
    required_nats = np.log(2) * bits / (bandwidth_hz * np.asarray(deadline_s))[..., None]
    feasible_nats = np.minimum(required_nats, np.log1p(max_sinr))
    sinr = np.expm1(feasible_nats)
    gain_ordered_powers = _compute_equal_sinr_powers(gains, noise_power, sinr, _compute_ranks(gains))
    feasible_mask = (gain_ordered_powers <= np.asarray(max_power)).all(axis=-1, keepdims=True)
    return np.where(
        feasible_mask, gain_ordered_powers, np.minimum(compute_min_powers(gains, fastest, noise_power, sinr), fastest)
    )


def compute_min_powers(power_gains: Floats, powers: Floats, noise_power: ArrayLike, sinr: ArrayLike) -> Floats:
    """Return the minimum powers that give every device `sinr`, in the decoding order that `powers` implies."""
    return _compute_equal_sinr_powers(power_gains, noise_power, sinr, _compute_ranks(power_gains * powers))


def _compute_equal_sinr_powers(gains: Floats, noise_power: ArrayLike, sinr: ArrayLike, ranks: Ints) -> Floats:
    """Return `noise_power * sinr * (1 + sinr) ** ranks / gains`, the powers that give every device `sinr`.

    A device of rank j has j undecoded interferers, whose total power is `((1 + sinr)^j - 1) * noise_power`.
    """
    powers = noise_power * np.asarray(sinr) * (1.0 + np.asarray(sinr)) ** ranks / gains
    return np.asarray(powers)


def _compute_max_log_sinr(log_unit_powers: Floats, ranks: Ints, total_power: float, budgets: Floats) -> Floats:
    """Return the log of the common SINR at which `total_power` or one of `budgets` is reached: (..., 1).

    The log of every power, and of their sum, is convex in log SINR, so Newton's method converges from above.
    """
    log_budgets = np.log(budgets)
    log_sinr = (log_budgets - log_unit_powers).min(axis=-1, keepdims=True) + np.zeros((*ranks.shape[:-1], 1))
    while True:
        log_powers = log_unit_powers + log_sinr + ranks * np.logaddexp(0, log_sinr)
        slopes = 1 + ranks / (1 + np.exp(-log_sinr))
        log_total = np.logaddexp.reduce(log_powers, axis=-1, keepdims=True)
        total_slope = (np.exp(log_powers - log_total) * slopes).sum(axis=-1, keepdims=True)
        step = np.maximum(
            (log_total - np.log(total_power)) / total_slope,
            ((log_powers - log_budgets) / slopes).max(axis=-1, keepdims=True),
        )
        log_sinr -= step
        if not (step > 1e-9).any():
            return np.asarray(log_sinr)


def _compute_ranks(values: Floats) -> Ints:
    """Return each entry's rank along the last axis, 0 for the smallest."""
    return _restore_order(np.arange(values.shape[-1]), np.argsort(values, axis=-1, kind="stable")).astype(int)


def _restore_order(values: ArrayLike, order: Ints) -> Floats:
    result = np.empty(order.shape)
    np.put_along_axis(result, order, values, axis=-1)
    return result


def _validate_step_count(steps: int, device_count: int) -> None:
    if steps < device_count:
        raise InputError(f"{steps} steps cannot give each of {device_count} devices some power; raise steps")


def _clip_powers(powers: Floats, max_power: ArrayLike) -> Floats:
    return powers.clip(max=np.asarray(max_power, dtype=float))


def _validate_arguments(power_gains: ArrayLike, **positive_arguments: ArrayLike) -> Floats:
    """Return `power_gains` as floats, or raise `InputError` unless it and `positive_arguments` are positive."""
    if np.iscomplexobj(power_gains):
        raise InputError("power_gains must be real: pass abs(gains) ** 2")
    gains = np.asarray(power_gains, dtype=float)
    if gains.ndim == 0 or gains.size == 0:
        raise InputError("power_gains must hold one value for each device")
    for name, value in {"power_gains": gains, **positive_arguments}.items():
        values = np.asarray(value)
        if not ((values > 0) & (values < np.inf)).all():
            raise InputError(f"{name} must be positive and finite")
    return gains
