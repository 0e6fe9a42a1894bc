"""Selection of the constellation, the parity, the repetition and the groups of devices that need the least air time.

With unit spacing, a digit sum has the noise variance

    peak_power * noise_ratio / repeat_count + uniform_power * sum_k gain_errors[k]

where the powers are those of one device's digits.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import erfc

from hil.arrays import Floats, Ints
from hil.schemes.digital_sum.block_format import PILOT_COUNT, BlockFormat, compute_peak_power, compute_uniform_power
from hil.schemes.digital_sum.reed_solomon import MAX_BLOCK_LENGTH, count_parity_symbols, find_field_prime

ERROR_COUNT_SIGMAS = 3.1
"""The parity covers this many standard deviations of a block's error count, which one block in 1,000 exceeds."""
GAIN_ERROR_SIGMAS = 2.0
"""The plan covers this many standard deviations of the gain errors' total power. A retransmission covers the rest."""
NOISE_MARGIN = 1.1
"""The factor on the estimated noise power, for its own error and for the noise of the block's pilots."""
MIN_REPEATED_SNR = 12.0
"""The linear SNR that a device must reach with all repetitions. Binary digits then have an error rate of 5e-4."""
MAX_REPEAT_COUNT = 2**16
MAX_BLOCK_SYMBOLS = 2**25
"""The limit on one block with its repetitions, which bounds the memory."""

_CORRECTABLE_COUNTS = np.unique(np.geomspace(2, 256, 48).round().astype(int))
_REPEAT_COUNTS = np.unique(np.geomspace(1, MAX_REPEAT_COUNT, 64).round().astype(int))


@dataclass(frozen=True)
class ChannelQuality:
    """The impairments of channel inversion, relative to one device's received power."""

    noise_ratios: Floats
    """The reciprocal of each device's SNR at full power: (devices,)."""
    estimation_errors: Floats
    """The expected power of each device's relative gain error, which is constant during a burst: (devices,)."""
    tracking_errors: Floats
    """The same for the errors that vary within a block, including the radios' distortion: (devices,)."""

    def select_devices(self, rows: Ints) -> ChannelQuality:
        return ChannelQuality(self.noise_ratios[rows], self.estimation_errors[rows], self.tracking_errors[rows])

    def add_margin(self, excess_error: float, factor: float) -> ChannelQuality:
        """Add `excess_error` to each device's tracking error, and multiply all impairments by `factor`."""
        tracking_errors = self.tracking_errors + excess_error
        return ChannelQuality(factor * self.noise_ratios, factor * self.estimation_errors, factor * tracking_errors)

    def compute_total_error(self, sigma_count: float = 0.0) -> float:
        """Return the gain errors' total power, at `sigma_count` standard deviations above its mean."""
        errors = self.estimation_errors * (1 - 1 / len(self.estimation_errors))  # The pilots remove the common error.
        return float(errors.sum() + sigma_count * np.linalg.norm(errors) + self.tracking_errors.sum())


@dataclass(frozen=True)
class BurstPlan:
    block_format: BlockFormat
    repeat_count: int
    channel_uses: float
    """For all data symbols. It is infinite if no format is reliable, and the plan is then binary at half rate."""


