"""Checks of the noise floor, the received levels and clipping, with suggested gains."""

import math
from collections.abc import Iterator
from statistics import median

from hil.bench.doctor.results import CheckResult
from hil.bench.pluto import PlutoBench
from hil.link import Metrics
from hil.phy.diagnostics.health import Health, TransmitterHealth
from hil.radios.pluto.connection import MUTED_DB
from hil.radios.pluto.settings import LOW_NOISE_GAIN_DB

QUANTIZATION_LIMITED_DBFS = -70.0
"""Noise below this is within 4 dB of a 12-bit converter's quantization noise."""
MAX_NOISE_DBFS = -40.0
"""A higher noise floor causes a warning. A design choice."""
TARGET_TOTAL_DBFS = -18.0
"""Target level of all transmitters together, chosen to leave headroom for peaks and for stronger mirror states."""
WARN_SNR_DB, FAIL_SNR_DB = 20.0, 3.0
"""A transmitter's level check warns, or fails, below these SNRs. Design choices."""
MAX_LEVEL_SPREAD_DB = 25.0
"""A transmitter this far below the strongest is probably received only by connector leakage, unless its gain can make
up the difference. A design choice."""
BALANCING_SPREAD_DB = 20.0
"""Beyond this difference of levels, a strong transmitter's distortion disturbs the measurements of a weak one."""
MIN_BALANCED_SNR_DB = 30.0
"""Balancing lowers no transmitter below this SNR."""
MIN_GAIN_STEP_DB = 6
"""A smaller change of gain does not explain a failed check. A design choice."""
MIN_DRIVE_DB = -3.0
"""A lower drive level counts as a back-off to avoid clipping, unless `target_snr_db` is set. A design choice."""
MAX_RECEIVE_GAIN_DB = 62
"""The highest receive gain that a Pluto accepts in every band."""
TARGET_NOISE_DBFS = -60.0
"""Noise at this level dominates the quantization noise, so more receive gain would not raise the SNR."""


def compute_target_dbfs(transmitter_count: int) -> float:
    """Return the level to which the suggested gains bring each transmitter."""
    return TARGET_TOTAL_DBFS - 10 * math.log10(transmitter_count)


def balance_gains(health: Health, bench: PlutoBench) -> tuple[PlutoBench, CheckResult] | None:
    """Return `bench` with gains at which no transmitter masks another, and the result of `gains`, or else None.

    No transmit gain is raised, because only the user knows the power that the band and the cabling permit.
    """
    levels_dbfs = {index: entry.level_dbfs for index, entry in enumerate(health.transmitters) if entry.is_detected}
    weakest_dbfs = min(levels_dbfs.values()) if len(levels_dbfs) == len(health.transmitters) else -math.inf
    balanced_dbfs = max(weakest_dbfs, health.noise_dbfs + MIN_BALANCED_SNR_DB)
    strongest_index = max(levels_dbfs, key=levels_dbfs.__getitem__)
    spread_db = levels_dbfs[strongest_index] - weakest_dbfs
    if spread_db < BALANCING_SPREAD_DB or levels_dbfs[strongest_index] - balanced_dbfs < 2 * MIN_GAIN_STEP_DB:
        return None
    transmitters, gains_db = list(bench.transmitters), dict[str, float]()
    for index, level_dbfs in levels_dbfs.items():
        if (reduction_db := round(level_dbfs - balanced_dbfs)) > 0:
            gain_db = max(transmitters[index].gain_db - reduction_db, MUTED_DB)
            gains_db[f"transmitters.{index}.gain_db"] = gain_db
            transmitters[index] = transmitters[index].model_copy(update={"gain_db": gain_db})
    comparison = f"is {spread_db:.0f} dB stronger than" if math.isfinite(spread_db) else "may be masking"
    assignments = ", ".join(f"{key} {gain_db:g}" for key, gain_db in gains_db.items())
    summary = f"{health.transmitters[strongest_index].name} {comparison} another; the checks below use {assignments}"
    remedy = "take the suggested gains; if the transmitters are at similar distances, check the weak one's antenna"
    result = CheckResult("gains", "warn", summary, remedy, {"gains_db": gains_db})
    return bench.model_copy(update={"transmitters": transmitters}), result


def check_levels(
    health: Health, bench: PlutoBench | None, receiver_name: str, *, has_target_snr: bool
) -> Iterator[CheckResult]:
    """Yield the results of the checks `noise floor`, `level` (one for each transmitter) and `clipping`.

    Args:
        health: The measurements.
        bench: The settings for which to suggest gains, or None to report only changes in dB.
        receiver_name: The name for messages.
        has_target_snr: Whether `target_snr_db` is set, so that a back-off does not indicate clipping.
    """
    detected = [entry for entry in health.transmitters if entry.is_detected]
    target_dbfs = compute_target_dbfs(len(health.transmitters))
    peak_dbfs = max(entry.peak_dbfs for entry in detected)
    is_overloaded = peak_dbfs > 0 or (health.drive_db < MIN_DRIVE_DB and not has_target_snr)
    # The suggested gains apply together: each transmitter's covers what remains after the receiver's change.
    shortfall_db = round(target_dbfs - median(entry.level_dbfs for entry in detected))
    change_db = _suggest_receiver_change_db(shortfall_db, health.noise_dbfs, bench, is_overloaded=is_overloaded)
    values: Metrics = {"peak_dbfs": peak_dbfs, "drive_db": health.drive_db, "gain_change_db": change_db}
    advice = f"{'raise' if change_db > 0 else 'lower'} the receiver's gain by {abs(change_db)} dB"
    if bench and change_db:
        values["suggested_gain_db"] = bench.receiver.gain_db + change_db
        values["gains_db"] = {"receiver.gain_db": values["suggested_gain_db"]}
        advice = f"set receiver.gain_db to {values['suggested_gain_db']:g}"

    yield _check_noise_floor(health.noise_dbfs)
    strongest_dbfs = max(entry.level_dbfs for entry in detected)
    for index, transmitter in enumerate(health.transmitters):
        yield _check_transmitter_level(
            transmitter, strongest_dbfs, bench, index, target_dbfs - change_db, advice * (change_db > 0)
        )

    if is_overloaded:
        summary = (
            f"{receiver_name} clips at full drive, so the transmitters are backed off by {-health.drive_db:.0f} dB"
        )
        remedy = advice if change_db else "take the suggested gains, or add attenuators"
        yield CheckResult("clipping", "fail" if peak_dbfs > 0 else "warn", summary, remedy, values)
        return
    summary = f"the highest peak is {-peak_dbfs:.0f} dB below full scale"
    if "suggested_gain_db" in values:
        summary += f", suggested receiver.gain_db {values['suggested_gain_db']:g}"
    yield CheckResult("clipping", "pass", summary, values=values)


