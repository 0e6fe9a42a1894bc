"""Which tensors `air.mean` sends, omits or averages exactly, and how calls with different structures interact."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import airsum
from airsum.pipeline_cache import MAX_STRUCTURE_COUNT, PipelineCache
from airsum.structures import FlattenedUpdates
from hil.experiments.configuration.experiment import load_setup
from hil.schemes.ideal import Ideal

BENCH = {"backend": "symbol", "devices": 4, "mirrors": {"count": 2}, "max_power": 10}
CELL = {
    "backend": "symbol",
    "devices": 20,
    "max_power_dbm": -10,
    "noise_figure_db": 7,
    "bandwidth_hz": 1e6,
    "cell": {"radius_m": 1000, "min_distance_m": 35},
    "reference_loss_db": 15.3,
    "path_loss_exponent": 3.76,
    "shadowing_db": 6,
    "mirrors": {"count": 2},
}
COUNTER = "counter"


def create_updates(shapes, device_count=4):
    """Return one list of random arrays for each device. `COUNTER` stands for an integer scalar."""
    rng = np.random.default_rng(0)
    return [
        [np.array(3) if shape == COUNTER else rng.normal(size=shape) for shape in shapes] for _ in range(device_count)
    ]


def find_exact_keys(updates, **arguments):
    with airsum.connect(BENCH) as air:
        mean = air.mean(updates, **arguments)
    keys = list(mean) if isinstance(mean, dict) else range(len(mean))
    return [key for key in keys if np.allclose(mean[key], np.mean([update[key] for update in updates], 0), 0, 1e-12)]


def test_a_tensor_that_is_zero_on_every_device_is_not_sent():
    heads = torch.randn(4, 3, 8)
    with airsum.connect(BENCH) as air:
        actual = air.mean([{"frozen": torch.zeros(64, 20), "head": head} for head in heads])
    with airsum.connect(BENCH) as reference:
        expected = reference.mean(list(heads))
    torch.testing.assert_close(actual, {"frozen": torch.zeros(64, 20), "head": expected}, rtol=0, atol=0)
    assert air.rounds[0]["channel_uses"] == reference.rounds[0]["channel_uses"]


def test_a_tensor_that_is_nonzero_on_one_device_is_sent():
    with airsum.connect(BENCH, scheme="ideal") as air:
        mean = air.mean([{"a": np.ones(2), "b": np.full(2, value)} for value in (0.0, 0.0, 3.0)])
    np.testing.assert_allclose(mean["b"], 1)


def test_all_zero_updates_count_as_a_round_without_air_time():
    with airsum.connect(BENCH) as air:
        assert air.mean([[np.zeros(2), 1], [np.zeros(2), 3]])[1] == 2
        assert air.mean(np.zeros((2, 3))).tolist() == [0, 0, 0]
        air.mean(np.eye(2))
    assert [(record["round"], record["air_time_s"] > 0) for record in air.rounds] == [(1, False), (2, False), (3, True)]


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        pytest.param([(8, 5), 8, 8, 8, 8, 8, COUNTER, (2, 8), 2], [4, 5, 6], id="PyTorch"),
        pytest.param([(8, 5), 8, 8, COUNTER, 8, 8, 8, 8], [1, 2, 3], id="PyTorch without affine, then layer norms"),
        pytest.param([(8, 5), 8, 8, 8, 8, (), (2, 8)], [3, 4, 5], id="PyTorch with a float counter"),
        pytest.param([(5, 8), 8, 8, 8, 8, 8, (8, 2), 2], [4, 5], id="Keras"),
        pytest.param([5, 5, 5, 5, (3, 3, 5, 8), 8, 8, 8, 8], [2, 3, 7, 8], id="Keras at the input and without bias"),
        pytest.param([(1, 1, 5, 8), *[8] * 9], [4, 5, 8, 9], id="Keras with a residual branch"),
        pytest.param([(5, 8), *[8] * 6], [3, 4, 5, 6], id="Keras followed by PReLU"),
        pytest.param([(8, 5), 8, 8, 8, (2, 8), 2], [], id="layer norm"),
        pytest.param([8] * 5, [], id="vectors without a model"),
        pytest.param(
            [tuple(parameter.shape) for parameter in nn.TransformerEncoderLayer(8, 2, 16).parameters()],
            [],
            id="transformer",
        ),
    ],
)
def test_statistics_are_recognized_by_layout_in_lists_and_numbered_keys(shapes, expected):
    updates = create_updates(shapes)
    assert find_exact_keys(updates) == expected
    numbered = [{str(index): tensor for index, tensor in enumerate(update)} for update in updates]
    assert find_exact_keys(numbered) == [str(index) for index in expected]


def test_named_tensors_are_recognized_as_statistics_by_name_not_by_layout():
    names = [
        "kernel",
        "a",
        "b",
        "c",
        "d",
        "bn.running_var",
        "bn/moving_mean:0",
        "moving_variance",
        "batch_stats/bn/var",
    ]
    updates = [dict(zip(names, update, strict=True)) for update in create_updates([(5, 8), *[8] * 8])]
    assert find_exact_keys(updates) == names[5:]


@pytest.mark.parametrize(
    ("exact", "expected"),
    [("a.scale", ["a.scale"]), (["*.scale"], ["a.scale", "b.scale"]), ({"w[0]", "a.scale"}, ["a.scale", "w[0]"])],
)
def test_exact_selects_additional_tensors(exact, expected):
    names = ["a.scale", "b.scale", "w[0]", "w"]
    updates = [dict(zip(names, update, strict=True)) for update in create_updates([8] * 4)]
    assert find_exact_keys(updates, exact=exact) == expected


def test_exact_takes_indices_and_rejects_unknown_names():
    updates = create_updates([8] * 12)
    assert find_exact_keys(updates, exact=[1]) == [1]
    with pytest.raises(airsum.InputError, match="exact='12' matches no tensor"):
        find_exact_keys(updates, exact=[12])
    with pytest.raises(airsum.InputError, match="no floating-point values to send"):
        find_exact_keys(updates, exact="*")


@pytest.mark.parametrize("convert", [np.float16, lambda values: torch.tensor(values, dtype=torch.float16)])
def test_channel_noise_does_not_overflow_float16(convert):
    values = np.tile([65504.0, -65504.0], 50)
    with airsum.connect(BENCH) as air:
        mean = np.asarray(air.mean([convert(values)] * 4))
    assert mean.dtype == np.float16
    assert np.abs(mean).max() == 65504


@given(st.integers(-(2**62), 2**62), st.lists(st.integers(0, 999), min_size=1))
def test_the_mean_of_large_integers_is_the_nearest_integer(offset, differences):
    updates = [[np.ones(1), np.array(offset + difference)] for difference in differences]
    flattened = FlattenedUpdates.from_updates(updates, np.arange(len(updates)), ())
    actual = int(flattened.restore_mean(np.ones(1), np.ones(len(updates)))[1])
    assert abs(actual - offset - np.mean(differences)) <= 0.5 + 1e-9


def test_a_lost_device_contributes_nothing_to_exact_tensors_or_their_bytes():
    bench = BENCH | {"max_power": 1e6, "distances_m": [1, 1e4, 1, 1]}
    rows = np.random.default_rng(0).normal(size=(4, 50))
    variances = np.float32([[1, 1], [1000, 1000], [2, 2], [4, 4]])
    with airsum.connect(bench, scheme={"kind": "truncated_inversion", "threshold": 1e-4}) as air:
        mean = air.mean(
            [{"w": row, "running_var": variance} for row, variance in zip(rows, variances, strict=True)], [2, 1, 1, 1]
        )
        air.mean([{"w": row} for row in rows], [2, 1, 1, 1])
    assert air.rounds[0]["arriving_weight"][1] == 0
    np.testing.assert_allclose(mean["running_var"], 2)
    assert air.rounds[0]["side_information_bytes"] - air.rounds[1]["side_information_bytes"] == 3 * variances[0].nbytes


def test_large_values_between_model_updates_do_not_change_their_plans():
    def measure_arriving_weights(metric_scale):
        rng = np.random.default_rng(0)
        with airsum.connect(CELL) as air:
            for _ in range(6):
                air.mean(rng.normal(size=(20, 2000)))
                air.mean(metric_scale * rng.normal(size=(20, 10)))
        return [record["arriving_weight"] for record in air.rounds[::2]]

    assert measure_arriving_weights(1e4) == measure_arriving_weights(1)


class CallCounter(Ideal):
    """Returns the number of calls that this object has served."""

    def check(self, info):
        self.call_count = 0

    def aggregate(self, updates, weights, link, rng):
        self.call_count += 1
        aggregate = super().aggregate(updates, weights, link, rng)
        aggregate.estimate[:] = self.call_count
        return aggregate


def test_each_structure_keeps_its_scheme_while_tensors_are_zero_or_reordered():
    ones, zeros = np.ones(3), np.zeros(3)
    calls = [{"a": ones, "b": ones}, {"a": ones}, {"a": ones, "b": zeros}, {"a": np.ones(4)}, {"b": ones, "a": ones}]
    with airsum.connect(BENCH, scheme=CallCounter) as air:
        assert [air.mean([update])["a"][0] for update in calls] == [1, 1, 2, 1, 3]


@pytest.mark.parametrize(("length", "max_count"), [(1, MAX_STRUCTURE_COUNT), (10**8, 16)])
def test_the_least_recently_used_schemes_are_released(length, max_count):
    cache, schemes = PipelineCache(lambda _: CallCounter(Ideal.settings_model())), weakref.WeakSet()
    setup = load_setup({}, BENCH)
    model_scheme = cache.get_pipeline((("/model", (length,)),), setup)
    for index in range(MAX_STRUCTURE_COUNT + 10):
        schemes.add(cache.get_pipeline(((f"/{index}", (length,)),), setup))
        assert cache.get_pipeline((("/model", (length,)),), setup) is model_scheme
    assert len(schemes) == max_count - 1
