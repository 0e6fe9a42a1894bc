"""The server's half of the aggregation pipeline, whose other half runs on the devices."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hil.aggregation.energy import DEVICE_ENERGY
from hil.aggregation.pipeline import AggregationPipeline
from hil.aggregation.privacy.mechanism import EPSILON
from hil.aggregation.round_result import RoundResult
from hil.aggregation.scores import NMSE_DB, PREDICTED_NMSE_DB
from hil.aggregation.side_information import SideInformationCounter
from hil.aggregation.transforms.base import TransformContext, UpdateTransform
from hil.arrays import Floats, Ints, Numbers
from hil.errors import AirsumError, InputError
from hil.learning.device_state import DeviceStateStore
from hil.link import Cost, Link, LinkDownError, Metrics, State, restrict_states
from hil.metrics import SENDER, Metric
from hil.remote.codec import encode_value
from hil.remote.fleet import Fleet
from hil.remote.messages import ApplyTransform
from hil.remote.remote_updates import RemoteRows, RemoteUpdates
from hil.remote.uplink import RemoteUplink
from hil.results.rounds_log import RoundRecord
from hil.schemes.base import FLOAT_BYTES, Aggregate, Scheme
from hil.schemes.split import SplitScheme
from hil.seeds import create_rng
from hil.updates import Updates

ABSENT_DEVICES = Metric("absent_devices", ("absent_devices.entry",))


class RemoteRoundResult(RoundResult):
    """A result without true updates, so without scores. The schemes' `estimated_nmse_db` remains."""

    def compute_nmse_metrics(self) -> RoundRecord:
        return dict.fromkeys((NMSE_DB, PREDICTED_NMSE_DB))

    def compute_scores(self) -> RoundRecord:
        return self.compute_nmse_metrics()


