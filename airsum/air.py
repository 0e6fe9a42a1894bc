"""Over-the-air averaging for a custom training loop: `connect` and the `Air` that it yields."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from airsum.channel_estimates import measure_gains, validate_states
from airsum.exact_tensors import TensorNames
from airsum.pipeline_cache import PipelineCache
from airsum.structures import FlattenedUpdates
from hil.aggregation.integer_rows import IntegerRows
from hil.aggregation.round_loop import FAULT
from hil.aggregation.round_result import RoundResult
from hil.aggregation.task import VectorTask
from hil.arrays import Complexes, Floats, Ints, Numbers
from hil.errors import BenchError, InputError
from hil.experiments.configuration.experiment import Experiment, Setup, load_setup
from hil.experiments.summation import validate_rows
from hil.link import Link
from hil.results.rounds_log import RoundRecord
from hil.settings import FileOrContent
from hil.settings.overrides import validate_override_sections
from hil.updates import Dense

if TYPE_CHECKING:
    import pandas as pd


FLOAT32_POWER_RANGE = 1e-24, 1e24
"""Outside this range of mean squares, the updates' squares could underflow or overflow float32, so float64 is used."""
WEIGHT_FIT_INTERVAL = 20
"""The true weights are fitted in round 1 and then at this interval, because a fit can cost more than its round."""


@contextmanager
def connect(bench: FileOrContent | None = None, seed: int = 0, **keys: Any) -> Iterator[Air]:
    """Open a bench for a `with` block. Every radio is muted on exit, also after an exception.

    Args:
        bench: A bench file or dict. The default is the mirror paper's simulated bench, with 20 devices.
        seed: The seed of a simulated channel and its noise.
        **keys: `scheme`, `compression`, `privacy` and `max_skipped_rounds`, as in an experiment file. With `privacy`,
            `rounds` is the number of calls of `mean` over which the budget is spread.

    Yields:
        The open bench, whose `mean` and `sum` aggregate over the air.

    Raises:
        InputError: A setting or an argument is invalid.
        BenchError: The bench cannot be opened.
    """
    validate_override_sections(
        keys, ("scheme", "compression", "privacy", "rounds", "max_skipped_rounds", "bench"), "a connection"
    )
    setup = load_setup({"seed": seed}, bench, keys)
    _validate_round_count(setup.experiment)
    with setup.open_bench() as link:
        air = Air(setup, link)
        try:
            yield air
        finally:
            air.is_open = False


