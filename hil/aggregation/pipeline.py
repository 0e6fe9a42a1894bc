"""The path of a round's updates: through the transforms, over the link, and back through the transforms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hil.aggregation.round_result import RoundResult
from hil.aggregation.side_information import SideInformationCounter
from hil.aggregation.transforms.base import TensorLayout, TransformContext, UpdateTransform, fit_layout
from hil.aggregation.validation import aggregate_with_validation
from hil.arrays import Floats, Ints
from hil.errors import AirsumError, InputError
from hil.learning.device_state import DeviceStateStore
from hil.link import Cost, Link, Metrics, State
from hil.schemes.base import FLOAT_BYTES, Aggregate, Scheme
from hil.seeds import create_rng
from hil.updates import Updates


class AggregationPipeline:
    """A scheme and its transforms, with all state that is specific to one sequence of updates."""

    def __init__(self, scheme: Scheme, transforms: Sequence[UpdateTransform], seed: int) -> None:
        self._scheme, self._seed = scheme, seed
        self.instead_of_mean = scheme.instead_of_mean
        self._stages = [(transform, DeviceStateStore()) for transform in transforms]
        self.layout: TensorLayout = ()
        """The tensors of an update. The caller sets it, if it knows them."""

    def estimate_mean(self, round_index: int, updates: Updates, weights: Floats, link: Link) -> RoundResult:
        """Estimate the mean of `updates` with `weights`, (sender_count,). Device states are staged, not committed."""
        sent_updates, decoders = updates, list[tuple[UpdateTransform, TransformContext]]()
        scorers, noise_budget = list[Callable[[], Metrics]](), None
        for transform, device_states in self._stages:
            device_states.discard_round()
            if updates.length:
                length, layout = sent_updates.length, fit_layout(self.layout, sent_updates.length)
                context = TransformContext(round_index, self._seed, link.info, updates.senders, weights, length, layout)
                context = replace(context, broadcast=transform.create_broadcast(context))
                encoded_updates = self._encode_updates(transform, sent_updates, device_states, context)
                scorers.append(partial(transform.score_round, sent_updates, encoded_updates, context))
                noise_budget = noise_budget or transform.get_noise_budget(encoded_updates.length, context)
                sent_updates = encoded_updates
                decoders.append((transform, context))
        self._scheme.set_noise_budget(noise_budget)
        aggregate = sent_aggregate = self._run_scheme(round_index, sent_updates, weights, link)
        for transform, context in reversed(decoders):
            aggregate = _decode_aggregate(transform, aggregate, context)
        used_devices = _find_used_devices(aggregate, updates.senders)
        return RoundResult(
            round_index=round_index,
            updates=updates,
            weights=weights,
            aggregate=aggregate,
            sent_updates=sent_updates,
            sent_aggregate=sent_aggregate,
            used_devices=used_devices,
            instead_of_mean=self.instead_of_mean,
            broadcast_value_count=sum(_count_values(context.broadcast) for _, context in decoders),
            transform_scorers=scorers,
        )

    def commit_round(self, used_devices: Ints) -> None:
        """Commit the staged states of `used_devices`, and discard those of the other senders."""
        for _, device_states in self._stages:
            device_states.commit_round(used_devices.tolist())

    def get_state(self) -> State:
        transform_states = [
            {"server": transform.get_state(), "devices": device_states.get_state()}
            for transform, device_states in self._stages
        ]
        return {"scheme": self._scheme.state()} | ({"transforms": transform_states} if self._stages else {})

    def restore(self, state: State) -> None:
        if len(state.get("transforms", ())) != len(self._stages):
            raise InputError("the run was started with other compression or privacy settings; choose another --out")
        self._scheme.restore(state["scheme"])
        for (transform, device_states), stored in zip(self._stages, state.get("transforms", ()), strict=True):
            transform.restore(stored["server"])
            device_states.restore(stored["devices"])

    def _encode_updates(
        self, transform: UpdateTransform, updates: Updates, device_states: DeviceStateStore, context: TransformContext
    ) -> Updates:
        return transform.encode_update(updates, device_states, context)

    def _run_scheme(self, round_index: int, updates: Updates, weights: Floats, link: Link) -> Aggregate:
        if not updates.length:
            return Aggregate(np.empty(0), Cost(), len(weights))
        counter, rng = SideInformationCounter(link), create_rng(self._seed, "scheme", round_index)
        aggregate = aggregate_with_validation(self._scheme, updates, weights, counter, rng)
        return replace(aggregate, side_information_bytes=aggregate.side_information_bytes + counter.byte_count)


def _count_values(broadcast: object) -> int:
    if isinstance(broadcast, Mapping):
        return sum(map(_count_values, broadcast.values()))
    return np.asarray(broadcast).size


def _decode_aggregate(transform: UpdateTransform, aggregate: Aggregate, context: TransformContext) -> Aggregate:
    byte_count = aggregate.side_information_bytes + FLOAT_BYTES * _count_values(context.broadcast)
    aggregate = replace(aggregate, side_information_bytes=byte_count)
    aggregate = transform.observe_aggregate(aggregate, context)
    if aggregate.skipped:
        return aggregate
    aggregate = transform.decode_mean(aggregate, context)
    if aggregate.estimate.shape != (context.length,):
        raise AirsumError(
            f"{type(transform).__name__}.decode_mean returned an estimate of shape {aggregate.estimate.shape}, "
            f"not {(context.length,)}"
        )
    return aggregate


def _find_used_devices(aggregate: Aggregate, senders: Ints) -> Ints:
    if aggregate.skipped:
        return senders[:0]
    return senders if aggregate.arriving_weight is None else senders[np.flatnonzero(aggregate.arriving_weight)]