def plan_burst(quality: ChannelQuality, limb_base: int, data_count: int, max_repeat_count: int) -> BurstPlan:
    """Return the shortest reliable plan for `data_count` symbols below `limb_base`, from all devices of `quality`."""
    prime = find_field_prime(len(quality.noise_ratios) * (limb_base - 1))
    repeat_counts = _REPEAT_COUNTS[max_repeat_count >= _REPEAT_COUNTS]
    noise_ratios = NOISE_MARGIN * quality.noise_ratios.max() / repeat_counts
    gain_error = quality.compute_total_error(GAIN_ERROR_SIGMAS)
    parity_counts = count_parity_symbols(_CORRECTABLE_COUNTS)
    block_counts = -(-data_count // (MAX_BLOCK_LENGTH - parity_counts))
    data_counts = -(-data_count // block_counts)
    fallback_indices = (
        int(np.count_nonzero(parity_counts[1:] <= data_counts[1:])),
        int(np.count_nonzero(noise_ratios[:-1] * MIN_REPEATED_SNR > 1)),
    )
    plans = []
    for radices in _list_constellations(limb_base, prime):
        noise_variances = compute_peak_power(radices[0]) * noise_ratios
        data_rates, parity_rates = (_compute_error_rates(part, noise_variances, gain_error) for part in radices)
        error_counts = np.outer(parity_counts, parity_rates) + np.outer(data_counts, data_rates)
        # The Cornish-Fisher expansion of a Poisson quantile.
        max_error_counts = error_counts + ERROR_COUNT_SIGMAS * np.sqrt(error_counts) + (ERROR_COUNT_SIGMAS**2 - 1) / 6
        symbol_counts = (data_counts * len(radices[0]) + parity_counts * len(radices[1])) / 2 + PILOT_COUNT
        reliable_mask = max_error_counts <= _CORRECTABLE_COUNTS[:, None]
        reliable_mask &= np.outer(symbol_counts, repeat_counts) <= MAX_BLOCK_SYMBOLS
        channel_uses = np.where(reliable_mask, np.outer(block_counts * symbol_counts, repeat_counts), np.inf)
        row, column = (
            divmod(int(channel_uses.argmin()), len(repeat_counts)) if reliable_mask.any() else fallback_indices
        )
        block_format = BlockFormat(prime, int(data_counts[row]), int(_CORRECTABLE_COUNTS[row]), *radices)
        plans.append(BurstPlan(block_format, int(repeat_counts[column]), float(channel_uses[row, column])))
    return min(plans, key=lambda plan: plan.channel_uses)


def plan_groups(quality: ChannelQuality, limb_base: int, data_count: int, max_repeat_count: int) -> list[Ints]:
    """Partition the devices of `quality` into groups that transmit in turn, and return each group's indices.

    Gain errors add up over the devices, and repetition does not reduce them. Unless they dominate, there is one group.
    """
    weakest_first = np.argsort(-quality.noise_ratios, kind="stable")
    best_groups, min_channel_uses = [], math.inf
    for exponent in range((len(weakest_first) - 1).bit_length() + 1):
        groups, channel_uses = np.array_split(weakest_first, min(2**exponent, len(weakest_first))), 0.0
        for group in groups:
            plan = plan_burst(quality.select_devices(group), limb_base, data_count, max_repeat_count)
            if (channel_uses := channel_uses + plan.channel_uses) >= min_channel_uses:
                break
        if channel_uses >= min_channel_uses and math.isfinite(min_channel_uses):
            break
        best_groups, min_channel_uses = groups, channel_uses
    return [np.sort(group) for group in best_groups]


def _compute_error_rates(radices: tuple[int, ...], noise_variances: Floats, gain_error: float) -> Floats:
    """Return the probability that a symbol has a wrong digit, for each of `noise_variances`."""
    # Half of a gain error scales the digit itself, and the other half couples in the digit on the other axis.
    digit_powers = ((np.square(radices) - 1) / 12 + compute_uniform_power(radices)) / 2
    variances = noise_variances[:, None] + gain_error * digit_powers
    return np.asarray(1 - np.prod(1 - erfc(1 / np.sqrt(8 * variances)), axis=1))


@lru_cache(maxsize=64)
def _list_constellations(limb_base: int, prime: int) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Return pairs of data radices and parity radices, from the most robust to the shortest."""
    parity_options = _list_radices(prime)
    return [
        (
            radices,
            next(option for option in parity_options if compute_peak_power(option) <= compute_peak_power(radices)),
        )
        for radices in reversed(_list_radices(limb_base))
    ]


def _list_radices(number_count: int) -> list[tuple[int, ...]]:
    """Return, for 1, 2, 3... digits, the smallest nearly equal radices that can represent `number_count` numbers."""
    options = []
    for digit_count in range(1, (number_count - 1).bit_length() + 1):
        radices = [math.floor(number_count ** (1 / digit_count))] * digit_count
        while math.prod(radices) < number_count:
            radices[radices.index(min(radices))] += 1
        options.append(tuple(sorted(radices)))
    return options
