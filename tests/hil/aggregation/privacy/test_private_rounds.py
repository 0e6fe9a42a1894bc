import json

import numpy as np
import pytest
import torch
from torch import nn

import airsum
from airsum.air import Air
from hil.aggregation.privacy.gaussian import compute_mu
from hil.errors import InputError
from hil.experiments.configuration.experiment import load_setup
from hil.learning.algorithms import Algorithm
from hil.results.files import to_json_value
from hil.schemes.mirror import Mirror
from hil.schemes.noma import Noma
from tests.hil.aggregation.privacy.audit import InterceptingLink

PRIVACY = {"epsilon": 8, "delta": 1e-5, "clip_norm": 1}
BENCH = {"backend": "symbol", "devices": 4, "mirrors": {"count": 1}}
RADIOS = {"backend": "waveform", "devices": 2, "carrier_hz": 915e6, "mirrors": {"count": 0}}
UPDATES = list(np.random.default_rng(0).standard_normal((4, 16)))


def create_data():
    generator = torch.Generator().manual_seed(0)
    samples = torch.utils.data.TensorDataset(torch.randn(90, 4, generator=generator), torch.arange(90) % 3)
    return samples, samples


def create_model():
    return nn.Linear(4, 3)


EXPERIMENT = {"data": {"name": f"{__name__}:create_data"}, "model": f"{__name__}:create_model", "rounds": 4}


class BypassingScheme(Mirror):
    def aggregate(self, updates, weights, link, rng):
        raise AssertionError("the scheme must be rejected before it runs")


class RowScheme(Noma):
    delivers_rows = True


class CountingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, inputs):
        if self.training:
            self.total += inputs.sum()
        return self.linear(inputs)


@pytest.fixture(autouse=True)
def skip_reports(monkeypatch):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)


def test_the_first_burst_and_its_side_information_depend_on_no_update():
    def observe_first_round(updates):
        setup = load_setup({"privacy": PRIVACY, "rounds": 2}, BENCH)
        with setup.open_bench() as link:
            air = Air(setup, intercepting_link := InterceptingLink(link))
            air.mean(updates)
        (_, burst), record = intercepting_link.bursts[0], air.rounds[0]
        public_names = "channel_uses", "energy", "side_information_bytes", "arriving_weight", "epsilon"
        return to_json_value(
            [burst.scaling.offset, burst.scaling.scale, burst.payload.length, burst.precoders.view(float)]
            + [record[name] for name in public_names]
        )

    zeros = [{"a": np.zeros(8), "b": np.zeros(8)}] * 4
    assert observe_first_round(zeros) == observe_first_round([{"a": np.full(8, 1e3), "b": np.zeros(8)}] * 4)
    assert observe_first_round(zeros) == observe_first_round([{"a": row[:8], "b": row[8:]} for row in UPDATES])


@pytest.mark.parametrize(
    ("kind", "noise", "noise_count"), [("mirror", "receiver", 1), ("tdma", "receiver", 4), ("mirror", "device", 4)]
)
def test_the_mean_is_unbiased_and_has_the_least_noise_that_the_budget_permits(kind, noise, noise_count):
    bench = BENCH | {"channel_knowledge": "perfect", "max_power": 1e6}
    with airsum.connect(bench, scheme=kind, privacy=PRIVACY | {"noise": noise}, rounds=9) as air:
        mean = air.mean([np.zeros(50_000)] * 4)
    assert mean.std() == pytest.approx(np.sqrt(9 * noise_count) / compute_mu(8, 1e-5) / 4, rel=0.03)
    np.testing.assert_allclose(air.rounds[0]["arriving_weight"], 1, atol=1e-3)


@pytest.mark.parametrize("noise", ["receiver", "device"])
def test_updates_of_all_structures_share_one_budget(noise):
    with airsum.connect(BENCH, privacy=PRIVACY | {"noise": noise, "rounds": 3}) as air:
        for length in (4, 5, 6):
            air.mean([update[:length] for update in UPDATES])
        with pytest.raises(InputError, match="the budget is exhausted"):
            air.mean(UPDATES)
    assert air.table.epsilon.is_monotonic_increasing
    assert 7.999 < air.rounds[-1]["epsilon"] <= 8


