"""The effect of each mirror on the gains. States are mirror masks here: bit 0 is mirror 0."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import fdtri

from hil.arrays import Floats, Numbers
from hil.channel.independence.samples import Samples, compute_correlation
from hil.serialization import stored_keys

NOISE_RATIO_LIMITS = (3.0, 10.0)
"""The limits of the ratio to noise above which a change is significant, for many and for few toggles."""
FALSE_ALARM_RATE = 1e-3
MAX_NEGLIGIBLE_CHANGE = 0.1
"""A change within the noise shows that a mirror has no effect only if it is below this fraction of the states' power.
"""
MIN_RELATIVE_POWER = 1e-12


@stored_keys(mirror="mirror", toggle_count="backgrounds", change_db="change_db", noise_db="noise_db", dead="dead")
@dataclass(frozen=True)
class MirrorEffect:
    mirror: int
    toggle_count: int
    """The number of settings of the other mirrors under which this mirror was toggled."""
    change_db: float | None
    """The power of the change in gain, relative to the power of the gains."""
    noise_db: float | None
    """The value of `change_db` under noise alone."""
    dead: bool | None
    """None if there are no repeats, no toggles or too much noise."""


@stored_keys(distance="distance", pair_count="pairs", mean="mean", minimum="lowest", maximum="highest")
@dataclass(frozen=True)
class DistanceCorrelation:
    """Statistics of the correlations of the pairs of states at the Hamming distance `distance`."""

    distance: int
    pair_count: int
    mean: float
    minimum: float
    maximum: float


def _compare_toggled_states(
    samples: Samples, selected_mask: Numbers, flipped_bits: int
) -> tuple[int, float | None, float | None, bool | None]:
    """Compare each state that `selected_mask` selects with the state that differs from it in `flipped_bits`.

    Returns:
        The pair count, the change in dB, the noise in dB, and whether the gains are unchanged. Unknown values are None.
    """
    _, first, second = np.intersect1d(
        np.where(selected_mask, samples.states ^ flipped_bits, -1), samples.states, return_indices=True
    )
    if not len(first):
        return 0, None, None, None

    def compute_difference_power(matrix: Floats) -> float:
        return float(np.mean(matrix[first, first] + matrix[second, second] - 2 * matrix[first, second]))

    mean_power = float(samples.measured_covariance.diagonal().real[np.concatenate([first, second])].mean())
    change = max(compute_difference_power(samples.measured_covariance.real) / mean_power, MIN_RELATIVE_POWER)
    if samples.errors is None:
        return len(first), _to_db(change), None, None
    noise = max(compute_difference_power(samples.noise_covariance.real) / mean_power, MIN_RELATIVE_POWER)
    # Devices add no degrees of freedom: the receiver's drift is common to all, and has one real dimension.
    degrees_of_freedom = len(first) * samples.placement_count
    threshold = noise * np.clip(
        fdtri(degrees_of_freedom, degrees_of_freedom, 1 - FALSE_ALARM_RATE), *NOISE_RATIO_LIMITS
    )
    is_unchanged = False if change > threshold else True if change < MAX_NEGLIGIBLE_CHANGE else None
    return len(first), _to_db(change), _to_db(noise), is_unchanged


def _to_db(ratio: float) -> float:
    return float(10 * np.log10(ratio))


def measure_mirror_effects(samples: Samples, mirror_count: int) -> list[MirrorEffect]:
    """Return the effect of toggling each of `mirror_count` mirrors."""
    return [
        MirrorEffect(mirror, *_compare_toggled_states(samples, samples.states >> mirror & 1, 1 << mirror))
        for mirror in range(mirror_count)
    ]


def find_shorted_mirrors(samples: Samples, effects: list[MirrorEffect]) -> list[tuple[int, int]]:
    """Return the pairs of working mirrors whose gains do not depend on which of the two is on."""
    shorted = []
    for first, second in combinations([effect.mirror for effect in effects if effect.dead is False], 2):
        pair_mask = 1 << first | 1 << second
        if _compare_toggled_states(samples, samples.states & pair_mask == 1 << first, pair_mask)[-1]:
            shorted.append((first, second))
    return shorted


def compute_correlation_by_distance(samples: Samples) -> list[DistanceCorrelation]:
    """Return the noise-corrected correlations between states, summarized for each Hamming distance."""
    correlations = compute_correlation(samples.signal_covariance)
    distances = np.bitwise_count(samples.states[:, None] ^ samples.states)
    correlations_by_distance = {
        int(distance): correlations[distances == distance] for distance in np.unique(distances)[1:]
    }
    return [
        DistanceCorrelation(distance, len(values) // 2, float(values.mean()), float(values.min()), float(values.max()))
        for distance, values in correlations_by_distance.items()
    ]
