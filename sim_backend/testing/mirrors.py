"""Pytest options and fixtures for mirror banks. Every pytest run loads this module, so it imports airsum lazily."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from mirror_controller import MirrorBank
    from sim_backend.mirror_board import SimulatedBoard


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("airsum")
    group.addoption("--airsum-mirror-port", metavar="PORT", help="test the mirror board on this serial port")
    group.addoption("--airsum-mirror-bench", metavar="FILE", help="test the mirrors that this bench file names")


@pytest.fixture
def airsum_simulated_board() -> Iterator[SimulatedBoard]:
    """The firmware under simavr, with sixteen mirrors."""
    from sim_backend.mirror_board import SimulatedBoard

    with SimulatedBoard() as board:
        yield board


@pytest.fixture
def airsum_connected_bank(pytestconfig: pytest.Config) -> Iterator[MirrorBank]:
    """The bank named on the command line. The test is skipped if none is."""
    from hil.bench.mirrors import MirrorSettings
    from hil.settings import Source, parse_settings, read_yaml
    from mirror_controller import SerialBank

    if port := pytestconfig.getoption("--airsum-mirror-port"):
        with SerialBank(port) as board:
            yield board
    elif bench_path := pytestconfig.getoption("--airsum-mirror-bench"):
        section = read_yaml(Path(bench_path)).get("mirrors")
        with parse_settings(
            MirrorSettings, section, Source.from_path(Path(bench_path)), key_prefix="mirrors"
        ).open() as bank:
            yield bank
    else:
        pytest.skip("needs mirrors: give --airsum-mirror-port or --airsum-mirror-bench")
