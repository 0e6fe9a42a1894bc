"""`--record` and `airsum replay`, on the waveform bench."""

import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import sigmf
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.cli.main import build_app
from hil.errors import BenchError, InputError
from hil.experiments.replay import replay
from hil.experiments.run import run
from hil.experiments.summation import sum_vectors
from hil.learning.federation import Federation
from hil.phy.waveform import frame
from hil.results.recordings.directory import list_recordings
from tests.manual import read_code_blocks

BENCH = {"backend": "waveform", "devices": 3, "carrier_hz": 915e6, "clock": "shared", "mirrors": {"count": 2}}
NO_MIRROR_BENCH = BENCH | {"mirrors": {"count": 0}}
ROWS = np.random.default_rng(0).normal(3, 40, (3, 6000))
UNSTABLE_CLOCK_BENCH = NO_MIRROR_BENCH | {"clock": "stock_bad", "carrier_hz": 2.4e9}
FORMAT_1_RECORDING = Path(__file__).parents[1] / "results" / "recording-format-1"


def run_cli(*argv):
    build_app()([str(argument) for argument in argv], standalone_mode=False)


def list_statuses(recording_directory):
    return [(entry.round, entry.outcome) for entry in list_recordings(recording_directory)]


def load_valid_sigmf(path):
    with warnings.catch_warnings(action="error"):  # The library only warns of an extension that is not declared.
        recording = sigmf.fromfile(path)
        recording.validate()
    return recording


@pytest.fixture(scope="module")
def recorded_sum(tmp_path_factory):
    recording_directory = tmp_path_factory.mktemp("recorded")
    return recording_directory, sum_vectors(ROWS, BENCH, record=recording_directory)