@pytest.mark.parametrize("compression", [{"kind": "sketch", "values": 9}, "low_rank", "random_k", "auto"])
def test_compressed_values_are_clipped_and_charged(compression):
    setup = load_setup({"privacy": PRIVACY, "rounds": 2, "compression": compression}, BENCH)
    with setup.open_bench() as link:
        air = Air(setup, intercepting_link := InterceptingLink(link))
        for _ in range(2):
            air.mean(list(np.random.default_rng(0).standard_normal((4, 100, 100))))
    assert intercepting_link.bursts[0][1].payload.length < 10_000
    for _, burst in intercepting_link.bursts:
        np.testing.assert_allclose((burst.payload.dense() ** 2).mean(axis=1), 0.9995, atol=5e-4)
    assert 7.999 < air.rounds[-1]["epsilon"] <= 8


def test_the_last_round_is_not_retransmitted_beyond_the_budget():
    setup = load_setup({"privacy": PRIVACY, "rounds": 1}, BENCH)
    with setup.open_bench() as link:
        air = Air(setup, intercepting_link := InterceptingLink(link, forces_retransmissions=True))
        with pytest.raises(InputError, match="the budget is exhausted"):
            air.mean(UPDATES)
    assert len(intercepting_link.bursts) == 1
    assert air.rounds[0]["skipped"]
    assert air.rounds[0]["epsilon"] == pytest.approx(8)


def test_without_epsilon_updates_are_clipped_and_sent_at_full_power():
    with airsum.connect(BENCH | {"max_power": 1e6}, privacy={"clip_norm": 2}) as air:
        np.testing.assert_allclose(air.mean([np.full(4, 50.0)] * 4), 1, atol=0.01)
    assert air.rounds[0]["epsilon"] > 1e5


def test_radios_add_noise_that_the_seed_does_not_determine():
    means = []
    for _ in range(2):
        with airsum.connect(RADIOS, privacy=PRIVACY, rounds=1) as air:
            means.append(air.mean([np.zeros(5000)] * 2))
    assert means[0].std() == pytest.approx(1 / compute_mu(8, 1e-5) / np.sqrt(2), rel=0.1)
    assert abs(np.corrcoef(means)[0, 1]) < 0.1


@pytest.mark.parametrize(
    ("bench", "keys", "message"),
    [
        (BENCH, {"privacy": PRIVACY}, "requires rounds"),
        (BENCH, {"rounds": 3}, "without privacy"),
        (BENCH, {"privacy": {"epsilon": 8}, "rounds": 3}, "clip_norm"),
        (RADIOS, {"privacy": PRIVACY | {"noise": "receiver"}, "rounds": 3}, "requires the symbol bench"),
        (BENCH | {"doppler_hz": 10}, {"privacy": PRIVACY, "rounds": 3}, "gains that are constant"),
        (BENCH | {"subcarriers": 8}, {"privacy": PRIVACY, "rounds": 3}, "gains that are constant"),
        (BENCH, {"privacy": PRIVACY, "rounds": 3, "scheme": RowScheme, "compression": "top_k"}, "linear compression"),
        (RADIOS, {"privacy": {"clip_norm": 1}}, "require epsilon"),
        *[
            (BENCH, {"privacy": PRIVACY, "rounds": 3, "scheme": scheme}, "cannot protect the scheme")
            for scheme in ("ideal", "noma", "orthogonal", "majority_vote", BypassingScheme)
        ],
    ],
)
def test_connect_rejects_what_cannot_be_private(bench, keys, message):
    with pytest.raises(InputError, match=message), airsum.connect(bench, **keys):
        pass


