"""The `compression` key: error feedback, `auto`, resuming, and rejected settings."""

import numpy as np
import pytest
import torch

import airsum
from hil.aggregation.transforms.base import TransformContext, fit_layout
from hil.aggregation.transforms.compressor import Compressor
from hil.errors import AirsumError, InputError
from hil.experiments.configuration.experiment import load_setup
from hil.learning.device_state import DeviceStateStore
from hil.link import Cost
from hil.schemes.base import Aggregate, Scheme
from hil.schemes.planning.noise_control import measure_imbalance
from hil.updates import Dense

BENCH = {"backend": "symbol", "devices": 3, "max_power": 1000}
ROWS = np.random.default_rng(0).standard_normal((3, 40))
DIGITAL_SCHEME = {"kind": "orthogonal", "coding": "shannon"}


class AlternatingHalves(Compressor):
    def compress(self, row, context):
        return row[context.round_index % 2 :: 2]

    def decompress(self, values, context):
        row = np.zeros(context.length)
        row[context.round_index % 2 :: 2] = values
        return row


class ScriptedScheme(Scheme):
    """Returns the exact mean, except that round 2 is skipped and that the second sender is lost in round 3."""

    round_count = 0

    def aggregate(self, updates, weights, link, rng):
        self.round_count += 1
        arriving_weight = np.array([1, self.round_count != 3, 1][: len(weights)], float)
        estimate = updates.mix(weights * arriving_weight)
        return Aggregate(estimate, Cost(), 3, arriving_weight=arriving_weight, skipped=self.round_count == 2)


def test_residuals_survive_skipped_rounds_and_lost_and_unsampled_devices():
    tiny_rows = list(np.full((3, 40), 1e-12))
    with airsum.connect(BENCH, scheme=ScriptedScheme, compression=AlternatingHalves) as air:
        total = air.mean(list(ROWS))
        total += air.mean(tiny_rows)
        total += air.mean(tiny_rows[:1], senders=[2]) / 3
        total += air.mean(tiny_rows) + air.mean(tiny_rows)
    np.testing.assert_allclose(total, ROWS.mean(axis=0), atol=1e-9)


def test_a_tensor_keeps_its_residual_while_it_is_zero_and_when_the_order_changes():
    with airsum.connect(BENCH, scheme="ideal", compression=AlternatingHalves) as air:
        updates = [{"a": ROWS[0], "b": ROWS[1]}, {"a": ROWS[0], "b": 0 * ROWS[1]}] + [{"b": ROWS[1], "a": ROWS[0]}] * 2
        total = sum(air.mean([update])["b"] for update in updates)
    np.testing.assert_allclose(total, ROWS[1] * np.tile([3, 2], 20))


@pytest.mark.parametrize("kind", ["auto", "sketch", "low_rank", "random_k", "top_k"])
def test_a_device_encodes_its_row_from_the_settings_and_the_broadcast_alone(kind):
    setup, rows = load_setup({"compression": kind, "scheme": DIGITAL_SCHEME}, BENCH), np.tile(ROWS, 50)
    (server,), (device,) = (setup.create_transforms(setup.create_scheme()) for _ in range(2))
    arguments = 1, 0, None, np.arange(3), np.full(3, 1 / 3), 2000, (("weight", (40, 50)),)
    context = TransformContext(*arguments, server.create_broadcast(TransformContext(*arguments)))
    expected = server.encode_update(Dense(rows, np.arange(3)), DeviceStateStore(), context).dense()[1:2]
    actual = device.encode_update(Dense(rows[1:2], np.array([1])), DeviceStateStore(), context).dense()
    assert actual.shape[1] <= 1000
    np.testing.assert_array_equal(actual, expected)


def test_a_message_of_two_models_repeats_the_layout():
    assert fit_layout((("w", (2, 3)),), 12) == (("0/w", (2, 3)), ("1/w", (2, 3)))
    assert [shape for _, shape in fit_layout((("w", (2, 3)),), 7)] == [(7,)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "low_rank"])
