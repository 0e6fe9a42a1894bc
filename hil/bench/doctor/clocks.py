"""Checks of carrier synchronization: frequency offsets, loop latency and phase error."""

from collections.abc import Iterator

from hil.bench.doctor.channel import MOVEMENT_REMEDY
from hil.bench.doctor.results import CheckResult
from hil.phy.diagnostics.health import Health
from hil.radios.settings import RadioSettings

MAX_OFFSET_PPM = 50.0
"""Maximum frequency difference between two crystals that are each within a Pluto's rated tolerance."""
MAX_IQ_ERROR_DEG = 3.0
"""Phase error limit for I/Q packing. An error of a radians gives an NMSE of a^2, which is -26 dB at this limit."""
WARN_ERROR_DEG, FAIL_ERROR_DEG = 15.0, 30.0
"""Phase error limits for real packing. The NMSE is 3 a^4 / 4, which is -25 dB and -12 dB at these limits."""
HOST_OVERLOAD_REMEDY = "close other programs, or raise latency_s"
POOR_CLOCK_REMEDY = (
    "let the radios warm up out of draughts, lower carrier_hz or latency_s, or feed them all one 40 MHz clock; "
    "`kind: majority_vote` needs no phase lock"
)


def get_max_angle_error_deg(health: Health) -> float:
    """Return the largest RMS phase error among the detected transmitters, in degrees."""
    return max(transmitter.angle_error_deg for transmitter in health.transmitters if transmitter.is_detected)


def check_clocks(health: Health, settings: RadioSettings) -> Iterator[CheckResult]:
    """Yield the results of the checks `carrier offsets`, `loop latency` and `phase error`."""
    yield _check_carrier_offsets(health, settings)
    yield _check_loop_latency(health, settings)
    yield _check_phase_error(health)


def _check_carrier_offsets(health: Health, settings: RadioSettings) -> CheckResult:
    offsets_hz = {
        transmitter.name: transmitter.carrier_offset_hz
        for transmitter in health.transmitters
        if transmitter.is_detected
    }
    offsets_ppm = {name: offset_hz / settings.carrier_hz * 1e6 for name, offset_hz in offsets_hz.items()}
    summary = f"{', '.join(f'{ppm:+z.2f}' for ppm in offsets_ppm.values())} ppm from the receiver's"
    values = {"offsets_hz": offsets_hz}
    if out_of_range_names := [name for name, ppm in offsets_ppm.items() if abs(ppm) > MAX_OFFSET_PPM]:
        summary += f"; {', '.join(out_of_range_names)} is beyond a Pluto's rating"
        return CheckResult(
            "carrier offsets", "warn", summary, "check its xo_correction and its reference clock", values
        )
    return CheckResult("carrier offsets", "pass", summary, values=values)


def _check_loop_latency(health: Health, settings: RadioSettings) -> CheckResult:
    summary = f"{health.latency_s * 1e3:.1f} ms, of which the host fell behind by {health.backlog_s * 1e3:.1f} at most"
    values = {"latency_s": health.latency_s, "backlog_s": health.backlog_s, "relocks": health.relock_count}
    if not health.relock_count and health.latency_s <= settings.lead_blocks * settings.block_s:
        return CheckResult("loop latency", "pass", summary, values=values)
    cause, remedy = (
        (f": {health.fault.summary}", health.fault.cause.remedy) if health.fault else ("", HOST_OVERLOAD_REMEDY)
    )
    return CheckResult("loop latency", "warn", f"{summary}; the lock was lost{cause}", remedy, values)


def _check_phase_error(health: Health) -> CheckResult:
    angles_deg = {
        transmitter.name: transmitter.angle_error_deg for transmitter in health.transmitters if transmitter.is_detected
    }
    summary = f"{', '.join(f'{angle:.1f}' for angle in angles_deg.values())} degrees RMS at that latency"
    values = {"angle_errors_deg": angles_deg}
    unstable_names = [name for name, angle_deg in angles_deg.items() if angle_deg > WARN_ERROR_DEG]
    if not unstable_names:
        return CheckResult("phase error", "pass", summary, values=values)
    # Path wander of a degrees in one second rotates a gain by a * sqrt(latency_s) degrees, and a faded gain by several
    # times that.
    if health.path_drift_deg * health.latency_s**0.5 > get_max_angle_error_deg(health) / 8:
        return CheckResult(
            "phase error", "warn", f"{summary}, much of it from movement in the room", MOVEMENT_REMEDY, values
        )
    radio_names = "every transmitter" if len(unstable_names) == len(angles_deg) > 1 else ", ".join(unstable_names)
    summary += f"; poor clock at {radio_names}"
    return CheckResult(
        "phase error",
        "fail" if get_max_angle_error_deg(health) > FAIL_ERROR_DEG else "warn",
        summary,
        POOR_CLOCK_REMEDY,
        values,
    )
