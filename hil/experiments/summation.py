"""Sums arbitrary vectors over the air, without training."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from hil.aggregation.integer_rows import IntegerRows
from hil.aggregation.observer import NULL_OBSERVER
from hil.aggregation.scores import EXACT_NMSE_DB, NMSE_DB, PREDICTED_NMSE_DB
from hil.aggregation.task import VectorTask
from hil.arrays import Floats, Numbers
from hil.errors import BenchError, InputError
from hil.experiments.configuration.experiment import load_setup
from hil.experiments.observers.recording import RecordingObserver
from hil.link import Cost, Level, Metrics
from hil.results.recordings import DEFAULT_LIMIT_MB
from hil.results.recordings.directory import RecordingDirectory
from hil.results.recordings.metadata import SumScaling
from hil.settings import FileOrContent, Overrides
from hil.settings.overrides import validate_override_sections
from hil.updates import Dense

OVERFLOW_MARGIN = 4
"""The result's dtype must represent this multiple of the largest possible sum, as a margin for noise."""


@dataclass(frozen=True)
class Sum:
    """An estimated sum, with its error and its cost.

    Attributes:
        values: Floats, or the exact integers if the rows are integers and the scheme is `digital_sum`.
        nmse_db: The error power over the true sum's power, or None if the true sum is zero.
        predicted_nmse_db: The NMSE that the scheme expected, if it reports one.
        level: The bench's level, such as `symbol`.
        participants: The number of rows that arrived with more than half of their weight.
        cost: The air time, the energy and the other costs.
        metrics: The scheme's own values.
        arriving_weight: Each row's weight in `values`, (devices,), if the scheme reports it. 1 is exact, and 0 is a
            missing row.
        instead_of_sum: A description of `values` if the scheme does not estimate a sum, and otherwise empty.
    """

    values: Numbers
    nmse_db: float | None
    predicted_nmse_db: float | None
    level: Level
    participants: int
    cost: Cost
    metrics: Metrics
    arriving_weight: Floats | None
    instead_of_sum: str


def sum_vectors(
    vectors: ArrayLike,
    bench: FileOrContent | None = None,
    *,
    overrides: Overrides | None = None,
    record: Path | str | None = None,
    record_limit_mb: float = DEFAULT_LIMIT_MB,
    name: str = "vectors",
) -> Sum:
    """Estimate the sum of the rows of `vectors` over the air.

    Args:
        vectors: Real, (devices, length). Device k transmits row k.
        bench: A path or a dict. The default is the mirror paper's bench.
        overrides: May set `seed`, `scheme.*` and `bench.*`.
        record: A directory for recordings of the bursts.
        record_limit_mb: The size limit of the recordings.
        name: The name of `vectors` in error messages.

    Returns:
        The sum, with its error and its cost.

    Raises:
        InputError: A setting is invalid, or `vectors` is not finite, does not fit the bench or overflows.
        BenchError: The bench failed, or the round has a fault.
    """
    rows = validate_rows(vectors, name)
    validate_override_sections(overrides or {}, ("seed", "scheme", "bench"), "a sum")
    setup, row_count = load_setup({}, bench, overrides, "sum"), len(rows)
    is_exact = rows.dtype.kind != "f" and setup.create_scheme().sums_integers_exactly
    integers = IntegerRows.from_array(rows, name) if is_exact else None
    rows = integers.rows if integers else rows.astype(np.float32 if rows.dtype == np.float32 else float, copy=False)
    # Squares of values far from 1 would overflow or underflow.
    peak_magnitude = 1.0 if integers else float(max(rows.max(), -rows.min())) or 1.0
    if not np.isfinite(row_count * peak_magnitude * OVERFLOW_MARGIN):
        raise InputError(
            f"{name}: the sum of {row_count} rows with values up to {peak_magnitude:.3g} could overflow; "
            "scale them down"
        )
    total = SumScaling(
        factor=row_count * peak_magnitude,
        double=rows.dtype == float or row_count * peak_magnitude * OVERFLOW_MARGIN > float(np.finfo("f").max),
    )
    updates, weights = (
        Dense(np.divide(rows, peak_magnitude, dtype=np.float64), np.arange(row_count)),
        np.full(row_count, 1 / row_count),
    )
    observer = NULL_OBSERVER
    if record is not None:
        observer = RecordingObserver(setup.bench, RecordingDirectory(Path(record), record_limit_mb), total)
    with setup.open_bench(observer) as link:
        if row_count > link.info.devices:
            raise InputError(
                f"{name} has {row_count} rows, but {setup.bench_source.name} has {link.info.devices} devices"
            )
        completed = setup.create_round_loop(link).run_round(1, VectorTask(updates, weights), observer)
        aggregate = completed.result.aggregate
        if aggregate.fault or aggregate.skipped:
            raise BenchError(f"there is no sum: {aggregate.fault or 'the scheme skipped it'}")
    with np.errstate(over="ignore"):
        values = integers.restore_sum(aggregate.estimate) if integers else total.scale_mean(aggregate.estimate)
    if not np.isfinite(values).all():
        raise InputError(f"{name}: the sum with its noise overflows {values.dtype}; scale the rows down")
    nmse_db = completed.record[NMSE_DB]
    if integers and np.array_equal(np.rint(aggregate.estimate * row_count), rows.sum(axis=0)):
        nmse_db = EXACT_NMSE_DB if values.any() else None  # The round's score includes the float64 mean's rounding.
    return Sum(
        values=values,
        nmse_db=nmse_db,
        predicted_nmse_db=completed.record[PREDICTED_NMSE_DB],
        level=link.info.level,
        participants=aggregate.participants,
        cost=aggregate.cost,
        metrics=aggregate.metrics,
        arriving_weight=aggregate.arriving_weight,
        instead_of_sum=completed.result.instead_of_mean,
    )


def validate_rows(vectors: ArrayLike, name: str) -> Numbers:
    """Return `vectors` as a finite real array of shape (devices, length). `name` labels it in the errors."""
    rows = np.asarray(vectors)
    if rows.ndim != 2 or not rows.size or rows.dtype.kind not in "fiub":
        raise InputError(f"{name} must be real with the shape (devices, length), not {rows.dtype} {rows.shape}")
    finite = np.isfinite(rows).all(axis=1)
    if not finite.all():
        raise InputError(f"{name}: the row of device {finite.argmin()} is not finite")
    return rows
