"""Trial sums of random vectors, which determine the kind of aggregation that a bench supports."""

import numpy as np

from hil.arrays import Floats
from hil.bench.doctor.results import Capability, CheckResult
from hil.errors import BenchError
from hil.link import Link
from hil.schemes.base import Aggregate
from hil.schemes.registry import make_scheme
from hil.seeds import create_rng
from hil.updates import Dense

VECTOR_LENGTH = 20_000
MAX_DEVICE_COUNT = 16
SOUNDED_STATE_COUNT = 16
MEDIAN_SUM_COUNT, MEDIAN_VECTOR_LENGTH = 7, 100_000
WARN_NMSE_DB, FAIL_NMSE_DB = -25.0, -15.0
"""The trial sum warns, or fails, above these NMSEs. The second is the schemes' default tolerance."""
MIN_VOTE_AGREEMENT = 0.8
"""Minimum fraction of unanimous votes that must be decoded correctly. A design choice: signals with random phases
sometimes cancel, and chance gives 0.5."""


def _aggregate_mean(link: Link, rows: Floats, **scheme_settings: object) -> Aggregate:
    device_indices = np.arange(len(rows))
    weights = np.full(len(rows), 1 / len(rows))
    scheme = make_scheme(scheme_settings, task="sum")
    return scheme.aggregate(Dense(rows, device_indices), weights, link, create_rng(0, "doctor"))


def _measure_sum(link: Link, rows: Floats, packing: str) -> tuple[float, str | None]:
    """Return the NMSE in dB of the mean of `rows`, (devices, length), and the scheme's fault message or None."""
    aggregate = _aggregate_mean(link, rows, kind="mirror", packing=packing, max_sounded_states=SOUNDED_STATE_COUNT)
    true_mean = rows.mean(axis=0)
    return float(
        10 * np.log10(np.mean((aggregate.estimate - true_mean) ** 2) / np.mean(true_mean**2) + 1e-30)
    ), aggregate.fault


def _generate_vectors(link: Link, length: int) -> Floats:
    device_count = min(link.info.transmitters, MAX_DEVICE_COUNT)
    return create_rng(0, "doctor's vectors").standard_normal((device_count, length), dtype=np.float32)


def measure_median_nmse_db(link: Link) -> float:
    """Return the median NMSE of several long real-axis sums. Free-running clocks vary short sums by several dB."""
    rows = _generate_vectors(link, MEDIAN_VECTOR_LENGTH)
    return float(np.median([_measure_sum(link, rows, "real")[0] for _ in range(MEDIAN_SUM_COUNT)]))


def check_trial_sums(link: Link, *, include_iq: bool) -> tuple[CheckResult, Capability]:
    """Return the result of the check `trial sum`, and the bench's capability.

    A real-axis sum is followed by an I/Q sum if it is usable and `include_iq` is set, or by a majority vote if it is
    not usable.
    """
    rows, remedy = _generate_vectors(link, VECTOR_LENGTH), "resolve the warnings above"
    try:
        nmse_db, fault = _measure_sum(link, rows, "real")
        values, summary = {"nmse_db": nmse_db}, f"NMSE {nmse_db:.1f} dB on the real axis"
        if include_iq and nmse_db <= FAIL_NMSE_DB:
            values["iq_nmse_db"], _ = _measure_sum(link, rows, "iq")
            summary += f", {values['iq_nmse_db']:.1f} dB on I/Q"
        summary += f", from {len(rows)} transmitters"
        if fault:
            cause, _, remedy = fault.partition("; ")
            summary += f"; {cause}"
    except BenchError as error:
        values, summary = {}, str(error)
    if values.get("nmse_db", 0) > FAIL_NMSE_DB:
        return CheckResult("trial sum", "fail", summary, remedy, values), "majority_vote" if _supports_majority_vote(
            link, rows
        ) else "none"
    capability: Capability = "iq" if values.get("iq_nmse_db", 0) <= FAIL_NMSE_DB else "real"
    if values["nmse_db"] > WARN_NMSE_DB:
        return CheckResult("trial sum", "warn", summary, f"raise the SNR, and {remedy}", values), capability
    return CheckResult("trial sum", "pass", summary, values=values), capability


def _supports_majority_vote(link: Link, rows: Floats) -> bool:
    """Return whether a unanimous majority vote is decoded with at least `MIN_VOTE_AGREEMENT`."""
    try:
        estimate = _aggregate_mean(link, np.tile(rows[0], (len(rows), 1)), kind="majority_vote").estimate
    except BenchError:
        return False
    return bool(np.mean(np.sign(estimate) == np.sign(rows[0])) >= MIN_VOTE_AGREEMENT)
