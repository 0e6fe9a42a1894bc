"""Detection of states that are equal up to a constant factor, so that using more than one adds no diversity."""

import numpy as np

from hil.channel.independence.samples import (
    MIN_PLACEMENTS,
    Samples,
    clip_samples,
    compute_correlation,
    compute_covariance,
    get_pair_values,
)

DUPLICATE_CORRELATION = 0.98
"""The minimum correlation of duplicates. A valid survey needs the same between two measurements of one state."""
CLIPPED_CORRELATION = 0.8
"""The minimum correlation of duplicates after the strongest samples are clipped, which gives noise more weight."""


def find_duplicate_states(samples: Samples) -> list[tuple[int, ...]]:
    """Return the groups of states within which every pair is a duplicate, by complete-linkage clustering."""
    correlations = compute_correlation(samples.signal_covariance)
    candidates = np.flatnonzero((correlations >= DUPLICATE_CORRELATION).sum(axis=0) > 1)
    if not len(candidates) or len(samples.rows) < MIN_PLACEMENTS:
        return []
    from scipy.cluster.hierarchy import fcluster, linkage  # The import takes 0.2 s, and few surveys need it.

    # One very strong sample makes any two states correlate.
    clipped_correlations = compute_correlation(
        compute_covariance(clip_samples(samples.rows[:, candidates], MIN_PLACEMENTS / len(samples.rows)))
    )
    distances = np.where(
        clipped_correlations >= CLIPPED_CORRELATION, 1 - correlations[np.ix_(candidates, candidates)], 1
    )
    labels = fcluster(linkage(get_pair_values(distances), "complete"), 1 - DUPLICATE_CORRELATION, "distance")
    groups = (samples.states[candidates[labels == label]].tolist() for label in np.unique(labels))
    return sorted(tuple(sorted(group)) for group in groups if len(group) > 1)
