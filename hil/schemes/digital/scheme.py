"""The base class of digital schemes, which quantize, deliver and average the updates."""

from abc import abstractmethod
from functools import partial
from typing import ClassVar

import numpy as np

from hil.arrays import Floats
from hil.errors import InputError
from hil.link import LinkInfo, State
from hil.metrics import SENDER, Metric
from hil.schemes.base import FLOAT_BYTES, Aggregate
from hil.schemes.digital import blocks, codings
from hil.schemes.digital.coded_link import CodedLink
from hil.schemes.digital.encoder import DigitalEncoder, Quantization
from hil.schemes.digital.ldpc import INFO_BITS
from hil.schemes.digital.mean_error import estimate_nmse
from hil.schemes.digital.settings import AllocationSettings, DigitalSettings
from hil.schemes.digital.slot_planner import SlotPlanner
from hil.schemes.digital.slot_receiver import SlotReceiver
from hil.schemes.quality.burst_quality import BurstQuality, add_lost_sender_fault
from hil.schemes.quality.nmse_bound import create_nmse_metrics
from hil.schemes.resending import despite_outages
from hil.schemes.split import SplitScheme
from hil.schemes.uplink.context import RoundContext
from hil.schemes.uplink.interface import Uplink, draw_seed
from hil.schemes.uplink.state_selection import ChannelEstimator
from hil.updates import Updates

LEFT_OUT = Metric("left_out", (SENDER,))


class DigitalScheme(SplitScheme):
    """A subclass defines how the devices share the channel."""

    settings_model: ClassVar[type[DigitalSettings]] = DigitalSettings
    settings: DigitalSettings
    delivers_rows = True

    def __init__(self, settings: DigitalSettings) -> None:
        super().__init__(settings)
        self._estimator = ChannelEstimator(settings, settings.pilot_repeats)
        self._coded_link = CodedLink(settings)

    @abstractmethod
    def get_allocation_settings(self) -> AllocationSettings:
        """Return the settings for grouping and power allocation."""

    def check(self, info: LinkInfo) -> None:
        self.settings.check_states(1, info)
        if (coding := self.settings.coding) in ("curves", "shannon") and not info.symbol_level:
            raise InputError(f"scheme.coding: {coding} sends no payload, so it runs only on the symbol bench; use ldpc")

    def create_encoder(self, updates: Updates) -> DigitalEncoder:
        return DigitalEncoder(updates)

    def estimate_mean(self, uplink: Uplink, weights: Floats, rng: np.random.Generator) -> Aggregate:
        self.check(uplink.info)
        context = RoundContext(uplink, uplink.senders, weights, rng)
        quantization = Quantization(self.settings.bits, draw_seed(rng))
        return despite_outages(partial(self._run_round, uplink, context, quantization), uplink)

    def _run_round(self, uplink: Uplink, context: RoundContext, quantization: Quantization) -> Aggregate:
        settings, info, senders, weights = self.settings, uplink.info, uplink.senders, context.weights
        update_bit_count = blocks.count_blocks(uplink.length, settings.bits) * INFO_BITS
        total_power = settings.total_power or float(info.max_power.max())
        planner = SlotPlanner(self.get_allocation_settings(), info, total_power, update_bit_count, len(senders))
        receiver = SlotReceiver(uplink, context, self._estimator, planner)
        deliver_by_coding = {
            "curves": self._coded_link.deliver,
            "ldpc": self._coded_link.deliver,
            "shannon": codings.deliver_at_capacity,
            "none": codings.deliver_uncoded,
        }
        delivery = deliver_by_coding[settings.resolve_coding(info)](uplink, receiver, quantization)

        # Renormalize the weights over the delivered updates.
        delivered_mask = np.isin(senders, list(delivery.updates))
        estimate = np.zeros(uplink.length, dtype=np.float32)
        for device, weight in zip(
            senders[delivered_mask], weights[delivered_mask] / weights[delivered_mask].sum(), strict=True
        ):
            estimate += float(weight) * delivery.updates[device].dequantize(uplink.length)
        received_updates = [delivery.updates[device] for device in senders[delivered_mask].tolist()]
        missing_rms = np.empty(0)
        if not delivered_mask.all():
            missing_rms = np.sqrt(uplink.collect_statistics(~delivered_mask).compute_powers())
        if settings.coding == "none":  # Without a code, bit errors are undetectable.
            nmse_metrics = create_nmse_metrics(None, 0.0)
        else:
            nmse_metrics = estimate_nmse(received_updates, delivered_mask, weights, estimate, missing_rms)
        return Aggregate(
            estimate,
            delivery.cost,
            participants=int(delivered_mask.sum()),
            metrics=receiver.get_metrics()
            | delivery.metrics
            | {LEFT_OUT: (~delivered_mask).astype(int).tolist()}
            | nmse_metrics,
            arriving_weight=delivered_mask / (weights[delivered_mask].sum() or 1),
            fault=add_lost_sender_fault(BurstQuality(delivery.fault), context, receiver.sounding).fault,
            skipped=not delivered_mask.any(),
            side_information_bytes=delivery.side_information_bytes + FLOAT_BYTES * len(missing_rms),
            read_row=lambda device: delivery.updates[device].dequantize(uplink.length),
        )

    def state(self) -> State:
        return {"channel": self._estimator.get_state(), "coded": self._coded_link.get_state()}

    def restore(self, state: State) -> None:
        self._estimator.restore(state["channel"])
        self._coded_link.restore(state["coded"])