def test_a_resumed_run_equals_an_uninterrupted_one(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    keys = {"bench": BENCH, "compression": kind, "training": {"devices_per_round": 2}}
    expected = airsum.run(rounds=6, **keys)
    airsum.run(rounds=3, out=tmp_path / "run", **keys)
    with pytest.raises(InputError, match=r"compression\.kind"):
        airsum.run(rounds=6, out=tmp_path / "run", resume=True, compression="sketch")
    actual = airsum.run(rounds=6, out=tmp_path / "run", resume=True)
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_auto_trains_the_mlp_with_a_fiftieth_of_the_channel_uses():
    baseline, compressed = (
        airsum.run(rounds=30, evaluate_every=30, training={"learning_rate": 0.1}, compression=kind, seed=7).summary
        for kind in ("none", "auto")
    )
    assert compressed["channel_uses"] < baseline["channel_uses"] / 50
    assert compressed["final_accuracy"] > baseline["final_accuracy"] - 0.02


def test_auto_leaves_short_updates_exactly_as_without_compression():
    def compute_means(kind):
        with airsum.connect(BENCH | {"max_power": 0.1}, compression=kind) as air:
            return [air.mean(list(ROWS)) for _ in range(5)]

    np.testing.assert_array_equal(compute_means("auto"), compute_means("none"))


def test_auto_sends_more_values_on_a_noisier_channel():
    def count_values(max_power):
        updates = list(np.random.default_rng(0).standard_normal((20, 30_000), np.float32))
        with airsum.connect({"backend": "symbol", "devices": 20, "max_power": max_power}, compression="auto") as air:
            for _ in range(4):
                air.mean(updates)
        return air.rounds[-1]["values_sent"]

    assert count_values(0.003) > 2 * count_values(20)


def test_imbalance_is_positive_only_if_the_devices_that_lose_weight_have_larger_updates():
    weights, effective_weights = np.array([0.5, 0.5]), np.array([0.8, 0.0])
    assert measure_imbalance(np.array([2.0, 2.0]), weights, effective_weights) == pytest.approx(0)
    assert measure_imbalance(np.array([1.0, 3.0]), weights, effective_weights) == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        ({"compression": "skech"}, "compression.kind: unknown compression skech; did you mean sketch"),
        ({"compression": {"values": 10}}, "compression.values: the kind none takes no keys"),
        ({"compression": {"kind": "auto", "values": 10}}, "compression.values: this kind takes no keys"),
        ({"compression": {"kind": "sketch", "values": 0}}, "compression.values: .*greater than 0"),
        ({"compression": Compressor}, "must define compress, decompress"),
        ({"compression": ScriptedScheme}, "is not a subclass"),
        ({"compression": "top_k"}, "own indices.*digital scheme"),
        ({"compression": "top_k", "scheme": {"kind": "noma", "coding": "none"}}, "bit errors"),
        ({"compression": "top_k", "scheme": {"kind": "noma", "bits": 2}}, "scheme.bits of 3"),
        ({"compression": "auto", "scheme": "majority_vote"}, "estimates the mean"),
        ({"compression": "low_rank", "training": {"algorithm": "scaffold"}}, "error feedback.*Scaffold"),
    ],
)
def test_invalid_settings_are_rejected_with_the_reason(experiment, message):
    with pytest.raises(InputError, match=message):
        load_setup(experiment, BENCH)


def test_low_rank_rejects_updates_without_matrices():
    with airsum.connect(BENCH, compression="low_rank") as air, pytest.raises(InputError, match="needs weight matrices"):
        air.mean(list(ROWS))


def test_rows_of_different_lengths_are_rejected():
    class PositiveValues(AlternatingHalves):
        residual_decay = 0

        def compress(self, row, context):
            return row[row > 0]

    with airsum.connect(BENCH, compression=PositiveValues) as air, pytest.raises(AirsumError, match="same number"):
        air.mean(list(ROWS))


def test_the_manual_page_runs(run_manual_page, capsys):
    run_manual_page("docs/compression.md")
    assert "compression_nmse_db" in capsys.readouterr().out
    assert airsum.load("runs/compressed").table["values_sent"].max() < 5000
