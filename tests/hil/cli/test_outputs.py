"""No command overwrites an input or a stored result, for any value of its output option."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import hil.cli.commands
from hil.cli.main import build_app
from hil.errors import InputError

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "results"
COMMAND_DIRECTORY = Path(hil.cli.commands.__file__).parent
COMMANDS = {
    "report": "report run --out",
    "report of a sweep": "report sweep --out",
    "sum": "sum rows.npy --bench bench.yaml --out",
    "replay": "replay recording --out",
    "survey": "survey --bench bench.yaml --placements 1 --out",
    "independence": "independence gains.npy --report",
    "run": "run --bench bench.yaml --set rounds=1 --out",
    "sweep": "sweep sweep.yaml --out",
    "record": "sum rows.npy --bench radios.yaml --out new.npy --record",
}


def run_airsum(*fragments):
    build_app()([argument for fragment in fragments for argument in str(fragment).split()], standalone_mode=False)


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.fixture(autouse=True)
def _input_and_result_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "sweep", "recording"):
        shutil.copytree(FIXTURE_DIRECTORY / f"{name}-format-1", name)
    shutil.copy(FIXTURE_DIRECTORY / "surveys" / "version-1.nc", "room.nc")
    rng = np.random.default_rng(0)
    np.save("rows.npy", rng.normal(size=(2, 50)))
    np.save("weights.npy", rng.normal(size=50))
    np.save("gains.npy", rng.normal(size=(40, 2, 2)) @ [1, 1j])
    Path("gains.csv").write_text("placement,state,real,imag\n0,0,1,0\n")
    Path("bench.yaml").write_text("{backend: symbol, devices: 2, mirrors: {count: 1}}")
    Path("radios.yaml").write_text("{backend: waveform, devices: 2, carrier_hz: 915e6}")
    Path("sweep.yaml").write_text("{task: sum, bench: bench.yaml}")
    Path("notes.html").write_text("<!doctype html><title>My notes</title>")
    Path("link.npy").symlink_to("rows.npy")
    os.link("run/model.pt", "twin.html")


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_output_path_of_a_stored_file_is_rejected_without_changes(command):
    original_files = read_all_files()
    directories = [Path("recording")] if "--record" in command else [Path("run"), Path("sweep")]
    for path in [*original_files, *directories]:
        with pytest.raises(InputError):
            run_airsum(command, path)
    assert read_all_files() == original_files


@pytest.mark.parametrize("command", ["report", "sum", "survey"])
def test_file_names_in_a_results_directory_are_reserved(command):
    Path("run/rounds.jsonl").write_bytes(b"")
    Path("sweep/results.nc").unlink()
    for path in ("run/rounds.jsonl", "run/checkpoint.previous.pt", "sweep/results.nc"):
        with pytest.raises(InputError, match="belongs to the results"):
            run_airsum(COMMANDS[command], path)


@pytest.mark.parametrize(("command", "name"), [("report", "a.html"), ("sum", "a.npy"), ("replay", "a.npy")])
def test_command_overwrites_an_output_of_the_same_type(command, name, monkeypatch):
    monkeypatch.setattr("hil.reports.run.report.build_run_sections", lambda _: [])
    Path(name).touch()
    run_airsum(COMMANDS[command], name)
    first_stat = Path(name).stat()
    run_airsum(COMMANDS[command], name)
    assert first_stat.st_size == Path(name).stat().st_size > 0
    assert first_stat.st_ino != Path(name).stat().st_ino


def test_sum_describes_the_contents_of_its_output(capsys):
    np.save("rows.npy", np.eye(3).repeat(100, axis=1))
    command = "sum rows.npy --bench bench.yaml --out sum.npy --set bench.devices=3 --set bench.noise_power=1e-12"
    far_device_option = "--set bench.distances_m=[1,1e5,1]"
    run_airsum(command, far_device_option, "--set scheme.kind=truncated_inversion --set scheme.threshold=1e-6")
    stdout = capsys.readouterr().out
    assert "an estimate of the sum of all 3 rows" in stdout
    assert "Missing: row 1. The other 2 count 1.50 times" in stdout
    np.testing.assert_allclose(np.diff(np.load("sum.npy")[::100]), [-1.5, 1.5], atol=0.01)

    run_airsum(command, far_device_option, "--set bench.channel_knowledge=perfect")
    assert "Weak: row 1 (weight 0." in capsys.readouterr().out
    run_airsum(command, "--set scheme.kind=majority_vote")
    assert "holds no sum, but 3 times the majority vote" in capsys.readouterr().out


def test_run_reports_missing_devices_in_the_first_round(capsys):
    lossy_options = "--set bench.distances_m=[1,1e5] --set scheme.kind=truncated_inversion --set scheme.threshold=0.1"
    run_airsum("run --bench bench.yaml --out new --set rounds=3", lossy_options)
    assert capsys.readouterr().out.startswith("round 1: Missing: device 1.")
    assert "on average over the run. Missing: device 1." in Path("new/report.html").read_text()


def test_help_shows_flags_without_an_argument_and_has_no_backticks(capsys):
    for command in ("", "mirror flash", *(path.stem for path in COMMAND_DIRECTORY.glob("[a-z]*.py"))):
        run_airsum(command, "--help")
    help_text = capsys.readouterr().out
    assert "--resume " in help_text
    assert "<bool>" not in help_text
    assert "`" not in help_text
