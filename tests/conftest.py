import atexit
import gc
import os
import signal
from collections import Counter
from importlib.util import find_spec

import pytest
from hypothesis import settings

pytest_plugins = ["tests.loopback", "tests.manual", "tests.system_tools"]

# `make test` installs Flower in a separate directory, and runs its tests with that on PYTHONPATH.
collect_ignore = [] if find_spec("flwr") else ["package/test_flower.py", "package/test_flower_fleet.py"]

# Tests run in parallel, one per core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Flower sends telemetry and checks for updates by default.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

# A shell's background job ignores SIGINT, and so would the processes that the tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A full garbage collection scans the million objects of the imported libraries, which takes most of a second.
gc.set_threshold(*gc.get_threshold()[:2], 100)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Disable the garbage collector during collection, whose imports create only long-lived objects."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    """Collect garbage once. pytest would otherwise scan every object five times at exit."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton reports its frozen objects as leaks.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark tests that need system packages or run a manual page as slow, and put modules with many slow tests first.

    The quick modules then fill the end of a parallel run, so that the workers finish together.
    """
    for item in items:
        if item.get_closest_marker("needs") or "run_manual_page" in item.fixturenames:
            item.add_marker("slow")
    slow_test_counts = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow_test_counts[item.path])


@pytest.fixture
def skip_reports(monkeypatch):
    """Runs and sweeps in this process write no report, whose figures take seconds to draw."""
    monkeypatch.setattr("hil.reports.run.report.write_run_report", lambda *_: None)
    monkeypatch.setattr("hil.reports.sweep.write_sweep_report", lambda *_: None)


@pytest.fixture
def skip_automatic_reports(monkeypatch):
    """Like `skip_reports`, but `airsum report` still writes any page that is not a directory's own `report.html`."""
    from hil.reports import sweep
    from hil.reports.run import report
    from hil.results.runs import REPORT_FILE

    def wrap_writer(write_report):
        return lambda results, path, *runs: None if path.name == REPORT_FILE else write_report(results, path, *runs)

    monkeypatch.setattr(report, "write_run_report", wrap_writer(report.write_run_report))
    monkeypatch.setattr(sweep, "write_sweep_report", wrap_writer(sweep.write_sweep_report))
