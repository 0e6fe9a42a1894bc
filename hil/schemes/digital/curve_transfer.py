"""`coding: curves`: block errors are drawn from the decoder's curves, and only pilots cross the link.

The server never sees the true channel. So the true gains and noise power are drawn around the sounding's estimates,
with the estimator's known error distribution. The plan is then as often too optimistic as on the real channel.
"""

import numpy as np

from hil.arrays import Complexes, Ints, Numbers, compute_power
from hil.link import Metrics
from hil.schemes.base import FLOAT_BYTES
from hil.schemes.digital import curves, sic
from hil.schemes.digital.codings import request_quantized_updates
from hil.schemes.digital.encoder import Quantization
from hil.schemes.digital.modes import REPEATED_MODES, Mode
from hil.schemes.digital.slot_planner import TimeSlot
from hil.schemes.digital.slot_receiver import SlotReceiver
from hil.schemes.digital.transfer import CodedTransfer, find_failed_bursts
from hil.schemes.scoring import RAW_BER
from hil.schemes.uplink.interface import Uplink
from hil.seeds import create_rng

FITTED_BURST_COUNT = 3
"""The distortion fit uses this many of the latest bursts, which is about its memory."""


class CurveTransfer(CodedTransfer):
    max_burst_count = 1024

    def __init__(
        self, uplink: Uplink, receiver: SlotReceiver, quantization: Quantization, distortion: sic.DistortionEstimator
    ) -> None:
        super().__init__(uplink, receiver, quantization, distortion)
        for device, update in request_quantized_updates(uplink, quantization).items():
            self._buffers[device].update = update
        self._rng = create_rng(quantization.rounding_seed, "block errors")
        self._bit_error_counts, self._bit_counts = np.zeros((2, uplink.info.devices))

    def get_metrics(self) -> Metrics:
        raw_bit_error_rates = [
            float(self._bit_error_counts[device] / self._bit_counts[device]) if self._bit_counts[device] else None
            for device in self._buffers
        ]
        return super().get_metrics() | {RAW_BER: raw_bit_error_rates}

    def _get_max_block_symbols(self) -> float:
        return REPEATED_MODES[0].symbols_per_block

    def _receive_bursts(self, slot: TimeSlot, modes: list[Mode], block_indices: list[Ints]) -> list[Numbers]:
        """Follow the cancellation through each *interval* of a burst, within which no device starts a new block."""
        block_edges = [
            mode.symbols_per_block * np.arange(indices.shape[1] + 1)
            for mode, indices in zip(modes, block_indices, strict=True)
        ]
        interval_edges = np.unique(np.concatenate(block_edges))
        durations, lengths = np.diff(interval_edges), np.array([edges[-1] for edges in block_edges])
        estimates, errors = self._draw_amplitudes(slot)
        powers, error_powers = compute_power(estimates + errors), compute_power(errors)
        received_powers = powers @ (interval_edges[:-1] < lengths[:, None])
        residual_powers = np.tile(1 + received_powers, (len(block_indices[0]), 1))
        uncancelled_powers = residual_powers - 1
        failure_counts, success_counts = np.zeros((2, *residual_powers.shape), dtype=int)
        failure_masks, bit_error_rates = {}, {}
        for row in np.argsort(-np.abs(estimates), kind="stable").tolist():
            edge_indices, mode = np.searchsorted(interval_edges, block_edges[row]), modes[row]
            span = slice(edge_indices[-1])
            signal_power, self_interference = _split_received_power(mode, estimates[row], errors[row])
            sinrs = signal_power / (np.maximum(residual_powers[:, span] - powers[row], 1) + self_interference)
            # The effective SINR of a block has the same capacity as its intervals together.
            capacities = np.add.reduceat(np.log1p(sinrs) * durations[span], edge_indices[:-1], axis=1)
            error_rates = curves.compute_block_error_rates(mode, np.expm1(capacities / mode.symbols_per_block))
            failure_masks[row] = self._rng.random(error_rates.shape) < error_rates
            bit_error_rates[row] = curves.compute_raw_bit_error_rates(mode, sinrs) @ durations[span] / lengths[row]
            decoded_mask = ~np.repeat(failure_masks[row], np.diff(edge_indices), axis=1)
            residual_powers[:, span] -= decoded_mask * (powers[row] - error_powers[row])
            uncancelled_powers[:, span] -= decoded_mask * powers[row]
            failure_counts[:, span] += ~decoded_mask
            success_counts[:, span] += decoded_mask

        burst_count = int(find_failed_bursts(list(failure_masks.values())).min(initial=len(residual_powers) - 1)) + 1
        self._receiver.charge_bursts(slot, lengths, burst_count)
        self.side_information_bytes += 2 * FLOAT_BYTES * len(modes) * (burst_count - 1)
        for row, (device, mode) in enumerate(zip(slot.devices.tolist(), modes, strict=True)):
            bits_per_burst = float(lengths[row]) * mode.bits_per_symbol
            self._bit_error_counts[device] += bits_per_burst * bit_error_rates[row][:burst_count].sum()
            self._bit_counts[device] += bits_per_burst * burst_count
        informative_mask = sic.select_informative_symbols(failure_counts, success_counts)
        informative_mask[burst_count:] = informative_mask[: max(burst_count - FITTED_BURST_COUNT, 0)] = False
        _, intervals = np.nonzero(informative_mask)
        noise_ratio = self._draw_channel_errors()[1]  # The receiver normalizes by its estimate of the noise power.
        self._distortion.update_fit(
            noise_ratio * (residual_powers - uncancelled_powers)[informative_mask],
            noise_ratio * received_powers[intervals],
            np.zeros_like(intervals),
            durations[intervals],
        )
        return [failure_masks[row][:burst_count] for row in range(len(modes))]

    def _draw_amplitudes(self, slot: TimeSlot) -> tuple[Complexes, Complexes]:
        """Return the estimated received amplitudes and their errors, (devices,), for a true noise power of 1."""
        sounding, (gain_errors, noise_ratio) = self._receiver.sounding, self._draw_channel_errors()
        scales = np.sqrt(slot.powers / (sounding.noise_power * noise_ratio))
        return sounding.gains[slot.devices, slot.column] * scales, gain_errors[slot.devices, slot.column] * scales

    def _draw_channel_errors(self) -> tuple[Complexes, float]:
        """Return the errors of the current sounding's gains, and the ratio of the true noise power to its estimate."""
        sounding = self._receiver.sounding
        pilot_symbol_count = sounding.cost.channel_uses
        # Without pilots, a new sounding of the same channel has the same errors.
        sounding_index = self._receiver.sounding_count if pilot_symbol_count else 0
        rng = create_rng(self._quantization.rounding_seed, "channel errors", sounding_index)
        spare_symbol_count = pilot_symbol_count - np.count_nonzero(sounding.gain_variance) * len(sounding.states)
        noise_ratio = spare_symbol_count / rng.gamma(spare_symbol_count) if pilot_symbol_count else 1.0
        unit_errors = rng.standard_normal((len(sounding.gains), 2 * len(sounding.states))).view(complex)
        return unit_errors * np.sqrt(noise_ratio * sounding.gain_variance / 2)[:, None], float(noise_ratio)


def _split_received_power(mode: Mode, estimate: complex, error: complex) -> tuple[float, float]:
    """Return the useful power and the interference of a device that is demodulated with `estimate` as its amplitude."""
    if mode.bits_per_symbol > 2 or not estimate:
        return abs(estimate) ** 2, abs(error) ** 2
    # QPSK has no amplitude levels, so the part of the error that is in phase changes only the useful power.
    aligned = (estimate + error) * estimate.conjugate() / abs(estimate)
    return max(aligned.real, 0.0) ** 2, aligned.imag**2