class Air:
    """An open bench and its aggregation scheme. Each call of `mean` is one round.

    Attributes:
        devices: The bench's device count.
        rounds: Each round's cost and error metrics, with the keys that a run stores.
        seed: The `seed` argument of `connect`.
        is_open: Whether the `with` block of `connect` is still running.
        is_private: Whether `connect` was given `privacy`.
    """

    def __init__(self, setup: Setup, link: Link) -> None:
        self.devices = link.info.devices
        self.rounds: list[RoundRecord] = []
        self.seed = setup.experiment.seed
        self.is_open = True
        self.is_private = setup.experiment.privacy is not None
        self._round_loop = setup.create_round_loop(link)
        self._pipeline_cache = PipelineCache(
            lambda call_setup: call_setup.create_pipeline(link.info, self._round_loop.privacy)
        )
        self._setup, self._link, self._sounded_round_index = setup, link, 0
        scheme = setup.create_scheme()
        self._sums_integers_exactly = scheme.sums_integers_exactly and not (
            self.is_private or setup.create_transforms(scheme)
        )
        self._thread_controller = ThreadpoolController()
        self._fleet = link.info.fleet

    @property
    def table(self) -> pd.DataFrame:
        """`rounds` as a data frame, with one row for each round."""
        import pandas as pd

        return pd.DataFrame(self.rounds)

    def mean[Update](
        self,
        updates: Sequence[Update],
        weights: ArrayLike | None = None,
        senders: ArrayLike | None = None,
        *,
        exact: TensorNames = (),
        scheme: object = None,
    ) -> Update:
        """Estimate the weighted mean of the updates over the air, and return it with their structure and dtypes.

        A tensor that is zero on every device is not sent. Integers and batch-norm statistics are averaged exactly, as
        side information, over the devices that arrive. A round that is skipped as corrupted is retransmitted, up to
        `max_skipped_rounds` times.

        Args:
            updates: One for each device: a state dict, a tensor, an array, or a list of those. Send the changes of the
                weights rather than the weights, since the noise scales with the transmitted values.
            weights: One for each update, such as its sample count. They are normalized to sum to 1. Default: uniform.
            senders: The device index of each update. Default: 0, 1, 2 and so on.
            exact: Additional tensors to average exactly: dict keys, list indices, paths such as `"encoder/3"`,
                or patterns such as `"*.scale"`.
            scheme: The scheme for this call, in any form that `connect` takes. Default: that of `connect`. The radios
                stay open, and each scheme keeps its own state between its calls.

        Raises:
            InputError: An argument is invalid, the bench is closed, or the privacy budget is spent.
            BenchError: The bench failed, or `max_skipped_rounds` consecutive rounds were skipped.
        """
        if not self.is_open:
            raise InputError("the bench is closed; call mean inside the `with` block")
        setup = self._setup if scheme is None else self._setup.replace_scheme(scheme)
        if isinstance(updates, Mapping) or not len(update_list := list(updates)):
            raise InputError("updates must be a list with one update for each device")
        normalized_weights, devices = (
            _normalize_weights(weights, len(update_list)),
            self._validate_senders(senders, len(update_list)),
        )
        weighted_indices = [index for index in np.argsort(devices) if normalized_weights[index]]
        sender_indices = np.array(weighted_indices)
        if self.is_private and np.ptp(normalized_weights[sender_indices]):
            raise InputError("privacy: unequal weights, such as sample counts, would be disclosed; omit weights")
        flattened = FlattenedUpdates.from_updates(update_list, sender_indices, exact, is_private=self.is_private)
        rows, sender_weights = Dense(flattened.rows, devices[sender_indices]), normalized_weights[sender_indices]
        # NumPy's idle threads would compete with PyTorch's.
        with self._thread_controller.limit(limits=1, user_api="blas"):
            if rows.length:
                rows = _validate_range(rows, sender_indices)
                self._round_loop.pipeline = self._pipeline_cache.get_pipeline(flattened.structure, setup)
                self._round_loop.pipeline.layout = flattened.layout
            result = self._run_until_used(
                VectorTask(rows, sender_weights, _score_result, flattened.side_information_bytes)
            )
        exact_weights = sender_weights * np.isin(rows.senders, result.used_devices)
        mean: Update = flattened.restore_mean(result.aggregate.estimate, exact_weights)
        return mean

    def sum(self, rows: ArrayLike, senders: ArrayLike | None = None) -> Numbers:
        """Add `rows` over the air in one round.

        Args:
            rows: Real, (devices, length).
            senders: The device index of each row. Default: 0, 1, 2 and so on.

        Returns:
            An estimate in float64, (length,). Integer rows give their exact integer sum if the scheme is `digital_sum`,
            without compression or privacy.

        Raises:
            InputError: As in `mean`, or an exact sum overflows its dtype.
            BenchError: As in `mean`, or the round has a fault.
        """
        values = validate_rows(rows, "rows")
        is_exact = self._sums_integers_exactly and values.dtype.kind != "f"
        integers = IntegerRows.from_array(values, "rows") if is_exact else None
        mean = self.mean(list(integers.rows if integers else values.astype(float)), senders=senders)
        if fault := self.rounds[-1].get(FAULT):
            raise BenchError(f"there is no sum: {fault}")
        return integers.restore_sum(mean) if integers else np.asarray(mean * len(values))

    def receive_mean(self, senders: ArrayLike | None = None) -> Any:
        """On a remote bench, return the weighted mean of the devices' next updates, in the form that they sent.

        It waits for each device's `send_update` until the bench's `deadline_s` after the first. If a device is lost
        within the round, the others send again. The mean is that of the remaining devices, and the entry of `rounds`
        lists the others as `absent_devices`, with the reasons in `fault`.

        Args:
            senders: The indices of the devices that take part. Default: all.

        Raises:
            InputError: `senders` is invalid, or the bench is closed or not remote.
            BenchError: As in `mean`.
        """
        from airsum.forms import rebuild_updates  # It imports MessagePack.

        if not self.is_open:
            raise InputError("the bench is closed; call receive_mean inside the `with` block")
        if (fleet := self._fleet) is None:
            raise InputError("receive_mean requires a bench with `backend: remote`; on this one, call mean")
        if not (sender_count := self.devices if senders is None else np.size(senders)):
            raise InputError("senders must list at least one device")
        devices = self._validate_senders(senders, sender_count)
        try:
            while True:  # `run_round` raises BenchError after `max_skipped_rounds` consecutive skips.
                if not fleet.has_connected_senders:
                    updates = replace(fleet.collect_updates(devices), is_retried=True)
                    flattened, weights = rebuild_updates(updates), updates.weights / updates.weights.max()
                    self._round_loop.pipeline = self._pipeline_cache.get_pipeline(flattened.structure, self._setup)
                    self._round_loop.pipeline.layout = flattened.layout
                    task = VectorTask(updates, weights / weights.sum(), _score_result, flattened.side_information_bytes)
                completed = self._round_loop.run_round(len(self.rounds) + 1, task)
                self.rounds.append(completed.json_record)
                if not (result := completed.result).aggregate.skipped:
                    exact_weights = task.weights * np.isin(updates.senders, result.used_devices)
                    return flattened.restore_mean(result.aggregate.estimate, exact_weights)
        finally:
            fleet.end_round(())

    def estimate_channel(self, states: ArrayLike | None = None) -> Complexes:
        """Measure the channel that the next round will use. This is no round, and its cost is not in `rounds`.

        Args:
            states: The mirror masks to measure. Default: all.

        Returns:
            The complex gains, (devices, states). Those of a device whose radio cannot be detected are zero.

        Raises:
            InputError: `states` is invalid, or the bench is closed.
            BenchError: The bench failed.
        """
        if not self.is_open:
            raise InputError("the bench is closed; call estimate_channel inside the `with` block")
        state_array = validate_states(states, self._link.info)
        if self._sounded_round_index <= len(self.rounds):
            self._sounded_round_index = len(self.rounds) + 1
            self._link.begin_round(self._sounded_round_index)
        return measure_gains(self._link, state_array)

    def _run_until_used(self, task: VectorTask) -> RoundResult:
        while True:  # `run_round` raises BenchError after `max_skipped_rounds` consecutive skips.
            completed = self._round_loop.run_round(len(self.rounds) + 1, task)
            self.rounds.append(completed.json_record)
            if not completed.result.aggregate.skipped:
                return completed.result

    def _validate_senders(self, senders: ArrayLike | None, update_count: int) -> Ints:
        if update_count > self.devices:
            raise InputError(f"there are {update_count} updates, but the bench has {self.devices} devices")
        devices = np.arange(update_count) if senders is None else np.asarray(senders)
        if devices.shape != (update_count,) or len(set(devices.tolist()) & set(range(self.devices))) < update_count:
            raise InputError(f"senders must be {update_count} distinct device indices from 0 to {self.devices - 1}")
        return devices.astype(int)


