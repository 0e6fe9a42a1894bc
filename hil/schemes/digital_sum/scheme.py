"""The server side of `digital_sum`."""

import math
from functools import partial

import numpy as np
from pydantic import Field

from hil.arrays import Floats, compute_mean_square
from hil.link import LinkDownError, LinkInfo, Metrics, State
from hil.schemes.base import FLOAT_BYTES, Aggregate
from hil.schemes.digital_sum.channel import SumChannel
from hil.schemes.digital_sum.encoder import RANGE_REQUEST, SumEncoder
from hil.schemes.digital_sum.quantization import RANGE_BYTES, SumQuantization
from hil.schemes.digital_sum.transfer import SumTransfer
from hil.schemes.quality.nmse_bound import create_nmse_metrics
from hil.schemes.resending import despite_outages
from hil.schemes.split import SplitScheme
from hil.schemes.uplink.context import RoundContext
from hil.schemes.uplink.interface import Uplink, draw_seed
from hil.schemes.uplink.state_selection import SURVEY_REPEAT_COUNT, RepeatCount, StateSettings
from hil.updates import Updates


class DigitalSumSettings(StateSettings):
    bits: int = Field(8, ge=2, le=32)
    """Each value is quantized to this many bits. Integer rows of equal weight are sent unchanged."""
    max_resends: int = Field(6, ge=0, le=16)
    pilot_repeats: RepeatCount = SURVEY_REPEAT_COUNT


class DigitalSum(SplitScheme):
    """All devices transmit at once, and the receiver decodes the exact sum of their quantized values."""

    settings_model = DigitalSumSettings
    settings: DigitalSumSettings
    sums_integers_exactly = True

    def __init__(self, settings: DigitalSumSettings) -> None:
        super().__init__(settings)
        self._channel = SumChannel(settings, settings.pilot_repeats)

    def check(self, info: LinkInfo) -> None:
        self.settings.check_states(1, info)

    def create_encoder(self, updates: Updates) -> SumEncoder:
        return SumEncoder(updates)

    def estimate_mean(self, uplink: Uplink, weights: Floats, rng: np.random.Generator) -> Aggregate:
        ranges = np.array(uplink.request_side_information(RANGE_REQUEST))
        context = RoundContext(uplink, uplink.senders, weights, rng)
        return despite_outages(partial(self._run_round, context, ranges, draw_seed(rng)), uplink)

    def state(self) -> State:
        return self._channel.get_state()

    def restore(self, state: State) -> None:
        self._channel.restore(state)

    def _run_round(self, context: RoundContext, ranges: Floats, rounding_seed: int) -> Aggregate:
        transfer = SumTransfer(context, self._channel, self.settings.max_resends)
        included_mask, fault = transfer.included_mask, _describe_excluded_senders(context, transfer)
        if fault and not included_mask.any():
            raise LinkDownError(fault, transfer.cost)
        weights = context.weights[included_mask]
        quantization = SumQuantization.from_ranges(
            context.senders[included_mask], weights, ranges[included_mask], self.settings.bits, rounding_seed
        )
        total_factor = math.fsum(quantization.factors)
        estimate = quantization.dequantize_sum(transfer.receive_sums(quantization)) / total_factor
        rounding_error = quantization.rounding_variance / total_factor**2
        # The error from the missing rows is unknown.
        nmse_metrics = create_nmse_metrics(None, math.inf) if fault else _estimate_nmse(estimate, rounding_error)
        return Aggregate(
            estimate,
            transfer.cost,
            participants=len(weights),
            predicted_error=None if fault else rounding_error,
            metrics=transfer.metrics | nmse_metrics,
            arriving_weight=included_mask / (weights.sum() if fault else 1),
            fault=fault,
            side_information_bytes=RANGE_BYTES * len(ranges) + 3 * FLOAT_BYTES + transfer.grant_bytes,
        )


def _describe_excluded_senders(context: RoundContext, transfer: SumTransfer) -> str | None:
    if not len(excluded_rows := np.flatnonzero(~transfer.included_mask)):
        return None
    cause = transfer.sounding.lost_because or (
        f"{context.get_sender_name(excluded_rows[0])} is too weak for an exact sum of {context.uplink.length} values; "
        "raise its power, send fewer values, or use an analog scheme"
    )
    return f"{len(excluded_rows)} of {len(context.senders)} devices left out: {cause}"


def _estimate_nmse(estimate: Floats, rounding_error: float) -> Metrics:
    """Return the NMSE estimates. The variance of stochastic rounding is at most 1.5 times `rounding_error`."""
    if not rounding_error:
        return create_nmse_metrics(None, 0.0)
    power, max_error = compute_mean_square(estimate), 1.5 * rounding_error
    if power <= max_error:
        return create_nmse_metrics(None, math.inf)
    return create_nmse_metrics(rounding_error / (power - rounding_error), max_error / (power - max_error))
