"""Broadband analog aggregation (Zhu, Wang and Huang): truncated channel inversion on each subcarrier."""

from dataclasses import dataclass

import numpy as np

from hil.arrays import Complexes, Floats, Ints, compute_power
from hil.link import Metrics
from hil.metrics import Metric
from hil.schemes.uplink.context import RoundContext
from hil.serialization import stored_keys

AUTO_THRESHOLDS = (0.0, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0, 1.5)
"""The candidates of `threshold: auto`, as fractions of a device's mean power gain."""

TRUNCATED_SHARE = Metric("truncated_share")
RECEIVED_POWER = Metric("received_power", label="Received power of a device")


@stored_keys(round_counts="round_counts", power_gain_sums="power_gain_sums", inverse_gain_sums="inverse_gain_sums")
@dataclass
class BroadbandInversion:
    """Inverts each subcarrier whose power gain reaches a fraction of the device's long-term mean.

    All inverted subcarriers arrive with one power, which the weakest device limits. In Rayleigh fading with the
    threshold g, the share `1 - exp(-g)` is truncated. Under an average power constraint, the received power is then
    the budget times the mean power gain, over `E1(g)`. The fields are sums over the earlier rounds.
    """

    round_counts: Floats
    power_gain_sums: Floats
    """Both are (devices,)."""
    inverse_gain_sums: Floats
    """The sums of the mean of `1 / |gain|^2`, with zero for a truncated subcarrier: (devices, thresholds)."""

    @classmethod
    def create_empty(cls, device_count: int, threshold_count: int) -> BroadbandInversion:
        return cls(np.zeros(device_count), np.zeros(device_count), np.zeros((device_count, threshold_count)))

    def record_round(self, senders: Ints, gains: Complexes, thresholds: tuple[float, ...]) -> None:
        """Add the `gains`, (senders, subcarriers), of a completed round to the sums."""
        power_gains = compute_power(gains)
        self.inverse_gain_sums[senders] += self._invert_gains(senders, power_gains, thresholds)[1]
        self.power_gain_sums[senders] += power_gains.mean(axis=1)
        self.round_counts[senders] += 1

    def precode(
        self, context: RoundContext, gains: Complexes, noise_power: float, thresholds: tuple[float, ...]
    ) -> tuple[Complexes, Complexes, Metrics]:
        """Return the precoders, the combiner and the metrics for that of `thresholds` which has the least MSE."""
        senders, squared_weights, subcarrier_count = context.senders, context.weights**2, gains.shape[1]
        power_gains = compute_power(gains)
        masks, inverse_gains = self._invert_gains(senders, power_gains, thresholds)
        noise_gains = inverse_gains * (squared_weights / context.max_power)[:, None]
        if (average_power := context.info.average_power) is not None:
            mean_inverse_gains = (self.inverse_gain_sums[senders] + inverse_gains) / (
                self.round_counts[senders, None] + 1
            )
            average_noise_gains = mean_inverse_gains * (squared_weights / average_power[senders])[:, None]
            noise_gains = np.maximum(noise_gains, average_noise_gains)
        truncated_shares = 1 - np.count_nonzero(masks, axis=2) / subcarrier_count
        index = int(np.argmin(truncated_shares @ squared_weights + noise_power * noise_gains.max(axis=0)))
        noise_gain = float(noise_gains[:, index].max())
        combiner = np.sqrt(noise_gain * subcarrier_count)
        weight_column = context.weights[:, None]
        selected_mask = masks[index]
        combined_gains = gains * combiner
        precoders = np.divide(weight_column, combined_gains, out=np.zeros_like(gains), where=selected_mask)
        metrics: Metrics = {
            TRUNCATED_SHARE: float(truncated_shares[index].mean()),
            RECEIVED_POWER: float(squared_weights.mean() / noise_gain) if noise_gain else 0.0,
        }
        return precoders, np.full(subcarrier_count, combiner, dtype=complex), metrics

    def _invert_gains(
        self, senders: Ints, power_gains: Floats, thresholds: tuple[float, ...]
    ) -> tuple[np.ndarray, Floats]:
        """Return the masks of the inverted subcarriers, (thresholds, senders, subcarriers), and the mean inverse gains.

        The latter are (senders, thresholds). The best subcarrier always passes, so that there is a mean to estimate.
        """
        mean_power_gains = (self.power_gain_sums[senders] + power_gains.mean(axis=1)) / (self.round_counts[senders] + 1)
        ratios = power_gains / np.maximum(mean_power_gains, 1e-300)[:, None]
        capped_thresholds = np.minimum(thresholds, ratios.max())
        min_ratios = np.maximum(capped_thresholds, 1e-30)[:, None, None]
        masks = ratios >= min_ratios
        inverse_gains = np.divide(1, power_gains, out=np.zeros_like(power_gains), where=power_gains > 0)
        return masks, np.vecdot(masks, inverse_gains).T / power_gains.shape[1]
