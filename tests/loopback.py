"""Restricts the suite, and every process that it starts, to loopback addresses.

The one exception is the radios in the file that a user passes as `--airsum-bench`.
"""

import os
import sys
from pathlib import Path

import pytest

GUARD_DIRECTORY = str(Path(__file__).with_name("guard"))
sys.path.append(GUARD_DIRECTORY)

import loopback_guard  # noqa: E402

loopback_guard.install()


def read_allowed_uris(bench_file):
    scalars = loopback_guard.parse_yaml_scalars(Path(bench_file).read_bytes()) if bench_file else []
    return [scalar for scalar in scalars if scalar.startswith(loopback_guard.RADIO_SCHEMES)]


def pytest_configure(config):
    os.environ[loopback_guard.ALLOWED_URIS_VARIABLE] = "\n".join(
        read_allowed_uris(config.getoption("airsum_bench", None))
    )
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [GUARD_DIRECTORY, os.environ.get("PYTHONPATH")]))


@pytest.fixture(autouse=True)
def loopback_violations():
    """The guard's violations. Any that remain at teardown fail the test, even if the exception was suppressed."""
    yield loopback_guard.violations
    violations_at_teardown = loopback_guard.violations.copy()
    loopback_guard.violations.clear()
    assert not violations_at_teardown, f"the test attempted non-loopback access: {violations_at_teardown}"