@pytest.fixture
def metadata_path(tmp_path):
    """The path of the metadata file in a copy of the format 1 recording."""
    return list_recordings(Path(shutil.copytree(FORMAT_1_RECORDING, tmp_path / "copy")))[0].path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "overrides"),
    [
        (np.float64, {}),
        (np.float32, {"scheme.packing": "iq"}),
        (np.int16, {"scheme.kind": "tdma"}),
        (np.float64, {"scheme.kind": "truncated_inversion", "bench.transmitters": 2, "bench.clock": "stock"}),
        (np.float64, {"bench.faults": [{"kind": "slip", "radio": 1, "every_s": 0.7}]}),
        (np.float64, {"bench.faults": [{"kind": "interferer", "power_db": 10, "every_s": 0.0053}]}),
    ],
)
def test_replay_writes_a_file_identical_to_that_of_sum(dtype, overrides, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS.astype(dtype))
    Path("bench.yaml").write_text(yaml.safe_dump(BENCH))
    set_options = [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
    run_cli("sum", "rows.npy", "--bench", "bench.yaml", "--out", "sum.npy", "--record", "recordings", *set_options)
    run_cli("replay", "recordings", "--out", "again.npy")
    assert Path("again.npy").read_bytes() == Path("sum.npy").read_bytes()
    assert "the same values" in capsys.readouterr().out


def test_a_recording_is_valid_sigmf_with_correct_annotations(recorded_sum):
    recording_directory, result = recorded_sum
    [entry] = list_recordings(recording_directory)
    recording = load_valid_sigmf(entry.path)
    samples, spans = recording.read_samples(), recording.get_annotations()
    phases = [span for span in spans if "airsum:mirror_state" in span]
    assert [span["airsum:mirror_state"] for span in phases] == result.metrics["states"]
    assert {span["airsum:round"] for span in phases} == {1}
    assert sum(span["core:sample_count"] for span in phases) == len(samples)
    assert (recording.get_global_field("core:sample_rate"), recording.get_captures()[0]["core:frequency"]) == (
        1e6,
        915e6,
    )
    assert "simulated" in recording.get_global_field("core:description")


def test_data_annotations_have_no_power_for_a_zero_payload(tmp_path):
    sum_vectors(np.zeros((3, 3000)), NO_MIRROR_BENCH, record=tmp_path)
    recording = load_valid_sigmf(list_recordings(tmp_path)[0].path)
    powers = {"pilots": [], "data": []}
    for span in recording.get_annotations()[1:]:
        samples = recording.read_samples(span["core:sample_start"], span["core:sample_count"])
        powers[span["core:label"]].append(np.median(np.abs(samples) ** 2))
    assert len(powers["pilots"]) == 2 * len(frame.PILOT_SYMBOLS)
    assert min(powers["pilots"]) > 100 * max(powers["data"])


def test_recording_metadata_does_not_contain_the_rows(recorded_sum, tmp_path):
    [entry] = list_recordings(recorded_sum[0])
    airsum_fields = {
        key: value for key, value in json.loads(entry.path.read_text())["global"].items() if "airsum:" in key
    }
    assert len(json.dumps(airsum_fields)) < ROWS.shape[1]


@pytest.mark.slow
@pytest.mark.usefixtures("skip_reports")
def test_a_run_replays_the_update_of_each_round_within_the_size_limit(tmp_path, monkeypatch):
    applied_updates, apply = [], Federation.apply
    monkeypatch.setattr(
        Federation,
        "apply",
        lambda self, *arguments: (applied_updates.append(arguments[0].copy()), apply(self, *arguments)),
    )
    run(
        bench=NO_MIRROR_BENCH,
        out=tmp_path,
        overrides={"rounds": 3, "scheme.objective": "mse", "scheme.packing": "real"},
        record=True,
        record_limit_mb=4,
    )
    run(out=tmp_path, overrides={"rounds": 4}, resume=True, record=True, record_limit_mb=4)
    assert list_statuses(tmp_path / "recordings") == [(3, "used"), (4, "used")]
    assert sum(path.stat().st_size for path in (tmp_path / "recordings").iterdir()) <= 4e6
    assert np.array_equal(replay(tmp_path, 3).values, applied_updates[2])
    assert np.array_equal(replay(tmp_path).values, applied_updates[3])
    with pytest.raises(InputError, match="no burst of round 1"):
        replay(tmp_path, 1)


def test_a_failed_sum_records_its_rejected_bursts_and_the_last_samples(tmp_path, capsys):
    with pytest.raises(BenchError, match="drifts by") as failure:
        sum_vectors(ROWS, UNSTABLE_CLOCK_BENCH, overrides={"scheme.packing": "iq"}, record=tmp_path)
    assert str(tmp_path) in failure.value.__notes__[0]
    assert list_statuses(tmp_path)[-2:] == [(1, "spoiled"), (1, "failure")]
    assert (1, "used") not in list_statuses(tmp_path)
    for entry in list_recordings(tmp_path):
        load_valid_sigmf(entry.path)
    last_burst = replay(tmp_path)
    assert last_burst.matches_recording
    assert "drifts by" in last_burst.metadata.fault
    run_cli("replay", list_recordings(tmp_path)[0].path, "--out", tmp_path / "sum.npy")
    assert "This burst was not used" in capsys.readouterr().out


@pytest.mark.slow
def test_a_round_replays_its_best_attempt_rather_than_its_last(tmp_path, monkeypatch):
    applied_updates, apply, errors = [], Federation.apply, iter([0.3, 0.1, 0.5, 0.4, 0.2])
    monkeypatch.setattr(
        Federation,
        "apply",
        lambda self, *arguments: (applied_updates.append(arguments[0].copy()), apply(self, *arguments)),
    )
    monkeypatch.setattr("hil.schemes.quality.sum_error._estimate_noise_powers", lambda *_: (next(errors) / 3, 1.0, 0.0))
    overrides = {"rounds": 1, "model": "cnn", "data.test_samples": 10}
    assert run(bench=NO_MIRROR_BENCH, out=tmp_path, overrides=overrides, record=True).rounds[0]["resends"] == 4
    assert list_statuses(tmp_path / "recordings") == [(1, "spoiled")] * 4 + [(1, "used")]
    first_frames = [replay(entry.path).manifest.frame_numbers[0] for entry in list_recordings(tmp_path / "recordings")]
    assert sorted(first_frames)[1] == first_frames[-1]
    assert np.array_equal(replay(tmp_path, 1).values, applied_updates[0])


def test_a_failed_acquisition_records_the_received_samples(tmp_path):
    faults = [{"kind": "dead_antenna", "radio": radio} for radio in range(NO_MIRROR_BENCH["devices"])]
    with pytest.raises(BenchError, match="cannot hear any transmitter"):
        sum_vectors(ROWS, NO_MIRROR_BENCH | {"faults": faults}, record=tmp_path)
    [entry] = list_recordings(tmp_path)
    assert "cannot hear any transmitter" in load_valid_sigmf(entry.path).get_global_field("airsum:fault")
    with pytest.raises(InputError, match="holds no burst"):
        replay(tmp_path)


def test_a_non_analog_burst_replays_as_symbols(tmp_path, capsys):
    result = sum_vectors(ROWS, NO_MIRROR_BENCH, overrides={"scheme.kind": "majority_vote"}, record=tmp_path)
    run_cli("replay", tmp_path, "--out", tmp_path / "symbols.npy")
    assert "no sum" in capsys.readouterr().out
    energies = np.abs(np.load(tmp_path / "symbols.npy")[0]) ** 2
    assert ((energies[0::2] - energies[1::2]) * result.values >= 0).all()


def test_recording_does_not_change_the_sum(recorded_sum):
    assert np.array_equal(sum_vectors(ROWS, BENCH).values, recorded_sum[1].values)


def test_invalid_recording_options_are_rejected(recorded_sum, tmp_path):
    with pytest.raises(InputError, match="already holds recordings"):
        sum_vectors(ROWS, BENCH, record=recorded_sum[0])
    with pytest.raises(InputError, match="the symbol bench has no samples"):
        sum_vectors(ROWS, record=tmp_path / "none")
    assert not (tmp_path / "none").exists()
    with pytest.raises(InputError, match=r"takes 0\.098\d MB, but --record-limit is 0\.05"):
        sum_vectors(ROWS, NO_MIRROR_BENCH, record=tmp_path, record_limit_mb=0.05)


def test_a_format_1_recording_replays_its_sum():
    result = replay(FORMAT_1_RECORDING)
    assert result.matches_recording
    assert result.values == pytest.approx(np.arange(100) * 6, abs=10)  # Sum of k * arange(100), for k = 1, 2, 3.


def test_either_file_or_their_stem_names_a_recording(metadata_path):
    for path in (metadata_path, metadata_path.with_suffix(".sigmf-data"), metadata_path.with_suffix("")):
        assert replay(path).matches_recording


def test_modified_samples_fail_the_checksum_or_the_excerpt_comparison(metadata_path):
    data = metadata_path.with_suffix(".sigmf-data")
    np.roll(np.fromfile(data, np.complex64), 1).tofile(data)
    with pytest.raises(InputError, match="checksum"):
        replay(metadata_path)
    metadata = json.loads(metadata_path.read_text())
    del metadata["global"]["core:sha512"]
    metadata_path.write_text(json.dumps(metadata))
    assert not replay(metadata_path).matches_recording


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not SigMF"),
        ("[" * 100_000, "not SigMF"),
        ('{"global": {"core:datatype": "cf32_le"}}', "not written by airsum"),
        ('{"global": {"airsum:format_version": 4}}', "upgrade airsum"),
    ],
    ids=["empty", "nested", "foreign", "newer"],
)
def test_unsupported_metadata_files_are_rejected(metadata_path, text, message):
    metadata_path.write_text(text)
    with pytest.raises(InputError, match=message):
        replay(metadata_path)


