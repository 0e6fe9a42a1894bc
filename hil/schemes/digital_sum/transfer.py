"""The bursts of one round of `digital_sum`, with the retransmission of every block that fails its check."""

import numpy as np

from hil.arrays import Complexes, Ints, compute_power
from hil.link import Cost, LinkDownError, Metrics, Reception, TransmitterLostError
from hil.metrics import Metric
from hil.schemes.digital_sum.block_format import DecodedBlocks, compute_peak_power, compute_uniform_power
from hil.schemes.digital_sum.channel import SumChannel, assess_channel
from hil.schemes.digital_sum.encoder import SumModulation, find_index_ranges
from hil.schemes.digital_sum.planner import (
    MAX_REPEAT_COUNT,
    MIN_REPEATED_SNR,
    BurstPlan,
    ChannelQuality,
    plan_burst,
    plan_groups,
)
from hil.schemes.digital_sum.quantization import SumQuantization
from hil.schemes.uplink.context import RoundContext
from hil.schemes.uplink.interface import UplinkGrant, draw_seed
from hil.schemes.uplink.state_selection import STATES, extract_masks

BLOCKS, FAILED_BLOCKS = Metric("blocks"), Metric("failed_blocks")
DIGITS_PER_VALUE, PARITY_FRACTION = Metric("digits_per_value"), Metric("parity_fraction")
REPETITIONS, GROUPS = Metric("repetitions"), Metric("groups")

RESEND_MARGIN_FACTOR = 2.0
"""Each retransmission of a block is planned for this many times the impairments of the previous attempt."""
PROBE_BLOCK_COUNT = 4
"""The first burst of a run has at most this many blocks, because it measures the plan's error for the others."""
MAX_BURST_SYMBOLS = 2**22
"""A burst of several blocks has at most this many symbols, in all rows or in all repetitions. It bounds the memory."""
MAX_REPEATED_VALUES, MIN_REPEAT_LIMIT = 2**22, 16
"""Beyond `MIN_REPEAT_LIMIT` repetitions, a row is repeated only up to this many values. It bounds a round's time."""


