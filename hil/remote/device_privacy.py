"""The privacy noise of a device file, which no server can disable, and whose spent budget survives a restart."""

from pathlib import Path
from typing import cast

from hil.aggregation.privacy.ledger import PrivacyLedger
from hil.aggregation.privacy.settings import PrivacySettings
from hil.aggregation.privacy.transforms import DeviceNoise
from hil.aggregation.transforms.base import TransformContext
from hil.learning.device_state import DeviceStateStore
from hil.remote.messages import PrivacyLoss
from hil.results.files import hold_file_lock, read_json, write_json
from hil.results.runs import FORMAT_VERSION
from hil.updates import Updates


class PrivateRelease:
    """Clips and perturbs each row, and writes the spent budget to `ledger_path` before returning the row."""

    def __init__(self, settings: PrivacySettings, ledger_path: Path) -> None:
        self._settings, self._noise, self._ledger_path = settings, DeviceNoise(settings), ledger_path
        self._load_ledger()  # An unreadable ledger is reported before the device joins a server.

    def __call__(self, updates: Updates) -> Updates:
        with hold_file_lock(self._ledger_path.with_suffix(".lock"), self._ledger_path):
            self._load_ledger()  # Another process with the same key may have spent some of the budget.
            # The noise must not depend on anything that the server supplies, so it has no context.
            noisy_updates = self._noise.encode_update(updates, DeviceStateStore(), cast(TransformContext, None))
            write_json(self._ledger_path, {"format_version": FORMAT_VERSION, **self._noise.get_device_state()})
        return noisy_updates

    def compute_loss(self) -> PrivacyLoss:
        """Return the guarantee that covers all releases so far, including those of earlier processes."""
        ledger = PrivacyLedger(self._settings, 1)
        for _, loss in self._noise.get_device_state()["losses"]:
            ledger.merge_losses({"losses": [loss]})
        return PrivacyLoss(ledger.epsilon, self._settings.delta)

    def _load_ledger(self) -> None:
        if self._ledger_path.exists():
            self._noise.restore_device_state(read_json(self._ledger_path, FORMAT_VERSION))
