"""Pytest options and fixtures for radios. Every pytest run loads this module, so it imports airsum lazily."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from sim_backend.emulator.emulator import Emulator


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("airsum").addoption(
        "--airsum-bench", metavar="FILE", help="run the radio contract on this bench file's radios, which will transmit"
    )


@pytest.fixture
def airsum_emulate() -> Iterator[Callable[..., Emulator]]:
    """A factory of lock-step emulators from a waveform bench's keys: `airsum_emulate(devices=3, clock="tcxo")`."""
    from sim_backend.emulator.emulator import Emulator

    with ExitStack() as stack:

        def start_emulator(
            *, seed: int = 0, lock_step: bool = True, shared_receiver: bool = False, **overrides: Any
        ) -> Emulator:
            bench = {"devices": 2, "carrier_hz": 915e6} | overrides
            return stack.enter_context(Emulator(bench, seed=seed, lock_step=lock_step, shared_receiver=shared_receiver))

        yield start_emulator


@pytest.fixture
def airsum_pluto_uri(airsum_emulate: Callable[..., Emulator]) -> str:
    """The URI of one emulated Pluto that receives its own transmission, for `adi.Pluto`."""
    return airsum_emulate(devices=1, shared_receiver=True).receiver.uri
