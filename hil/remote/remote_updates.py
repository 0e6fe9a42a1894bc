"""The server's view of rows that stay on the devices: their shape and power, but not their values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from hil.arrays import Floats, Ints, Numbers
from hil.errors import InputError


@dataclass(frozen=True)
class RemoteRows:
    """`Updates` whose values cannot be read."""

    senders: Ints
    length: int

    def _reject_read(self) -> NoReturn:
        raise InputError("this requires the devices' updates, which the server of a remote bench never receives")

    def mix(self, weights: Numbers) -> Numbers:
        self._reject_read()

    mix_on_device = mix

    def means(self) -> Floats:
        self._reject_read()

    def mean_squares(self) -> Floats:
        self._reject_read()

    def dense(self) -> Numbers:
        self._reject_read()

    def each_row(self) -> Iterator[Numbers]:
        self._reject_read()


@dataclass(frozen=True)
class RemotePayload(RemoteRows):
    """The encoded rows of one burst."""

    powers: Floats
    """Each row's reported mean square, from which the link computes the energy: (senders,)."""

    def mean_squares(self) -> Floats:
        return self.powers


@dataclass(frozen=True)
class RemoteUpdates(RemoteRows):
    """The updates that the devices have offered for one round."""

    weights: Floats
    """As the devices sent them, without normalization: (senders,)."""
    attachments: tuple[bytes, ...]
    """One for each sender."""
    form: bytes
    """The description that all senders gave of their updates."""
    absence_reasons: dict[int, str]
    """For each selected device that is not a sender, why it was left out."""
    is_retried: bool = False
    """Whether the devices keep the updates after a skipped round, for another one."""
