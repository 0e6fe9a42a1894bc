""".ci/system-packages and the `needs` marker. PATH contains only stubs, so nothing is installed."""

import shutil
import subprocess
import sys

import pytest

from tests.system_tools import SYSTEM_PACKAGES


@pytest.fixture
def stub_directory(tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("bash", "env", "xargs", "echo"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path / "bin"


def run_with_stubs(command, stub_directory, **environment):
    environment["PATH"] = str(stub_directory)
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=stub_directory.parent)


def test_script_installs_and_lists_missing_packages(stub_directory):
    for name, body in {"apt-get": 'echo "$@" >> calls', "sudo": 'shift; "$@"', "true": "", "avrdude": ""}.items():
        (stub_directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (stub_directory / name).chmod(0o755)
    result = run_with_stubs(["bash", SYSTEM_PACKAGES], stub_directory)
    apt_arguments = (stub_directory.parent / "calls").read_text().splitlines()[-1].split()
    assert (result.returncode, apt_arguments[0]) == (0, "install")
    assert {"gcc-avr", "libsimavr-dev", "libiio0", "gnuradio"} <= set(apt_arguments) & set(result.stdout.split())
    assert "avrdude" not in apt_arguments


@pytest.mark.parametrize(("ci", "status"), [("", 0), ("true", 1)])
def test_script_lists_packages_that_it_cannot_install(stub_directory, ci, status):
    result = run_with_stubs(["bash", SYSTEM_PACKAGES], stub_directory, CI=ci)
    assert result.returncode == status
    assert "libsimavr-dev" in result.stderr


@pytest.mark.parametrize(("ci", "outcome"), [("", "1 passed, 1 skipped"), ("true", "1 passed, 1 error")])
def test_marker_skips_locally_and_fails_in_ci(stub_directory, ci, outcome):
    (stub_directory.parent / "test_two.py").write_text(
        "import pytest\n@pytest.mark.needs('avrdude')\ndef test_flash(): ...\ndef test_plain(): ...\n"
    )
    command = [sys.executable, "-m", "pytest", "-ra", "-p", "tests.system_tools"]
    root = str(SYSTEM_PACKAGES.parents[1])
    output = run_with_stubs(command, stub_directory, CI=ci, PYTHONPATH=root, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout
    assert outcome in output
    assert "test_flash needs the Debian packages: avrdude" in output
