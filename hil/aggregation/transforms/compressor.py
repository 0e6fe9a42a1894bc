"""The `Compressor` interface. To write your own, subclass it and name it as `compression: module:Class`."""

from abc import ABC, abstractmethod
from typing import ClassVar

from hil.aggregation.transforms.base import TransformContext
from hil.arrays import Floats
from hil.errors import InputError
from hil.link import State
from hil.schemes.base import Scheme
from hil.settings import Settings


class Compressor(ABC):
    """Maps an update to fewer values, and back.

    A device may run in another process. So `compress` and `decompress` must depend only on their arguments, on the
    settings, and on what `prepare` stored. The server's state reaches them through `context.broadcast`.

    Attributes:
        settings_model: Validates the keys other than `kind`.
        is_linear: Whether the sum of compressed rows can be decompressed. If not, the uplink must deliver each row
            separately.
        settings: The validated keys, as an instance of `settings_model`.
    """

    settings_model: ClassVar[type[Settings]] = Settings
    is_linear: ClassVar[bool] = True

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def residual_decay(self) -> float:
        """The factor on a device's residual before it joins the next update. Zero disables error feedback."""
        return 1.0

    def prepare(self, scheme: Scheme) -> None:  # noqa: B027
        """Called once, on the server and on each device. Raise `InputError` if `scheme` cannot carry the values."""

    def create_broadcast(self, context: TransformContext) -> State:
        """Server side: return the round's `context.broadcast`, a dict of numbers and arrays. It is charged."""
        return {}

    @abstractmethod
    def compress(self, row: Floats, context: TransformContext) -> Floats:
        """Return the values to send for `row`, which has `context.length` values. All devices send equally many."""

    @abstractmethod
    def decompress(self, values: Floats, context: TransformContext) -> Floats:
        """Return an estimate, with `context.length` values, of the row or the mean that `values` represent."""

    def observe_mean(self, values: Floats, context: TransformContext) -> None:  # noqa: B027
        """Server side: learn from `values`, the received mean in the round of `context`. Skipped rounds omit it."""

    def get_state(self) -> State:
        """Return the server side's state, for a checkpoint."""
        return {}

    def restore(self, state: State) -> None:
        """Restore `state`, a result of `get_state`."""
        if state:
            raise InputError(f"{type(self).__name__} has get_state() but no restore(state); add one, and resume again")