class RemotePipeline(AggregationPipeline):
    """Aggregates `RemoteUpdates`. Rows that the server holds, such as those of a trial sum, take the usual path.

    `device_settings` are the experiment's keys from which each device creates its own scheme and transforms.
    """

    def __init__(
        self,
        scheme: Scheme,
        transforms: Sequence[UpdateTransform],
        seed: int,
        fleet: Fleet,
        device_settings: Mapping[str, Any],
    ) -> None:
        super().__init__(scheme, transforms, seed)
        self._fleet, self._settings_json = fleet, json.dumps(device_settings)
        self._is_retried = False

    def estimate_mean(self, round_index: int, updates: Updates, weights: Floats, link: Link) -> RoundResult:
        if not isinstance(updates, RemoteUpdates):
            return super().estimate_mean(round_index, updates, weights, link)
        if not isinstance(self._scheme, SplitScheme):
            raise InputError(
                f"scheme: {type(self._scheme).__name__} reads the updates on the server; "
                "a remote bench requires a subclass of hil.schemes.split.SplitScheme"
            )
        self._fleet.begin_attempt(self._settings_json)
        try:
            result = super().estimate_mean(round_index, updates, weights, link)
        except LinkDownError:  # Every sender was lost before the scheme began.
            self._fleet.record_losses()
            aggregate = _create_skipped_aggregate(updates, Cost())
            result = RoundResult(round_index, updates, weights, aggregate, updates, aggregate, updates.senders[:0], "")
        self._is_retried = updates.is_retried and result.aggregate.skipped and self._fleet.has_connected_senders
        aggregates: dict[str, Any] = {
            "aggregate": self._annotate_aggregate(result.aggregate, updates),
            "sent_aggregate": self._annotate_aggregate(result.sent_aggregate, updates),
        }
        return RemoteRoundResult(**vars(result) | aggregates)

    def commit_round(self, used_devices: Ints) -> None:
        super().commit_round(used_devices)
        if not self._is_retried:
            self._fleet.end_round(used_devices.tolist())

    def get_state(self) -> State:
        outcome = self._fleet.privacy_outcome
        return super().get_state() | ({"device_privacy": outcome} if outcome else {})

    def restore(self, state: State) -> None:
        super().restore(state)
        if "device_privacy" in state:
            self._fleet.restore_privacy_outcome(state["device_privacy"])

    def _annotate_aggregate(self, aggregate: Aggregate, updates: RemoteUpdates) -> Aggregate:
        """Add the absent devices to the metrics and to the fault, and the devices' epsilon to the metrics."""
        reasons, metrics = updates.absence_reasons | self._fleet.loss_reasons, dict(aggregate.metrics)
        faults = [f"device {index} was left out: {reasons[index]}" for index in sorted(reasons)]
        if reasons:
            metrics[ABSENT_DEVICES] = sorted(reasons)
        if outcome := self._fleet.privacy_outcome:
            metrics[EPSILON] = outcome["epsilon"]
        return replace(aggregate, fault="; ".join(filter(None, [*faults, aggregate.fault])) or None, metrics=metrics)

    def _encode_updates(
        self, transform: UpdateTransform, updates: Updates, device_states: DeviceStateStore, context: TransformContext
    ) -> Updates:
        if not isinstance(updates, RemoteRows):
            return super()._encode_updates(transform, updates, device_states, context)
        link_info = replace(context.link_info, details={}, read_temperatures_c=None, fleet=None)
        replies = self._fleet.request(ApplyTransform(encode_value(replace(context, link_info=link_info))))
        if not replies:
            raise LinkDownError("every sender was disconnected")
        return RemoteRows(updates.senders, next(iter(replies.values())).length)

    def _run_scheme(self, round_index: int, updates: Updates, weights: Floats, link: Link) -> Aggregate:
        """Whenever a sender is lost, repeat the scheme without it, with the other senders' weights renormalized.

        The transforms are not repeated, so a device stages its state, and spends privacy budget, only once.
        """
        if not isinstance(updates, RemoteRows):
            return super()._run_scheme(round_index, updates, weights, link)
        if not updates.length:
            return Aggregate(np.empty(0), Cost(), len(weights))
        fleet, cost, byte_count = self._fleet, Cost(), 0
        fleet.record_losses()
        while (row_mask := ~fleet.get_lost_mask(updates.senders)).any():
            rows = RemoteRows(updates.senders[row_mask], updates.length)
            weight_factor = 1 / float(weights[row_mask].sum())
            aggregate = self._run_attempt(round_index, rows, weight_factor * weights[row_mask], link)
            cost, byte_count = cost + aggregate.cost, byte_count + aggregate.side_information_bytes
            if aggregate.fault:  # A killed device may be the cause, and is disconnected only after a timeout.
                fleet.wait_for_senders()
            fleet.record_losses()
            if not fleet.get_lost_mask(rows.senders).any():
                aggregate = replace(aggregate, cost=cost, side_information_bytes=byte_count)
                return aggregate if row_mask.all() else _insert_lost_senders(aggregate, row_mask, weight_factor)
            cost += Cost(resends=int(aggregate.cost.payload_uses > 0))
        return _create_skipped_aggregate(updates, cost)

    def _run_attempt(self, round_index: int, rows: RemoteRows, weights: Floats, link: Link) -> Aggregate:
        assert isinstance(self._scheme, SplitScheme)
        counter = SideInformationCounter(link)
        restrict_states(counter, self._scheme.fixed_masks)
        uplink = RemoteUplink(counter, rows, self._fleet)
        try:
            aggregate = self._scheme.estimate_mean(uplink, weights, create_rng(self._seed, "scheme", round_index))
        except LinkDownError as error:
            aggregate = replace(_create_skipped_aggregate(rows, error.cost), fault=str(error))
        if not np.isfinite(aggregate.estimate).all():
            raise AirsumError("the scheme's estimate is not finite")
        byte_count = counter.byte_count + FLOAT_BYTES * uplink.standardization_float_count
        return replace(aggregate, side_information_bytes=aggregate.side_information_bytes + byte_count)


def _create_skipped_aggregate(rows: RemoteRows, cost: Cost) -> Aggregate:
    return Aggregate(np.zeros(rows.length), cost, 0, arriving_weight=np.zeros(len(rows.senders)), skipped=True)


def _insert_lost_senders(aggregate: Aggregate, row_mask: Numbers, weight_factor: float) -> Aggregate:
    """Return `aggregate`, which covers the senders in `row_mask`, with an entry for every sender of the round.

    `weight_factor` is the ratio of a remaining sender's weight to its original one.
    """
    arriving_weight = np.zeros(len(row_mask))
    arriving_weight[row_mask] = weight_factor * (1 if aggregate.arriving_weight is None else aggregate.arriving_weight)
    metrics: Metrics = {}
    for name, value in aggregate.metrics.items():
        is_by_sender = isinstance(value, list | np.ndarray) and getattr(name, "dims", (SENDER,)) == (SENDER,)
        if is_by_sender and len(value) == row_mask.sum():
            entries = np.full(len(row_mask), 0.0 if name == DEVICE_ENERGY else None)
            entries[row_mask] = value
            metrics[name] = entries.tolist()
    return replace(aggregate, arriving_weight=arriving_weight, metrics=aggregate.metrics | metrics)