@pytest.mark.parametrize(
    ("updates", "arguments", "message"),
    [
        (UPDATES, {"weights": [1, 2, 3, 4]}, "unequal weights"),
        ([{"weight": row, "count": np.array(0)} for row in UPDATES], {}, "count would be averaged exactly"),
        ([{"weight": row, "running_var": row} for row in UPDATES], {}, "running_var would be averaged exactly"),
        ([{"weight": row, "scale": row} for row in UPDATES], {"exact": "scale"}, "scale would be averaged exactly"),
    ],
)
def test_mean_rejects_values_that_would_bypass_the_noise(updates, arguments, message):
    with airsum.connect(BENCH, privacy=PRIVACY, rounds=1) as air, pytest.raises(InputError, match=message):
        air.mean(updates, **arguments)
    assert not air.rounds


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))}, "running statistics"),
        ({"model": CountingModel}, "changes the model's buffers"),
        ({"training": {"algorithm": "scaffold", "local_epochs": 1}}, "sample counts"),
        ({"rounds": None, "air_time_s": 1}, "privacy.rounds"),
    ],
)
def test_training_rejects_what_cannot_be_private_before_any_burst(keys, message, monkeypatch):
    monkeypatch.setattr("sim_backend.symbol.SymbolLink.send", None)
    with pytest.raises(InputError, match=message):
        airsum.run(EXPERIMENT | keys, bench=BENCH, privacy=PRIVACY)


def test_the_server_learns_no_sample_count_norm_or_training_score():
    server_inputs = []

    class ObservingAlgorithm(Algorithm):
        def server_step(self, mean, server):
            server_inputs.append((server.share, server.steps, server.relative_error))
            return mean

    training = {"algorithm": ObservingAlgorithm, "devices_per_round": 2, "local_epochs": 1, "batch_size": 2}
    for alpha, learning_rate in (0.3, 0.01), (100, 1):
        overrides = {"data.dirichlet_alpha": alpha, "training.learning_rate": learning_rate}
        result = airsum.run(
            EXPERIMENT | {"rounds": 1, "training": training, "privacy": PRIVACY}, bench=BENCH, **overrides
        )
    assert server_inputs[0] == server_inputs[1]
    assert not {"train_accuracy", "train_loss"} & set(result.table)
    assert {"nmse_db", "true_arriving_weight"} <= set(result.summary["simulation_only"])
    assert result.summary["metrics"]["nmse_db"]["label"] == "NMSE (simulation only)"


def test_the_manual_page_runs(run_manual_page):
    run_manual_page("docs/privacy.md")


def stop_after_round_2(record, progress):
    if record["round"] == 2:
        raise KeyboardInterrupt


def test_a_resumed_run_continues_its_budget_and_an_extension_cannot_exceed_it(tmp_path):
    experiment = EXPERIMENT | {"privacy": PRIVACY}
    with pytest.raises(KeyboardInterrupt):
        airsum.run(experiment, bench=BENCH, out=tmp_path, on_round=stop_after_round_2)
    for key, value in {"rounds": 8, "scheme.packing": "real", "scheme.tolerance_db": -1.5}.items():
        with pytest.raises(InputError, match=f"started with {key} = .* repeat its unsaved rounds unchanged"):
            airsum.run(out=tmp_path, resume=True, **{key: value})
    expected = airsum.run(experiment, bench=BENCH).table.epsilon.tolist()
    assert airsum.run(out=tmp_path, resume=True).table.epsilon.tolist() == expected
    extended = airsum.run(out=tmp_path, resume=True, rounds=10)
    assert extended.table.epsilon.tolist() == expected
    assert (extended.summary["epsilon"], extended.summary["is_budget_exhausted"]) == (expected[-1], True)
    with pytest.raises(InputError, match=r"privacy\.epsilon"):
        airsum.run(out=tmp_path, resume=True, **{"privacy.epsilon": 16})


def test_device_noise_counts_the_rounds_that_a_killed_run_did_not_save(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hil.results.run_writer.RunWriter.stop", lambda *_: None)  # A kill saves nothing.
        with pytest.raises(KeyboardInterrupt):
            airsum.run(
                EXPERIMENT,
                bench=BENCH,
                out=tmp_path,
                privacy=PRIVACY | {"noise": "device"},
                on_round=stop_after_round_2,
            )
    result = airsum.run(out=tmp_path, resume=True)
    assert result.summary["rounds"] == 2
    assert result.summary["final_loss"] is not None
    assert 7.999 < result.table.epsilon.iloc[-1] <= 8


def test_privacy_cannot_be_added_to_a_run_whose_settings_predate_it(tmp_path):
    airsum.run(EXPERIMENT, bench=BENCH, out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    del summary["experiment"]["privacy"]
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match="earlier rounds were not private"):
        airsum.run(out=tmp_path, resume=True, rounds=8, privacy=PRIVACY)
