"""Checks that each mirror changes the channel gains, and measures the settling time."""

from collections.abc import Iterator

import numpy as np

from hil.arrays import Floats, Numbers
from hil.bench.doctor.results import CheckResult
from hil.phy.link import RadioLink
from hil.radios.settings import RadioSettings

SIGNIFICANCE_RATIO = 10.0
"""A squared change is significant above this multiple of its expected value for a dead mirror. A design choice."""
PASS_COUNTS = 2, 12
"""The numbers of passes over the states. The longer measurement follows if a change is not significant, because
movement in the room or noise can mask a working mirror."""
MIN_RELATIVE_CHANGE = 1e-4
"""Smallest significant change, as a fraction of the mean power gain. A design choice."""
MAX_STATES = 16


def check_mirrors(link: RadioLink, settings: RadioSettings, *, measure_settling: bool) -> Iterator[CheckResult]:
    """Yield the result of `mirror states` and, if `measure_settling` is set, that of `mirror settling`.

    Each mirror is switched on alone. A bench that has only a list of known states is measured in those instead.
    """
    known_states = link.info.known_states
    base_state, *other_states = (
        known_states[:MAX_STATES] if known_states else [0, *(1 << bit for bit in range(link.info.mirror_count))]
    )
    if not other_states:
        return
    labels = [f"state {state}" if known_states else f"mirror {index}" for index, state in enumerate(other_states)]
    changes, significant_mask = _measure_gain_changes(link, [base_state, *other_states])
    changes_db = 10 * np.log10(changes + 1e-12)
    dead_labels = [label for label, is_significant in zip(labels, significant_mask, strict=True) if not is_significant]
    values = {"changes_db": dict(zip(labels, changes_db.tolist(), strict=True)), "dead": dead_labels}
    remedy = "check the wiring and the diodes' bias, and move the mirrors nearer to the antennas"
    if len(dead_labels) == len(other_states):
        yield CheckResult("mirror states", "fail", "the mirrors change nothing in the measured gains", remedy, values)
        return
    if dead_labels:
        yield CheckResult("mirror states", "warn", f"no change is seen from {', '.join(dead_labels)}", remedy, values)
    else:
        summary = f"each changes the gains, by {changes_db.min():.0f} to {changes_db.max():.0f} dB of their power"
        yield CheckResult("mirror states", "pass", summary, values=values)
    if measure_settling:
        yield _check_settling_time(
            link.measure_mirror_delay_s(base_state, other_states[int(changes.argmax())]), settings
        )


def _measure_gain_changes(link: RadioLink, states: list[int]) -> tuple[Floats, Numbers]:
    """Sound `states`, and return the change of each from the first, and a significance mask."""
    for pass_count in PASS_COUNTS:
        gains = link.sound(np.tile(states, pass_count), repeats=1).gains.reshape(-1, pass_count, len(states))
        changes, significant_mask = _compute_gain_changes(gains)
        # Clock phase noise perturbs the angles of the gains, but not their magnitudes.
        significant_mask |= _compute_gain_changes(np.abs(gains))[1]
        if significant_mask.all():
            break
    return changes, significant_mask


def _compute_gain_changes(gains: Numbers) -> tuple[Floats, Numbers]:
    """Return each state's squared distance from the first, relative to the mean power, and a significance mask.

    `gains` is (devices, passes, states), in the order of measurement.
    """
    normalized_gains = gains / np.sqrt(np.mean(np.abs(gains) ** 2))
    means = normalized_gains.mean(axis=1)
    changes = np.mean(np.abs(means[:, 1:] - means[:, :1]) ** 2, axis=0)
    # Two states of one pass differ by the same noise as consecutive passes, and by less drift.
    pass_variance = float(np.mean(np.abs(np.diff(normalized_gains, axis=1)) ** 2))
    return changes, changes > max(SIGNIFICANCE_RATIO * pass_variance / gains.shape[1], MIN_RELATIVE_CHANGE)


def _check_settling_time(delay_s: float | None, settings: RadioSettings) -> CheckResult:
    if delay_s is None:
        remedy = "make the mirrors' effect stronger; if they move slowly, set mirrors.settle_s from their data sheet"
        return CheckResult("mirror settling", "warn", "no sudden change was seen after a command", remedy)
    summary = (
        f"{delay_s * 1e3:.1f} ms from a command to steady gains; the guard is {settings.mirror_guard_s * 1e3:g} ms"
    )
    values = {"delay_s": delay_s}
    if delay_s > settings.mirror_guard_s:
        remedy = f"set mirror_guard_s to {delay_s + settings.block_s:.3f}"
        return CheckResult("mirror settling", "warn", summary, remedy, values)
    return CheckResult("mirror settling", "pass", summary, values=values)
