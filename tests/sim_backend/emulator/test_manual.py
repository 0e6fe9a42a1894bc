"""The examples in docs/emulator.md."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from hil.results.runs import read_run
from sim_backend.emulator.cli import app
from tests.hil.bench.doctor.support import invoke_cli, short_measurements  # noqa: F401
from tests.manual import read_code_blocks

pytestmark = pytest.mark.needs("libiio0")

MANUAL_PAGE = (Path(__file__).parents[3] / "docs" / "emulator.md").read_text()


def extract_code_blocks(language):
    return [text for _, text in read_code_blocks("docs/emulator.md", language)]


@pytest.mark.needs("gcc", "libsimavr-dev")
@pytest.mark.usefixtures("skip_reports")
def test_shell_example_trains_and_control_commands_succeed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    init, serve, wait, doctor, run, _ = extract_code_blocks("sh")[0].splitlines()
    invoke_cli(*shlex.split(init)[1:])
    program, *argv, _ = shlex.split(serve)
    with subprocess.Popen([Path(sys.executable).with_name(program), *argv]) as emulator:
        try:
            subprocess.run(wait, shell=True, check=True, timeout=120)
            assert "This bench can sum" in invoke_cli(*shlex.split(doctor)[1:])
            invoke_cli(*shlex.split(run)[1:])
            control_commands = re.findall(r"^\| `airsum-emulate (.*?)( \[N\])?`", MANUAL_PAGE, re.MULTILINE)
            assert [CliRunner().invoke(app, command).exit_code for command, _ in control_commands] == [0] * 6
        finally:
            emulator.terminate()
    assert emulator.returncode == 0
    assert read_run("runs/emulated").summary["level"] == "emulated"


def test_pytest_example_passes(tmp_path):
    (tmp_path / "test_my_pluto.py").write_text(extract_code_blocks("python")[0])
    assert "1 passed" in subprocess.check_output([sys.executable, "-m", "pytest"], cwd=tmp_path, text=True)


def test_python_example_passes():
    exec(extract_code_blocks("python")[1], {})  # The example has its own assertions.