@pytest.mark.slow
def test_replay_never_overwrites_a_recording_and_strips_control_characters(metadata_path, tmp_path):
    with pytest.raises(InputError, match="is not a sum that airsum wrote, so it is left as it is"):
        run_cli("replay", metadata_path.parent, "--out", metadata_path.with_suffix(".sigmf-data"))
    metadata_path.write_text(
        metadata_path.read_text().replace('"airsum:fault": null', r'"airsum:fault": "\u001b[2Jgone"')
    )
    command = [Path(sys.executable).with_name("airsum"), "replay", metadata_path, "--out", tmp_path / "sum.npy"]
    assert subprocess.run(command, capture_output=True, check=True).stdout.endswith(b"not used: [2Jgone\n")


ARBITRARY_JSON = st.recursive(
    st.sampled_from([None, True, "real", "iq", -1, 0, 1, 2, 17, 10**12, 10**30, 0.5, 1e308, float("nan"), {}]),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.slow
@settings(max_examples=200)
@given(data=st.data())
def test_corrupt_metadata_gives_a_finite_result_or_an_input_error(data, tmp_path_factory):
    entries = list_recordings(
        Path(shutil.copytree(FORMAT_1_RECORDING, tmp_path_factory.getbasetemp() / "corrupt", dirs_exist_ok=True))
    )
    metadata = json.loads(entries[0].path.read_text())
    airsum_fields = metadata["global"]
    section = data.draw(
        st.sampled_from(
            [
                airsum_fields["airsum:manifest"],
                airsum_fields,
                airsum_fields["airsum:scaling"],
                airsum_fields["airsum:total"],
            ]
        )
    )
    section[data.draw(st.sampled_from(sorted(section)))] = data.draw(ARBITRARY_JSON)
    entries[0].path.write_text(json.dumps(metadata))
    try:
        values = replay(entries[0].path).values
    except InputError as error:
        values, message = 0, str(error)
        assert "00001-round-1-used" in message
    assert np.isfinite(values).all()


def test_the_manual_example_reproduces_its_sum(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, block in read_code_blocks("docs/gnuradio.md", "python", "sh"):
        if language == "python":
            exec(block, {})
        else:
            for line in block.splitlines():
                run_cli(*line.split()[1:])
    assert Path("again.npy").read_bytes() == Path("sum.npy").read_bytes()
