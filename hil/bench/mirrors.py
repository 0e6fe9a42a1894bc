"""The `mirrors:` section of a hardware bench file."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from hil.errors import InputError
from hil.settings import FilePath, Settings, import_object
from hil.settings.imports import get_signature
from mirror_controller import BoardMismatchError, MirrorBank, MirrorError, SerialBank, StateLostError
from mirror_controller.bank import DEFAULT_SETTLE_S, MAX_MIRRORS, MAX_SETTLE_S, Wiring
from mirror_controller.protocol import validate_board_id

RESET_TIMEOUT_S = 5.0
"""The timeout for restoring mask 0 on closing, in addition to `settle_s`. A custom driver may have no timeout."""

_logger = logging.getLogger(__name__)


class MirrorSettings(Settings):
    """The mirror board on a serial `port`, or a custom `driver`."""

    count: int = Field(ge=0, le=MAX_MIRRORS)
    """With 0 the bench has one state, and a board that `port` or `driver` names is held at mask 0."""
    port: str | None = Field(None, min_length=1)  # No default: opening a guessed port could reset another device.
    board_id: str | None = None
    settle_s: float = Field(DEFAULT_SETTLE_S, ge=0, le=MAX_SETTLE_S)
    inverted: tuple[StrictInt, ...] = ()
    driver: str | None = None
    """A `MirrorBank` as `module:Class`, called with `options` and with `port` if there is one."""
    options: dict[str, Any] = Field(default_factory=dict)
    folder: FilePath = Field(Path(), validate_default=True)
    """The directory that contains the driver's module, unless the module is installed."""

    @field_validator("board_id")
    @classmethod
    def _validate_board_id(cls, board_id: str | None) -> str | None:
        return None if board_id is None else validate_board_id(board_id)

    @model_validator(mode="after")
    def _validate_driver_keys(self) -> Self:
        Wiring(self.count or MAX_MIRRORS, self.inverted, self.settle_s)
        if self.driver is None:
            if self.port is None and self.count:
                raise ValueError("set port, such as /dev/ttyUSB0, or set driver to a custom module:Class")
            if self.options:
                raise ValueError("options requires a custom driver; set `driver: module:Class`")
        elif ":" not in self.driver:
            raise ValueError(f"driver is {self.driver}; write it as module:Class")
        elif self.board_id is not None:
            raise ValueError("board_id is for the airsum board; pass what your driver needs under options")
        return self

    @property
    def _wired_count(self) -> int:
        """The number of outputs to drive. With a `count` of 0, mask 0 must still set the inverted outputs."""
        return self.count or max(self.inverted, default=0) + 1

    @contextmanager
    def open_for_run(self) -> Iterator[MirrorBank | None]:
        """Connect, and restore mask 0 on exit. With a `count` of 0, apply mask 0 at once and yield None."""
        if self.port is None and self.driver is None:
            yield None
            return
        with self.open() as bank:
            if not self.count:
                _apply_zero_mask(bank)
                yield None
                return
            try:
                yield bank
            finally:
                _reset_bank(bank, RESET_TIMEOUT_S + self.settle_s)

    def open(self) -> AbstractContextManager[MirrorBank]:
        """Connect without changing the mirror state. The bank has `count` mirrors, and `apply` waits `settle_s`."""
        if self.driver is not None:
            return self._open_custom_driver(self.driver)
        assert self.port is not None
        return SerialBank(
            self.port, count=self._wired_count, board_id=self.board_id, settle_s=self.settle_s, inverted=self.inverted
        )

    @contextmanager
    def _open_custom_driver(self, driver_name: str) -> Iterator[MirrorBank]:
        factory = import_object(driver_name, self.folder)
        arguments = ({} if self.port is None else {"port": self.port}) | self.options
        try:
            get_signature(factory).bind(**arguments)
        except TypeError as error:
            raise InputError(f"mirrors.options do not match the signature of {driver_name}: {error}") from None
        with ExitStack() as stack:
            with _translate_os_errors(driver_name):
                bank = factory(**arguments)
                if isinstance(bank, AbstractContextManager):
                    context_value = stack.enter_context(bank)
                    bank = bank if context_value is None else context_value
                elif hasattr(bank, "close"):
                    stack.callback(bank.close)
            if not isinstance(bank, MirrorBank):
                raise InputError(
                    f"mirrors.driver: {driver_name} is not a MirrorBank; it needs mirror_count and apply(mask)"
                )
            if bank.mirror_count < self._wired_count:
                raise BoardMismatchError(
                    f"{driver_name} drives {bank.mirror_count} mirrors but the bench file expects {self._wired_count}; "
                    "correct mirrors.count or check which board is plugged in"
                )
            yield _CustomBankAdapter(driver_name, bank, Wiring(self._wired_count, self.inverted, self.settle_s))


def _apply_zero_mask(bank: MirrorBank) -> None:
    try:
        bank.apply(0)
    except StateLostError:  # It concerns the previous mask, on which no measurement depends.
        bank.apply(0)


def _reset_bank(bank: MirrorBank, timeout_s: float) -> None:
    """Apply mask 0. A failure only logs a warning, so that it replaces neither a run's results nor its error."""
    is_reset = threading.Event()

    def apply_mask() -> None:
        with suppress(MirrorError):
            _apply_zero_mask(bank)
            is_reset.set()

    thread = threading.Thread(target=apply_mask, name="airsum-mirror-reset", daemon=True)
    thread.start()
    thread.join(timeout_s)
    if not is_reset.is_set():
        _logger.warning("the mirrors did not return to mask 0; check their board before a run without `mirrors`")


@contextmanager
def _translate_os_errors(driver_name: str) -> Iterator[None]:
    """Re-raise an `OSError` as a `MirrorError` that names the driver."""
    try:
        yield
    except OSError as error:
        raise MirrorError(f"{driver_name}: {error}") from error


class _CustomBankAdapter:
    """Adapter that applies the bench file's `count`, `inverted` and `settle_s` to a custom driver."""

    def __init__(self, driver_name: str, bank: MirrorBank, wiring: Wiring) -> None:
        self.mirror_count = wiring.mirror_count
        self._driver_name, self._bank, self._wiring = driver_name, bank, wiring
        if read_pins := getattr(bank, "read_mask", None):
            self.read_mask = lambda: wiring.to_mask(read_pins())

    def apply(self, mask: int) -> None:
        with _translate_os_errors(self._driver_name):
            self._bank.apply(self._wiring.to_pins(mask))
        time.sleep(self._wiring.settle_s)
