"""The baseline for NOMA: the same digital link, one device at a time."""

from pydantic import PositiveFloat

from hil.schemes.digital.scheme import DigitalScheme
from hil.schemes.digital.settings import AllocationSettings, DigitalSettings


class OrthogonalSettings(DigitalSettings):
    deadline_s: PositiveFloat | None = None
    """The slowest mode is repeated for a weak device only if its payload then fits in this time."""


class Orthogonal(DigitalScheme):
    """Each device uses the total power, its best mirror state, and the highest rate that these allow."""

    settings_model = OrthogonalSettings
    settings: OrthogonalSettings

    def get_allocation_settings(self) -> AllocationSettings:
        return AllocationSettings(allocation="fastest", group_size=1, deadline_s=self.settings.deadline_s)
