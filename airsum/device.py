"""A device's side of a custom training loop: `join` and the `Device` that it yields."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from airsum.exact_tensors import TensorNames
from hil.settings import FileOrContent

if TYPE_CHECKING:
    from hil.remote.device import Device as RowDevice


@contextmanager
def join(device_file: FileOrContent) -> Iterator[Device]:
    """Join a remote bench for a `with` block. The radio is muted on exit, and within 1 s of losing the server.

    Args:
        device_file: A device file or dict, with the server's address, the key, the radio and its carriers.

    Yields:
        The device, whose `send_update` takes part in the server's rounds.

    Raises:
        InputError: The device file or its key is invalid.
        BenchError: The radio failed, or the server rejected the device or cannot be reached.
    """
    from hil.experiments.joining import open_device  # It imports ZeroMQ and SciPy's transforms.

    with open_device(device_file) as device:
        yield Device(device)


class Device:
    """One radio on a remote bench. Each call of `send_update` takes part in one `Air.receive_mean` of the server.

    Attributes:
        index: The device's index on the bench, which its key defines.
    """

    def __init__(self, device: RowDevice) -> None:
        self._device = device
        self.index = device.index

    def send_update(
        self, update: Any, weight: float = 1, *, exact: TensorNames = (), timeout_s: float | None = None
    ) -> bool:
        """Transmit `update` in the server's next round, and return whether the mean includes it.

        Integers and batch-norm statistics are sent through the network, and averaged exactly. All other values cross
        only the air.

        Args:
            update: A state dict, a tensor, an array, or a list of those, in the same form on every device.
            weight: The update's weight in the mean, such as its sample count.
            exact: Additional tensors to average exactly, as in `Air.mean`.
            timeout_s: If no round has begun after this long, the update is withdrawn. Default: no limit.

        Raises:
            InputError: An argument is invalid, or `privacy` forbids it or has no budget left.
            BenchError: As in `join`.
        """
        from airsum.forms import SplitUpdate

        parts = SplitUpdate.from_update(update, exact)
        return self._device.send_update(parts.row, weight, parts.attachment, timeout_s=timeout_s, form=parts.form)
