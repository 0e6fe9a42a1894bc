"""A survey as a simulated bench's channel."""

import numpy as np
import pytest

import airsum
from hil.bench.opening import open_link
from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.experiments.summation import sum_vectors
from hil.experiments.survey import take_survey
from hil.results.surveys import read_survey
from sim_backend.channel import ChannelModel
from tests.survey_formats import write_sweeps

STATES = [1, 2, 5, 6]
SURVEYED_BENCH = {
    "backend": "symbol",
    "devices": 2,
    "mirrors": {"count": 3},
    "distances_m": [1, 2],
    "noise_power": 1e-6,
}


@pytest.fixture(scope="module")
def survey_directory(tmp_path_factory):
    survey_directory = tmp_path_factory.mktemp("room")
    take_survey(SURVEYED_BENCH, survey_directory / "room.nc", 12, states=STATES)
    (survey_directory / "symbol.yaml").write_text("backend: symbol\ndevices: 6\nsurvey: room.nc\n")
    (survey_directory / "waveform.yaml").write_text(
        "backend: waveform\ndevices: 2\ncarrier_hz: 915e6\nclock: shared\nsurvey: room.nc\n"
    )
    return survey_directory


@pytest.fixture(scope="module")
def measured_gains(survey_directory):
    """(placements, transmitters, states), with unit mean power."""
    gains = read_survey(survey_directory / "room.nc").gains[:, 0].mean(axis=2)
    return gains / np.sqrt(np.mean(np.abs(gains) ** 2))


def find_sample_indices(gains, measured_gains):
    """Return the placement index and the transmitter index at which each device's gains were measured."""
    distances = np.linalg.norm(gains[:, None, None] - measured_gains, axis=-1).reshape(len(gains), -1)
    assert distances.min(axis=1).max() < 1e-3
    return [divmod(int(nearest), 2) for nearest in distances.argmin(axis=1)]


def test_devices_take_whole_placements_with_their_path_loss(survey_directory, measured_gains):
    sample_indices = find_sample_indices(
        ChannelModel(load_bench(survey_directory / "symbol.yaml"), 0).compute_gains(np.array(STATES)), measured_gains
    )
    placements, transmitters = zip(*sample_indices, strict=True)
    assert transmitters == (0, 1) * 3
    assert placements[::2] == placements[1::2]
    assert len(set(placements)) == 3


def test_placements_vary_with_the_seed_and_with_per_round_fading(survey_directory, measured_gains):
    static, per_round = (
        load_bench(survey_directory / "symbol.yaml"),
        load_bench(survey_directory / "symbol.yaml", {"fading": "per_round"}),
    )

    def get_first_placement(bench, seed, round_index):
        return find_sample_indices(
            ChannelModel(bench, seed).compute_gains(np.array(STATES), round_index), measured_gains
        )[0][0]

    assert {get_first_placement(static, seed, 1) for seed in range(100)} == set(range(12))
    assert len({get_first_placement(static, 0, index) for index in range(100)}) == 1
    assert {get_first_placement(per_round, 0, index) for index in range(100)} == set(range(12))


def test_distances_replace_the_measured_path_loss(survey_directory):
    bench = load_bench(
        survey_directory / "symbol.yaml", {"devices": 24, "distances_m": [10] * 24, "path_loss_exponent": 2}
    )
    assert np.mean(np.abs(ChannelModel(bench, 0).compute_gains(np.array(STATES))[1::2]) ** 2) == pytest.approx(
        0.01, rel=1e-3
    )


@pytest.mark.parametrize("backend", ["symbol", "waveform"])
def test_sum_uses_only_the_surveyed_states(survey_directory, backend):
    path = survey_directory / f"{backend}.yaml"
    with open_link(load_bench(path)) as link:
        assert list(link.info.states) == STATES
        rows = np.random.default_rng(0).standard_normal((link.info.devices, 2000))
    assert sum_vectors(rows, path).nmse_db < -10


def test_a_waveform_bench_sounds_the_measured_gains(survey_directory):
    bench = load_bench(survey_directory / "waveform.yaml")
    with open_link(bench) as link:
        actual = link.sound(np.array(STATES), 64).gains
    expected = ChannelModel(bench, 0).compute_gains(np.array(STATES))
    assert np.all(
        np.abs(np.vecdot(actual, expected)) / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1) > 0.98
    )