class SumTransfer:
    """The server's state during one round. It plans and requests bursts until all data symbols are summed."""

    def __init__(self, context: RoundContext, channel: SumChannel, max_resend_count: int) -> None:
        """Sound the channel."""
        self._context, self._channel, self._max_resend_count = context, channel, max_resend_count
        self.sounding, self.cost = channel.estimate_gains(context)
        self.metrics: Metrics = {BLOCKS: 0, FAILED_BLOCKS: 0}
        self.grant_bytes = 0
        """The size of the grants' formats and index ranges, which are side information."""
        self._max_repeat_count = min(
            max(MAX_REPEATED_VALUES // context.uplink.length, MIN_REPEAT_LIMIT), MAX_REPEAT_COUNT
        )
        noise_ratios = assess_channel(context, self.sounding).noise_ratios
        self.included_mask = noise_ratios * MIN_REPEATED_SNR <= self._max_repeat_count
        """The senders that are strong enough to take part: (senders,)."""

    def receive_sums(self, quantization: SumQuantization) -> Ints:
        """Return the exact sum of the included senders' data symbols, (length * limb_count,).

        Raises:
            LinkDownError: A block failed in every attempt, or the link is down. Its `cost` is that of the whole round.
        """
        sums = np.zeros(self._context.uplink.length * quantization.limb_count, dtype=np.int64)
        try:
            self._add_sums(sums, quantization, np.flatnonzero(self.included_mask), np.arange(len(sums)), 0)
        except LinkDownError as error:
            error.cost += self.cost
            raise
        return sums

    def _add_sums(
        self, sums: Ints, quantization: SumQuantization, rows: Ints, indices: Ints, resend_count: int
    ) -> None:
        """Add the data symbols at `indices` of the senders in `rows` to `sums`."""
        quality = self._get_planned_quality(rows, resend_count)
        groups = plan_groups(quality, quantization.limb_base, len(indices), self._max_repeat_count)
        self.metrics.setdefault(GROUPS, len(groups))
        for group_rows in (rows[group] for group in groups):
            failed_indices, disturbance = self._send_pass(sums, quantization, group_rows, indices, resend_count)
            if not len(failed_indices):
                continue
            if resend_count == self._max_resend_count:
                raise LinkDownError(
                    f"{len(failed_indices)} of {len(sums)} coded values failed their check in {resend_count + 1} "
                    f"attempts (scheme.max_resends); the gains may change too fast, or {disturbance}"
                )
            self.sounding, sounding_cost = self._channel.estimate_gains(self._context)
            self.cost += sounding_cost + Cost(resends=1)
            self._add_sums(sums, quantization, group_rows, failed_indices, resend_count + 1)

    def _send_pass(
        self, sums: Ints, quantization: SumQuantization, rows: Ints, indices: Ints, resend_count: int
    ) -> tuple[Ints, str]:
        """Send each of `indices` once. Return those that failed, and the link's description of any excess noise."""
        failed_parts, disturbance = [], ""
        while len(indices):
            quality = self._get_planned_quality(rows, resend_count)
            plan = plan_burst(quality, quantization.limb_base, len(indices), self._max_repeat_count)
            data_count = plan.block_format.data_count
            block_count = MAX_BURST_SYMBOLS // (plan.block_format.symbol_count * max(len(rows), plan.repeat_count)) or 1
            if self._channel.excess_error is None:
                block_count = min(block_count, PROBE_BLOCK_COUNT)
            burst_indices, indices = np.split(indices, [block_count * data_count])
            blocks, reception = self._request_blocks(quantization, rows, burst_indices, plan)
            valid_mask = np.repeat(blocks.valid_mask, data_count)[: len(burst_indices)]
            sums[burst_indices[valid_mask]] += blocks.sums.ravel()[: len(burst_indices)][valid_mask]
            failed_parts.append(burst_indices[~valid_mask])
            disturbance = reception.disturbance
            self._record_burst(quantization, plan, blocks, reception)
            if not blocks.valid_mask.any():  # The channel has probably changed, so the rest would fail too.
                break
        return np.concatenate([*failed_parts, indices]), disturbance

    def _get_planned_quality(self, rows: Ints, resend_count: int) -> ChannelQuality:
        quality = assess_channel(self._context, self.sounding).select_devices(rows)
        if not np.isfinite(quality.noise_ratios).all():
            name = self._context.get_sender_name(rows[quality.noise_ratios.argmax()])
            raise TransmitterLostError(self.sounding.lost_because or f"the pilots of {name} are no longer received")
        return quality.add_margin(self._channel.excess_error or 0.0, RESEND_MARGIN_FACTOR**resend_count)

    def _request_blocks(
        self, quantization: SumQuantization, rows: Ints, indices: Ints, plan: BurstPlan
    ) -> tuple[DecodedBlocks, Reception]:
        """Request one burst under channel inversion, decode it, and update the channel's `excess_error`."""
        context, block_format = self._context, plan.block_format
        devices = context.senders[rows]
        gains: Complexes = self.sounding.gains[devices]
        received_power = float((compute_power(gains[:, 0]) * context.max_power[rows]).min())
        index_ranges = find_index_ranges(indices)
        modulation = SumModulation(quantization, index_ranges, block_format, plan.repeat_count, draw_seed(context.rng))
        grant = UplinkGrant("digital", devices, self.sounding.states, received_power**0.5 / gains, modulation)
        reception = context.uplink.request_burst(grant, np.array([received_power**-0.5 + 0j]))
        self.grant_bytes += 4 * (index_ranges.size + 8)
        copies = reception.values.reshape(plan.repeat_count, -1)
        symbols = (copies * modulation.create_chips(copies.shape[1]).conj()).mean(axis=0)
        blocks = block_format.decode_blocks(symbols.reshape(-1, block_format.symbol_count), devices)

        quality = assess_channel(context, self.sounding).select_devices(rows)
        noise_variance = compute_peak_power(block_format.data_radices) * quality.noise_ratios.max() / plan.repeat_count
        error_variance = float(np.median(blocks.digit_variances) - noise_variance)
        total_error = error_variance / compute_uniform_power(block_format.data_radices)
        self._channel.excess_error = max(total_error - quality.compute_total_error(), 0.0) / len(rows)
        return blocks, reception

    def _record_burst(
        self, quantization: SumQuantization, plan: BurstPlan, blocks: DecodedBlocks, reception: Reception
    ) -> None:
        """Add the burst's cost and block counts. The format in the metrics is that of the round's first burst."""
        self.cost += reception.cost
        self.metrics[BLOCKS] += len(blocks.valid_mask)
        self.metrics[FAILED_BLOCKS] += int(np.count_nonzero(~blocks.valid_mask))
        digit_count = len(plan.block_format.data_radices)
        format_metrics = {
            DIGITS_PER_VALUE: digit_count * quantization.limb_count,
            PARITY_FRACTION: round(plan.block_format.parity_fraction, 4),
            REPETITIONS: plan.repeat_count,
        }
        self.metrics = format_metrics | self.metrics | {STATES: extract_masks(self.sounding.states)} | reception.metrics
        if not blocks.valid_mask.any():
            reception.discard("every block failed its check")