def _suggest_receiver_change_db(
    shortfall_db: int, noise_dbfs: float, bench: PlutoBench | None, *, is_overloaded: bool
) -> int:
    """Return the suggested change of the receive gain, in dB, toward making up `shortfall_db`.

    Receive gain is preferred to transmit power, because it lowers the noise figure and causes no interference.
    """
    min_change_db, max_change_db = -math.inf, TARGET_NOISE_DBFS - noise_dbfs
    if bench:
        gain_db = bench.receiver.gain_db
        max_change_db = max(max_change_db, min(LOW_NOISE_GAIN_DB - gain_db, MAX_NOISE_DBFS - noise_dbfs))
        min_change_db, max_change_db = -gain_db, min(max_change_db, MAX_RECEIVE_GAIN_DB - gain_db)
    return round(
        min(max(shortfall_db, min_change_db), 0) if is_overloaded else max(min(shortfall_db, max_change_db), 0)
    )


def _check_noise_floor(noise_dbfs: float) -> CheckResult:
    summary, values = f"{noise_dbfs:.1f} dBFS", {"noise_dbfs": noise_dbfs}
    if noise_dbfs > MAX_NOISE_DBFS:
        remedy = "lower the receiver's gain; if that changes little, try another carrier or cables"
        return CheckResult("noise floor", "warn", f"{summary}, which is high", remedy, values)
    if noise_dbfs < QUANTIZATION_LIMITED_DBFS:
        summary += ", mostly quantization noise"
    return CheckResult("noise floor", "pass", summary, values=values)


def _check_transmitter_level(
    transmitter: TransmitterHealth,
    strongest_dbfs: float,
    bench: PlutoBench | None,
    index: int,
    target_dbfs: float,
    receiver_advice: str,
) -> CheckResult:
    """Check one transmitter's level. `receiver_advice` is the advice to raise the receive gain, or empty."""
    antenna_remedy = "check its antenna or cable, that it is on the TX connector, and its gain_db"
    if not transmitter.is_detected:
        return CheckResult(
            "level",
            "fail",
            f"{transmitter.name} is not detected: a dead antenna?",
            antenna_remedy,
            {"radio": transmitter.name},
        )
    change_db = round(target_dbfs - transmitter.level_dbfs)
    summary = (
        f"{transmitter.name}: {transmitter.level_dbfs:.1f} dBFS, peaks at {transmitter.peak_dbfs:.0f}, "
        f"SNR {transmitter.snr_db:.0f} dB"
    )
    values: Metrics = {
        "radio": transmitter.name,
        "level_dbfs": transmitter.level_dbfs,
        "peak_dbfs": transmitter.peak_dbfs,
        "snr_db": transmitter.snr_db,
    }
    values["gain_change_db"], advice = change_db, f"change its gain by {change_db:+d} dB"
    attainable_snr_db, deficit_db = transmitter.snr_db, strongest_dbfs - transmitter.level_dbfs
    if bench:
        values["suggested_gain_db"] = gain_db = min(max(bench.transmitters[index].gain_db + change_db, MUTED_DB), 0)
        summary += f", suggested gain_db {gain_db:g}"
        advice = f"set transmitters.{index}.gain_db to {gain_db:g}"
        values["gains_db"] = {f"transmitters.{index}.gain_db": gain_db}
        step_db = gain_db - bench.transmitters[index].gain_db
        attainable_snr_db, deficit_db = transmitter.snr_db + max(step_db, 0), min(deficit_db, change_db - step_db)
        values["needs_gain"] = transmitter.snr_db < WARN_SNR_DB and (
            step_db >= MIN_GAIN_STEP_DB or bool(receiver_advice)
        )
    if attainable_snr_db < FAIL_SNR_DB or deficit_db > MAX_LEVEL_SPREAD_DB:
        return CheckResult("level", "fail", f"{summary}; very weak signal: a dead antenna?", antenna_remedy, values)
    if transmitter.snr_db < WARN_SNR_DB:
        advice = " and ".join(filter(None, [receiver_advice, advice * (change_db > 0)])) or "lower the noise floor"
        return CheckResult("level", "warn", summary, f"{advice}, or reduce its path loss", values)
    return CheckResult("level", "pass", summary, values=values)
