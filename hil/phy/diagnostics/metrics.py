"""The metrics that a radio link stores with each round."""

import numpy as np

from hil.arrays import POWER_EPSILON, Floats, compute_power
from hil.link import Metrics
from hil.metrics import SENDER, Metric
from hil.phy.transport.manifest import Manifest
from hil.phy.transport.receiver import DecodedBurst

ANGLE_ERROR_DEG = Metric("angle_error_deg", (SENDER,))
SNR_DB = Metric("snr_db", (SENDER,))
CARRIER_OFFSET_HZ = Metric("carrier_offset_hz", (SENDER,))
INTERFERENCE_SHARE = Metric("interference_share", unit="share of the symbols")
DRIVE_DB = Metric("drive_db")
LATENCY_S = Metric("latency_s")
RELOCKS = Metric("relocks")


def create_link_metrics(carrier_offsets_hz: Floats, drive: float, latency_s: float, relock_count: int) -> Metrics:
    """Return the metrics of a link's current state. `carrier_offsets_hz` is (senders,), and `drive` is an amplitude."""
    return {
        CARRIER_OFFSET_HZ: carrier_offsets_hz.round(1).tolist(),
        DRIVE_DB: round(20 * float(np.log10(drive)), 2),
        LATENCY_S: round(latency_s, 4),
        RELOCKS: relock_count,
    }


def compute_burst_metrics(
    manifest: Manifest, decoded: DecodedBurst, noise_power: float, interference_fraction: float
) -> Metrics:
    """Return a burst's metrics. Each sender's are averaged over the phases, weighted by its transmit power."""
    phase_weights = compute_power(manifest.precoders) + 1e-12
    phase_weights /= phase_weights.sum(axis=1, keepdims=True)
    squared_rad2 = (np.angle(decoded.gains * manifest.promised.conj()) ** 2).mean(axis=0)
    snr = (
        (phase_weights * compute_power(decoded.gains).mean(axis=0)).sum(axis=1)
        * (manifest.drives**2).mean()
        / noise_power
    )
    return {
        ANGLE_ERROR_DEG: np.degrees(np.sqrt((phase_weights * squared_rad2).sum(axis=1))).round(2).tolist(),
        SNR_DB: (10 * np.log10(snr + POWER_EPSILON)).round(2).tolist(),
        INTERFERENCE_SHARE: round(interference_fraction, 4),
    }
