"""The balance of the order in which a seed's runs use a bench."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from hil.experiments.sweep.order import order_points

SHAPES = [(1, 2), (1, 3), (1, 4), (1, 5), (2, 1), (3, 1), (2, 2), (2, 3), (3, 3)]
"""(bench_count, points_per_bench)."""


def create_orders(shape, seed_count):
    groups = np.arange(np.prod(shape)).reshape(shape).tolist()
    return np.array([order_points(groups, seed_index, seed_count) for seed_index in range(seed_count)])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_linear_drift_cancels_for_every_seed_count_that_allows_it(shape):
    point_count = np.prod(shape)
    for seed_count in range(2, 20):
        if seed_count % 2 == 0 or (point_count % 2 and seed_count >= point_count):
            mean_positions = create_orders(shape, seed_count).argsort(axis=1).mean(axis=0)
            assert mean_positions == pytest.approx([(point_count - 1) / 2] * point_count)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_point_takes_each_position_equally_often(shape):
    point_count = np.prod(shape)
    orders = create_orders(shape, 2 * point_count)
    assert all(np.bincount(column).tolist() == [2] * point_count for column in orders.T)


@pytest.mark.parametrize("point_count", [2, 3, 4, 5, 6])
def test_each_point_follows_each_other_point_equally_often(point_count):
    orders = create_orders((1, point_count), 2 * point_count).tolist()
    pair_counts = Counter(pair for order in orders for pair in pairwise(order))
    assert list(pair_counts.values()) == [2] * (point_count * (point_count - 1))


def test_the_points_of_one_bench_stay_consecutive():
    bench_indices = create_orders((3, 4), 9) // 4
    assert (np.count_nonzero(np.diff(bench_indices), axis=1) == 2).all()