def _validate_round_count(experiment: Experiment) -> None:
    privacy = experiment.privacy
    if privacy is None and experiment.rounds:
        raise InputError("rounds has no meaning for a connection without privacy, whose budget it spreads")
    if privacy and privacy.epsilon and not (privacy.rounds or experiment.rounds):
        raise InputError("privacy.epsilon requires rounds, the number of calls of mean over which it is spread")


def _score_result(result: RoundResult) -> RoundRecord:
    is_fit_due = (result.round_index - 1) % WEIGHT_FIT_INTERVAL == 0
    return result.compute_scores() if is_fit_due else result.compute_nmse_metrics()


def _validate_range(rows: Dense, update_indices: Ints) -> Dense:
    """Return `rows` in a dtype that can represent their squares. `update_indices` label the rows in the error."""
    with np.errstate(over="ignore", invalid="ignore"):
        powers = rows.mean_squares()
        if not FLOAT32_POWER_RANGE[0] < powers.max() < FLOAT32_POWER_RANGE[1]:
            rows = Dense(rows.rows.astype(float), rows.senders)
            powers = rows.mean_squares()
    if not (is_finite := np.isfinite(powers)).all():
        raise InputError(f"update {update_indices[is_finite.argmin()]} is not finite, or too large to be squared")
    return rows


def _normalize_weights(weights: ArrayLike | None, update_count: int) -> Floats:
    try:
        raw_weights = np.ones(update_count) if weights is None else np.asarray(weights, dtype=float)
    except TypeError, ValueError:
        raw_weights = np.empty(0)
    if raw_weights.shape != (update_count,) or not ((raw_weights >= 0).all() and 0 < raw_weights.sum() < np.inf):
        raise InputError(f"weights must be {update_count} non-negative numbers, not all zero; found {weights!r:.60}")
    normalized: Floats = raw_weights / raw_weights.sum()
    return normalized
