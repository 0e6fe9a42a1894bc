"""`@pytest.mark.needs("debian-package", ...)`: without them a test is skipped and listed, or fails when CI=true."""

import os
import subprocess
from functools import cache
from pathlib import Path

import pytest

SYSTEM_PACKAGES = Path(__file__).parents[1] / ".ci" / "system-packages"


@cache
def list_missing_packages():
    listing = subprocess.run(["bash", SYSTEM_PACKAGES, "--missing"], capture_output=True, text=True, check=True)
    return set(listing.stdout.split())


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*packages): Debian packages from the list in .ci/system-packages")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    required_packages = {package for marker in item.iter_markers("needs") for package in marker.args}
    for package in required_packages:
        if f" check_package {package} " not in SYSTEM_PACKAGES.read_text():
            pytest.fail(f"add {package} to the list in .ci/system-packages", pytrace=False)
    if required_packages and (missing_packages := required_packages & list_missing_packages()):
        reason = f"{item.nodeid} needs the Debian packages: {' '.join(sorted(missing_packages))}"
        if os.environ.get("CI") == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
