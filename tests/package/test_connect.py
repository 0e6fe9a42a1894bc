"""`airsum.connect`: the over-the-air mean of updates of any structure."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import airsum
from hil.schemes.base import Aggregate
from hil.schemes.ideal import Ideal

BENCH = {"backend": "symbol", "devices": 4, "mirrors": {"count": 2}, "max_power": 1e6}

LEAVES = st.tuples(
    st.lists(st.integers(1, 3), max_size=3).map(tuple),
    st.sampled_from([np.float32, np.float64, torch.float32, torch.float64, torch.bfloat16, torch.float16]),
).map(lambda leaf: frozenset([leaf]))
STRUCTURES = st.recursive(
    LEAVES,
    lambda children: st.lists(children, min_size=1, max_size=3) | st.dictionaries(st.text("ab."), children, min_size=1),
)


def create_update(structure, create_values):
    if isinstance(structure, frozenset):
        [(shape, dtype)] = structure
        values = create_values(shape)
        return torch.tensor(values).to(dtype) if isinstance(dtype, torch.dtype) else np.array(values, dtype)
    if isinstance(structure, dict):
        return {key: create_update(child, create_values) for key, child in structure.items()}
    return [create_update(child, create_values) for child in structure]


@pytest.mark.slow
@settings(max_examples=40)
@given(STRUCTURES)
def test_mean_has_the_structure_of_the_updates(structure):
    def create_scaled_update(factor):
        rng = np.random.default_rng(0)
        return create_update(structure, lambda shape: factor * rng.integers(8, size=shape).astype(float))

    with airsum.connect(BENCH, scheme="ideal") as air:
        mean = air.mean([create_scaled_update(1), create_scaled_update(9)], [3, 1])
    torch.testing.assert_close(mean, create_scaled_update(3))
    assert type(mean) is type(create_scaled_update(3))


def test_channel_noise_does_not_affect_counters_or_batch_norm_statistics():
    models = [nn.Sequential(nn.Linear(30, 30), nn.BatchNorm1d(30)) for _ in range(2)]
    for step_count, model in zip((1, 3), models, strict=True):
        for _ in range(step_count):
            model(torch.randn(8, 30))
    first, second = (model.state_dict() for model in models)
    with airsum.connect(BENCH | {"max_power": 10}) as air:
        mean = air.mean([first, second])
    assert isinstance(mean, OrderedDict)
    assert mean["1.num_batches_tracked"] == 2
    torch.testing.assert_close(mean["1.running_var"], (first["1.running_var"] + second["1.running_var"]) / 2)
    assert 1e-4 < (mean["0.weight"] - (first["0.weight"] + second["0.weight"]) / 2).std() < 0.1
    assert air.table["air_time_s"].item() > 0


def test_nan_update_with_zero_weight_is_ignored():
    finite, diverged = ({"weight": np.full(4, value), "running_mean": np.full(4, value)} for value in (1.0, np.nan))
    with airsum.connect(BENCH) as air:
        mean = air.mean([finite, diverged], weights=[1, 0])
        with pytest.raises(airsum.InputError, match="weights must be 2 non-negative numbers"):
            air.mean([finite, finite], weights={0: 1, 1: 1})
    assert np.isfinite(mean["weight"]).all()
    assert mean["running_mean"].tolist() == [1, 1, 1, 1]


def test_senders_select_the_channels_and_zero_weights_are_not_transmitted():
    rows = np.random.default_rng(0).normal(size=(3, 200))
    bench = BENCH | {"distances_m": [1, 1e4, 1, 1]}
    with airsum.connect(bench, scheme={"kind": "truncated_inversion", "threshold": 1e-4}) as air:
        np.testing.assert_allclose(air.mean(rows, [1, 3, 0], [3, 0, 1]), [0.25, 0.75, 0] @ rows, atol=0.02)
        np.testing.assert_allclose(air.mean(rows[:2], senders=[1, 0]), rows[1], atol=0.02)
    assert [record["senders"] for record in air.rounds] == [[0, 3], [0, 1]]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_float32_updates_of_extreme_magnitude_have_the_correct_mean(scale):
    rows = (np.random.default_rng(0).normal(size=(2, 100)) * scale).astype(np.float32)
    with airsum.connect(BENCH) as air:
        np.testing.assert_allclose(air.mean(rows), rows.mean(axis=0), atol=0.02 * scale)


class JammedScheme(Ideal):
    remaining_failure_count = 2

    def aggregate(self, updates, weights, link, rng):
        exact, self.remaining_failure_count = (
            super().aggregate(updates, weights, link, rng),
            self.remaining_failure_count - 1,
        )
        return (
            exact
            if self.remaining_failure_count < 0
            else Aggregate(0 * exact.estimate, exact.cost, 0, fault="jammed", skipped=True)
        )


def test_a_skipped_round_is_never_returned_as_the_mean():
    with airsum.connect(BENCH, scheme=JammedScheme) as air:
        assert air.mean([[1.0, 2.0], [3.0, 4.0]]) == [2, 3]
    assert len(air.rounds) == 3
    with airsum.connect(BENCH, scheme=JammedScheme, max_skipped_rounds=2) as air:
        with pytest.raises(airsum.BenchError, match="jammed"):
            air.mean(np.eye(2))
        assert air.mean(np.eye(2)).tolist() == [0.5, 0.5]  # The jamming has ended.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[]], "a list with one update for each device"),
        ([{"w": np.ones(2)}], "a list with one update for each device"),
        ([np.eye(5)], "5 updates, but the bench has 4"),
        ([np.eye(2), [1, -1]], "non-negative numbers"),
        ([np.eye(2), [1]], "must be 2 non-negative numbers"),
        ([np.eye(2), None, [1, 1]], "2 distinct device indices"),
        ([[np.ones(2), np.ones(3)]], r"update 1 .*shape \(3,\)"),
        ([[{"a": np.ones(2)}, {"b": np.ones(2)}]], "only one of them has /a"),
        ([[np.ones(2), np.array([1, np.nan])]], "update 1 is not finite"),
        ([[{"a": [1.0], "b": [0]}, {"a": [1.0], "b": [0.4]}]], "update 1 /b has a float dtype"),
        ([[nn.Linear(1, 1)]], "found Linear"),
        ([np.eye(2) * 1j], "found complex128"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with airsum.connect(BENCH) as air, pytest.raises(airsum.InputError, match=message):
        air.mean(*arguments)


def test_mean_raises_after_the_bench_is_closed():
    with airsum.connect(BENCH) as air:
        pass
    with pytest.raises(airsum.InputError, match="closed"):
        air.mean(np.eye(2))


@pytest.mark.needs("libiio0")
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_exception_in_the_with_block_mutes_every_radio(airsum_emulate, error):
    emulator, rows = airsum_emulate(), np.random.default_rng(0).normal(size=(2, 2000))

    def run_failing_loop():
        with airsum.connect(emulator.pluto_bench()) as air:
            assert np.std(air.mean(rows) - rows.mean(axis=0)) < 0.1
            assert all(pluto.on_air for pluto in emulator.transmitters)
            raise error

    with pytest.raises(error):
        run_failing_loop()
    assert not any(pluto.on_air for pluto in (emulator.receiver, *emulator.transmitters))