def test_resolved_settings_keep_their_gains_when_the_survey_grows(tmp_path):
    take_survey(SURVEYED_BENCH, tmp_path / "room.nc", 3)
    (tmp_path / "bench.yaml").write_text("backend: symbol\ndevices: 4\nsurvey: room.nc\n")
    bench = load_bench(tmp_path / "bench.yaml")
    original_gains = ChannelModel(bench, 0).compute_gains(np.arange(8))
    take_survey(SURVEYED_BENCH, tmp_path / "room.nc", 9)
    assert np.array_equal(ChannelModel(bench, 0).compute_gains(np.arange(8)), original_gains)
    assert (bench.survey_placements, load_bench(tmp_path / "bench.yaml").survey_placements) == (3, 9)


@pytest.mark.slow
@pytest.mark.parametrize("use_stored_settings", [True, False])
def test_resumed_run_identifies_its_survey_by_fingerprint(tmp_path, monkeypatch, use_stored_settings):
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)

    def run_experiment(name, rounds, out="run"):
        bench = {"backend": "symbol", "devices": 2, "survey": str(tmp_path / name)}
        is_resumed = use_stored_settings and (tmp_path / out).exists()
        settings = {"bench.survey": bench["survey"]} if is_resumed else {"bench": bench}
        return airsum.run(out=tmp_path / out, resume=True, rounds=rounds, evaluate_every=1, **settings).table

    gains = np.exp(1j * np.arange(16.0)).reshape(4, 4)
    for name in ("lab.npy", "moved.npy"):
        np.save(tmp_path / name, gains)
    run_experiment("lab.npy", 1)
    np.save(tmp_path / "lab.npy", gains[::-1])
    with pytest.raises(InputError, match="survey_fingerprint"):
        run_experiment("lab.npy", 2)
    assert run_experiment("moved.npy", 2).equals(run_experiment("moved.npy", 2, out="unbroken"))


def test_npy_file_can_be_used_as_a_channel(tmp_path):
    np.save(tmp_path / "lab.npy", np.exp(1j * np.arange(15.0)).reshape(5, 3) * 1e-4)
    (tmp_path / "bench.yaml").write_text("backend: symbol\ndevices: 5\nsurvey: lab.npy\n")
    bench = load_bench(tmp_path / "bench.yaml")
    assert bench.known_states == (0, 1, 2)
    assert np.sort_complex(ChannelModel(bench, 0).compute_gains(np.arange(3)).ravel()) == pytest.approx(
        np.sort_complex(np.exp(1j * np.arange(15.0)))
    )


def test_touchstone_files_can_be_used_as_a_channel_and_are_reloaded_on_change(tmp_path):
    gains, frequencies_hz = np.exp(1j * np.arange(45.0)).reshape(5, 3, 3), np.array([3.4e9, 3.5e9, 3.6e9])
    write_sweeps(tmp_path / "room", "touchstone_db.s2p", frequencies_hz, gains[:4])
    path = tmp_path / "bench.yaml"
    path.write_text("backend: symbol\ndevices: 4\nsurvey: room/rx_{placement}/{state}.s2p\nsurvey_trace: S21\n")
    with pytest.raises(InputError, match=r"3\.4e9, 3\.5e9, 3\.6e9 Hz; .* survey_carrier_hz"):
        load_bench(path)
    bench = load_bench(path, {"survey_carrier_hz": 3.5e9})
    actual = ChannelModel(bench, 0).compute_gains(np.arange(3))
    assert np.sort_complex(actual.ravel()) == pytest.approx(np.sort_complex(gains[:4, :, 1].ravel()))
    write_sweeps(tmp_path / "room", "touchstone_db.s2p", frequencies_hz, gains)
    assert ChannelModel(load_bench(bench.model_dump(mode="json")), 0).compute_gains(np.arange(3)) == pytest.approx(
        actual
    )
    assert load_bench(path, {"survey_carrier_hz": 3.5e9, "survey_placements": "all"}).survey_placements == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"survey": "other.nc"}, "other.nc: No such file"),
        ({"mirrors.count": 4}, "the survey has 3 mirrors"),
        ({"mirrors.model": "coupled"}, "leave out mirrors.model"),
        ({"rician_factor": 2}, "leave out mirrors.model and rician_factor"),
        ({"fading": "slow"}, "static or per_round"),
        ({"survey_placements": 13}, "holds 12 placements"),
        ({"survey_placements": 0}, "survey_placements: "),
        ({"survey_carrier_hz": "high"}, "survey_carrier_hz: "),
        ({"survey_trace": "S21"}, "no trace S21"),
        ({"survey": None, "survey_trace": "S21", "mirrors.count": 1}, "survey_trace: there is no survey"),
        ({"devices": 25}, "25 devices need as many samples, but it has 24"),
    ],
)
def test_settings_that_conflict_with_the_survey_are_rejected(survey_directory, overrides, message):
    with pytest.raises(InputError, match=message):
        ChannelModel(load_bench(survey_directory / "symbol.yaml", overrides), 0)
