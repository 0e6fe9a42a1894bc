"""The mirror paper's benchmark 2: the exact mean, charged as one analog transmission."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from hil.arrays import Floats
from hil.link import Cost
from hil.schemes.base import Aggregate
from hil.schemes.planning.transceiver_planner import Packing
from hil.schemes.split import SplitScheme
from hil.schemes.uplink.interface import Encoder, Uplink, UplinkGrant
from hil.settings import Settings
from hil.updates import Payload, Updates


class IdealSettings(Settings):
    packing: Packing = "auto"


class IdealEncoder(Encoder[None]):
    """Provides the exact sum, and leaves the rows unmodified."""

    def encode_updates(self, grant: UplinkGrant[None]) -> Payload:
        return self.updates

    def compute_exact_sum(self, weights: Floats) -> Floats:
        return self.updates.mix(weights)


class Ideal(SplitScheme):
    """Computes the mean without transmitting. No finite energy gives an exact sum, so zero energy is reported."""

    settings_model = IdealSettings
    settings: IdealSettings
    supports_subcarriers = True
    sum_defaults: ClassVar[Mapping[str, Any]] = {"packing": "real"}

    def create_encoder(self, updates: Updates) -> IdealEncoder:
        return IdealEncoder(updates)

    def estimate_mean(self, uplink: Uplink, weights: Floats, rng: np.random.Generator) -> Aggregate:
        channel_uses = uplink.length if self.settings.packing == "real" else (uplink.length + 1) // 2
        cost = Cost(channel_uses, channel_uses, channel_uses / uplink.info.symbol_rate_hz)
        estimate = uplink.request_exact_sum(weights)
        return Aggregate(estimate, cost, len(weights), predicted_error=0.0, arriving_weight=np.ones(len(weights)))
