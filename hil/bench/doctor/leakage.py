"""`doctor --leakage`: the signal that reaches a receiver whose antenna port is terminated."""

from collections.abc import Iterator

from hil.arrays import to_decibels
from hil.bench.doctor.levels import compute_target_dbfs
from hil.bench.doctor.results import CheckResult, CheckStatus
from hil.phy.link import RadioLink
from hil.phy.synchronization.detection import MIN_SNR

WARN_LEAKAGE_DB, FAIL_LEAKAGE_DB = -30.0, -15.0
"""Limits relative to the target level. The first changes a fade of 20 dB by about 3 dB, and the second can hide it."""
LEAKAGE_REMEDY = (
    "check that a 50 ohm load is on the RX connector, move the receiver away from the transmitters, "
    "put ferrites on its cables, or shield it"
)


def check_leakage(link: RadioLink) -> Iterator[CheckResult]:
    """Yield the result of `leakage` for each transmitter, relative to the level that the suggested gains give."""
    detection, target_dbfs = link.detect_carriers(), compute_target_dbfs(link.info.transmitters)
    for index, transmitter in enumerate(link.rig.transmitters):
        is_detected = bool(detection.detected_mask[index])
        level_dbfs = float(to_decibels(detection.powers[index] if is_detected else MIN_SNR * detection.noise_power))
        leakage_db = level_dbfs - target_dbfs
        bound = "" if is_detected else "not detected, so below "
        summary = (
            f"{transmitter.name}: {bound}{level_dbfs:.0f} dBFS, "
            f"{leakage_db:+.0f} dB relative to the {target_dbfs:.0f} dBFS of the suggested gains"
        )
        values = {
            "radio": transmitter.name,
            "level_dbfs": level_dbfs,
            "leakage_db": leakage_db,
            "detected": is_detected,
        }
        if leakage_db <= WARN_LEAKAGE_DB:
            yield CheckResult("leakage", "pass", summary, values=values)
        elif not is_detected:
            yield CheckResult("leakage", "warn", summary, "lower the noise floor, which limits this check", values)
        else:
            status: CheckStatus = "fail" if leakage_db > FAIL_LEAKAGE_DB else "warn"
            yield CheckResult("leakage", status, summary, LEAKAGE_REMEDY, values)
