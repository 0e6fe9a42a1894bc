"""`doctor --twin`: diagnose a bench, fit its twin, compare their NMSEs, and format the twin's file."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from hil.bench.doctor.results import CheckResult, Diagnosis, ResultCallback, create_failure_result
from hil.bench.doctor.runner import diagnose_bench
from hil.bench.doctor.trial_sums import measure_median_nmse_db
from hil.bench.opening import open_link
from hil.bench.settings import Bench, RigBench, load_bench
from hil.bench.twin.bench_fit import fit_twin
from hil.errors import BenchError, InputError
from hil.link import LinkInfo
from hil.phy.diagnostics.characterization import Characterization
from hil.phy.diagnostics.health import Health
from hil.phy.link import RadioLink

FILE_HEADER = "# A simulated twin, fitted by `airsum doctor --twin`"
CAPTURE_DURATION_S = 4.0
NMSE_TOLERANCE_DB = 3.0
"""The check `twin` warns if the median NMSEs differ by more than this. A design choice."""


@dataclass(frozen=True)
class _BenchMeasurement:
    info: LinkInfo
    health: Health
    characterization: Characterization
    nmse_db: float


def is_twin_file(path: Path) -> bool:
    """Return whether the file at `path` starts with the header of a generated twin."""
    with path.open("rb") as file:
        return file.read(len(FILE_HEADER)) == FILE_HEADER.encode()


def diagnose_and_fit_twin(bench: Bench, on_result: ResultCallback | None = None) -> tuple[Diagnosis, str | None]:
    """Diagnose `bench` and fit its twin. `on_result` is called with each check's result.

    Returns:
        The diagnosis, whose last check is `twin`, and the twin's YAML text, or None if no twin could be fitted.
    """
    if not isinstance(bench, RigBench):
        raise InputError(f"--twin needs radios to measure, and a {bench.backend} bench has none")
    measurements: list[_BenchMeasurement] = []

    def measure_bench(link: RadioLink, health: Health) -> None:
        measurements.append(
            _BenchMeasurement(
                link.info, health, link.characterize_bench(CAPTURE_DURATION_S), measure_median_nmse_db(link)
            )
        )

    diagnosis, text = diagnose_bench(bench, on_result, measure_bench), None
    try:
        if not measurements:
            raise BenchError("no twin was written, since the bench could not be measured; fix the failures above")
        result, text = _fit_and_compare(bench, measurements[0], diagnosis)
    except BenchError as error:
        result = create_failure_result("twin", error)
    diagnosis.check_results.append(result)
    if on_result:
        on_result(result)
    return diagnosis, text


def _fit_and_compare(bench: RigBench, measurement: _BenchMeasurement, diagnosis: Diagnosis) -> tuple[CheckResult, str]:
    delay_s = next((check.values["delay_s"] for check in diagnosis.check_results if "delay_s" in check.values), None)
    raw_settings = fit_twin(bench, measurement.info, measurement.health, measurement.characterization, delay_s)
    with open_link(load_bench(raw_settings)) as link:
        nmse_db = measure_median_nmse_db(link)
    summary = f"the bench's sums have an NMSE of {measurement.nmse_db:.1f} dB, and the twin's {nmse_db:.1f} dB"
    values = {"nmse_db": measurement.nmse_db, "twin_nmse_db": nmse_db}
    text = _format_twin_file(raw_settings, measurement, summary)
    if abs(nmse_db - measurement.nmse_db) <= NMSE_TOLERANCE_DB:
        return CheckResult("twin", "pass", summary, values=values), text
    remedy = "keep the room still and measure again; if they still differ, the bench has an unmodelled impairment"
    return CheckResult("twin", "warn", summary, remedy, values), text


def _format_twin_file(raw_settings: dict[str, Any], measurement: _BenchMeasurement, summary: str) -> str:
    """Return the twin's YAML text. It contains no address or serial number, so that it can be shared."""
    origin = "physical radios" if measurement.info.level == "bench" else f"a simulated bench ({measurement.info.level})"
    radios = {f"{radio['model']}, firmware {radio['firmware']}" for radio in measurement.info.details.get("radios", ())}
    notes = [
        f"It was measured on {origin}.",
        f"At that time, {summary}.",
        *map(json.dumps, sorted(radios)),  # JSON escaping keeps a radio's strings from ending the comment.
        *(
            f"Transmitter {index}: level {transmitter.level_dbfs:.1f} dBFS, "
            f"CFO {transmitter.carrier_offset_hz:z.0f} Hz, "
            f"angle error {transmitter.angle_error_deg:.1f} degrees, image {transmitter.image_dbc:.0f} dBc"
            for index, transmitter in enumerate(measurement.health.transmitters)
        ),
        f"Receiver: noise {measurement.health.noise_dbfs:.1f} dBFS, "
        f"image {measurement.health.receiver_image_dbc:.0f} dBc",
        "distances_m stands for the levels. Without gains, each seed draws another room with those levels.",
    ]
    comments = textwrap.indent("\n".join(notes), "# ")
    body_settings = {key: value for key, value in raw_settings.items() if key != "gains" and value not in (None, [])}
    body = yaml.safe_dump(body_settings, sort_keys=False, default_flow_style=None, width=120)
    rows = "".join(f"  {state}: {json.dumps(row)}\n" for state, row in raw_settings["gains"].items())
    return (
        f"{FILE_HEADER}\n{comments}\n{body}gains:  # For each mirror state, each transmitter's [dB, degrees].\n{rows}"
    )
