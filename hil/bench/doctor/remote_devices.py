"""Checks that the devices of a remote bench have joined its server."""

import numpy as np

from hil.bench.doctor.results import CheckResult
from hil.phy.io.device.commands import TransmitterGroup


def check_devices(transmitters: TransmitterGroup) -> CheckResult:
    """Wait for the devices, and name those that are missing. Later checks would blame their radios."""
    transmitters.wait_until_ready()
    connection_ids = transmitters.get_connection_ids()
    missing_indices = np.flatnonzero(connection_ids == 0).tolist()
    summary = f"{np.count_nonzero(connection_ids)} of {len(connection_ids)} devices have joined"
    if not missing_indices:
        return CheckResult("devices", "pass", summary)
    names = ", ".join(f"device {index}" for index in missing_indices)
    remedy = "start `airsum device` on each missing device's computer and read its output, or raise deadline_s"
    return CheckResult("devices", "fail", f"{summary}, but not {names}", remedy, {"missing_devices": missing_indices})
