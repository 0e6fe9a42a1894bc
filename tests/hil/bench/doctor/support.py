"""Running the bench commands quickly. A test module activates the fixture by importing it."""

import pytest
from typer.testing import CliRunner

from hil.bench.doctor.runner import diagnose_bench
from hil.cli.main import build_app


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch):
    """Shorten the measurements, and accept any sample rate, which depends on the load for an emulator in lock-step."""
    monkeypatch.setattr("hil.bench.doctor.runner.MONITOR_DURATION_S", 0.5)
    monkeypatch.setattr("hil.bench.doctor.throughput.DURATION_S", 0.25)
    monkeypatch.setattr("hil.bench.doctor.throughput.MIN_RATE_FRACTION", 0)


@pytest.fixture
def full_throughput_check(short_measurements, monkeypatch):
    """Stream long enough to drain a transmit queue, for tests of the throughput check."""
    monkeypatch.setattr("hil.bench.doctor.throughput.DURATION_S", 1.0)


def diagnose_until_check(bench, last_check):
    """Return the results of `diagnose_bench`, which is interrupted after the first result of `last_check`."""
    results = []

    def collect_result(result):
        results.append(result)
        if result.check == last_check:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        diagnose_bench(bench, collect_result)
    return results


def invoke_cli(*arguments, expected_exit_code=0):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result.stdout
