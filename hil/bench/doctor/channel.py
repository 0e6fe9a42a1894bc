"""Checks of channel impairments other than noise: interference, multipath, movement and I/Q images."""

import math
from collections.abc import Iterator

from hil.bench.doctor.results import CheckResult
from hil.phy.diagnostics.health import Health
from hil.phy.synchronization.faults import Cause

MAX_INTERFERENCE_FRACTION = 0.002
"""Interference is reported above this fraction of the time: a fifth of the duty cycle of one Wi-Fi access point's
beacons."""
MAX_ECHO_DB = -25.0
"""With more residual multipath power than this, relative to the signal, the trial sum cannot pass."""
MAX_WANDER_DEG = 10.0
"""Path wander in one second that changes the gains by -30 dB of their power within the default latency."""
MOVEMENT_REMEDY = "keep people away from the antennas, or lower latency_s"


def check_channel(health: Health, receiver_name: str) -> Iterator[CheckResult]:
    """Yield the results of the checks `interference`, `echoes`, `movement` and `I/Q images`."""
    yield _check_interference(health)
    yield _check_echoes(health)
    yield _check_movement(health)
    yield _check_iq_images(health, receiver_name)


def _check_interference(health: Health) -> CheckResult:
    descriptions, values = [], {"share": health.interference_fraction}
    if health.interference_fraction > MAX_INTERFERENCE_FRACTION:
        descriptions.append(
            f"bursts at {health.interference_dbfs:.0f} dBFS hit {health.interference_fraction:.1%} of the symbols"
        )
        values["level_dbfs"] = health.interference_dbfs
    if not math.isnan(health.tone_dbfs):
        descriptions.append(f"a narrow signal at {health.tone_dbfs:.0f} dBFS is in the band")
        values["tone_dbfs"] = health.tone_dbfs
    if not descriptions:
        return CheckResult("interference", "pass", "none was detected", values=values)
    return CheckResult("interference", "warn", ", and ".join(descriptions), Cause.INTERFERENCE.remedy, values)


def _check_echoes(health: Health) -> CheckResult:
    echoes_db = {
        transmitter.name: transmitter.echo_db for transmitter in health.transmitters if transmitter.is_detected
    }
    worst_name, values = max(echoes_db, key=echoes_db.__getitem__), {"echo_db": echoes_db}
    if echoes_db[worst_name] < MAX_ECHO_DB:
        return CheckResult("echoes", "pass", "the equalizer compensates for them", values=values)
    summary = (
        f"long echoes or deep notches turn {echoes_db[worst_name]:.0f} dB of the signal of {worst_name} into noise"
    )
    return CheckResult("echoes", "warn", summary, Cause.ECHOES.remedy, values)


def _check_movement(health: Health) -> CheckResult:
    summary = f"the paths turn by about {health.path_drift_deg:.0f} degrees in a second"
    values = {"wander_deg": health.path_drift_deg}
    if health.path_drift_deg < MAX_WANDER_DEG:
        return CheckResult("movement", "pass", summary, values=values)
    return CheckResult("movement", "warn", summary, MOVEMENT_REMEDY, values)


def _check_iq_images(health: Health, receiver_name: str) -> CheckResult:
    images_dbc = {
        transmitter.name: transmitter.image_dbc for transmitter in health.transmitters if transmitter.is_detected
    }
    images_dbc[receiver_name] = health.receiver_image_dbc
    worst_name = max(images_dbc, key=images_dbc.__getitem__)
    summary = f"the strongest is {images_dbc[worst_name]:.0f} dBc, at {worst_name}; the link cancels them"
    return CheckResult("I/Q images", "pass", summary, values={"image_dbc": images_dbc})
