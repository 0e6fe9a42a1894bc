"""Non-orthogonal multiple access: digital updates, sent simultaneously and separated by their received power."""

from typing import Any

import numpy as np

from hil.arrays import Floats
from hil.link import Link
from hil.schemes.digital.scheme import DigitalScheme
from hil.schemes.digital.settings import AllocationSettings, DigitalSettings
from hil.seeds import create_rng
from hil.settings import Source, parse_settings
from hil.updates import Dense


class NomaSettings(DigitalSettings, AllocationSettings):
    pass


class Noma(DigitalScheme):
    settings_model = NomaSettings
    settings: NomaSettings

    def get_allocation_settings(self) -> AllocationSettings:
        return self.settings


def bit_error_rates(link: Link, rounds: int = 1000, length: int = 400, **keys: Any) -> Floats:
    """Measure each device's bit error rate on the paper's uncoded link, without training: (devices,).

    Each of `rounds` rounds sends `length` values from every device. `keys` are settings of the scheme, such as
    `allocation="dynamic"`.
    """
    scheme = Noma(parse_settings(NomaSettings, keys | {"coding": "none"}, Source.from_python()))
    device_count, rates = link.info.devices, []
    for round_index in range(1, rounds + 1):
        link.begin_round(round_index)
        rng = create_rng(0, "bit errors", round_index)
        updates = Dense(rng.standard_normal((device_count, length)), np.arange(device_count))
        rates.append(scheme.aggregate(updates, np.full(device_count, 1 / device_count), link, rng).metrics["raw_ber"])
    return np.asarray(np.mean(rates, axis=0))
