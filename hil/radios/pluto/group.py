"""Opens all of a bench's Plutos concurrently, and silences them on every exit path."""

import atexit
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from hil.errors import AirsumError, BenchError
from hil.radios.pluto.library import load_libiio
from hil.radios.pluto.radio import Radio
from hil.radios.pluto.settings import PlutoSettings
from hil.radios.pluto.streams import PlutoReceiver, PlutoTransmitter
from hil.radios.pluto.watchdog import Watchdog

CLOSE_TIMEOUT_S = 30
"""Allows for several consecutive libiio timeouts on an unresponsive radio."""


def gather_results[T](futures: Iterable[Future[T]]) -> list[T]:
    """Wait for all `futures` and return their results, or raise the first error with a note that counts the others."""
    futures = list(futures)
    errors = [error for future in futures if (error := future.exception())]
    if len(errors) > 1:
        errors[0].add_note(f"{len(errors) - 1} more of the radios failed, and `airsum doctor` lists them all")
    return [future.result() for future in futures]


class RadioGroup:
    """A bench's radios. Call `claim`, `configure` and `start` in order; the first two return one future per radio."""

    def __init__(self, settings: PlutoSettings) -> None:
        load_libiio()
        self._watchdog = Watchdog()
        self.radios = [Radio(settings, roles) for roles in settings.radios]
        self._close_futures: dict[Radio, Future[None]] = {}

    def _submit_to_each[T](self, task: Callable[[Radio], T], radios: Sequence[Radio]) -> list[Future[T]]:
        return [radio.submit(partial(task, radio)) for radio in radios]

    def _claim_radio(self, radio: Radio) -> None:
        radio.claim()
        self._watchdog.watch(radio.uri)

    def claim(self) -> list[Future[None]]:
        return self._submit_to_each(self._claim_radio, self.radios)

    def configure(self) -> list[Future[None]]:
        return self._submit_to_each(Radio.configure, self.radios)

    def start(self) -> tuple[list[PlutoTransmitter], PlutoReceiver]:
        (receiver,) = gather_results(
            self._submit_to_each(Radio.open_receiver, [radio for radio in self.radios if radio.roles.receives])
        )
        transmitting_radios = [radio for radio in self.radios if radio.roles.transmitter_index is not None]
        return gather_results(self._submit_to_each(Radio.open_transmitter, transmitting_radios)), receiver

    def retune(self, carrier_hz: float) -> None:
        gather_results(self._submit_to_each(partial(Radio.retune, carrier_hz=carrier_hz), self.radios))

    def set_gains(self, settings: PlutoSettings) -> None:
        gather_results(self._submit_to_each(partial(Radio.set_gains, settings=settings), self.radios))

    def get_temperatures_c(self) -> list[float | None]:
        return [radio.temperature_c for radio in self.radios]

    def close(self) -> list[str]:
        """Silence every claimed radio, and return the names of those that were unreachable."""
        # An exception from a second Ctrl-C could leave a future's lock held, and so block a radio's thread.
        with _handle_signals(("SIGINT", "SIGTERM", "SIGHUP"), _ignore_signal, callable):
            for radio in self.radios:
                if radio not in self._close_futures:
                    self._close_futures[radio] = radio.submit(radio.close)
            completed = wait(self._close_futures.values(), CLOSE_TIMEOUT_S).done
            self._watchdog.terminate()
        return [
            radio.name for radio, future in self._close_futures.items() if future not in completed or future.exception()
        ]


def _raise_system_exit(signal_number: int, _: Any) -> NoReturn:
    raise SystemExit(128 + signal_number)


def _ignore_signal(*_: Any) -> None:
    """Unlike `SIG_IGN`, this also handles a signal that is already pending."""


@contextmanager
def _handle_signals(
    signal_names: Sequence[str], handler: Callable[[int, Any], Any], should_replace: Callable[[Any], bool]
) -> Iterator[None]:
    """Install `handler` for the duration of the block.

    It applies to each signal in `signal_names` that the system has and whose current handler satisfies
    `should_replace`. Only the main thread can set a handler, so on other threads this does nothing.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        signal_number for signal_number in signal.Signals if on_main_thread and signal_number.name in signal_names
    ]
    previous_handlers = {
        signal_number: signal.signal(signal_number, handler)
        for signal_number in signal_numbers
        if should_replace(signal.getsignal(signal_number))
    }
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            if signal.getsignal(signal_number) is handler and threading.current_thread() is threading.main_thread():
                signal.signal(signal_number, previous_handler)


@contextmanager
def open_group(settings: PlutoSettings) -> Iterator[RadioGroup]:
    """Yield the bench's radios, and silence them on exit, including on SIGTERM and SIGHUP."""
    # By default these signals terminate Python immediately. If this is not the main thread they still do, and the
    # watchdog silences the radios.
    with _handle_signals(
        ("SIGTERM", "SIGHUP"), _raise_system_exit, lambda previous_handler: previous_handler is signal.SIG_DFL
    ):
        group = RadioGroup(settings)
        atexit.register(group.close)  # For a script that calls `__enter__` but never `__exit__`.
        active_error: AirsumError | None = None
        try:
            yield group
        except AirsumError as error:
            active_error = error
            raise
        finally:
            unreachable_names = group.close()
            atexit.unregister(group.close)
            if unreachable_names:
                warning = (
                    f"{', '.join(unreachable_names)} may still be transmitting: unplug it, or run `airsum silence`"
                )
                if active_error is None:
                    raise BenchError(warning)
                active_error.add_note(warning)
