"""`airsum scan`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from hil.cli.options import BenchOption, OverridesOption
from hil.cli.progress import show_progress
from hil.reports.labels import describe_level
from hil.serialization import to_stored

BAR_WIDTH = 40


def command(
    bench: BenchOption,
    from_hz: Annotated[float, typer.Option("--from", metavar="HZ", help="The first carrier, such as 902e6.")],
    to_hz: Annotated[float, typer.Option("--to", metavar="HZ", help="The last carrier.")],
    dwell: Annotated[float, typer.Option(metavar="SECONDS", help="The dwell time on each channel.")] = 0.41,
    out: Annotated[Path, typer.Option(metavar="PAGE.html", help="The output file for the plots.")] = Path("scan.html"),
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the table.")] = False,
    assignments: OverridesOption = None,
) -> None:
    """Scan a band with every transmitter off, show each channel's occupancy, and suggest carriers."""
    from hil.experiments.scan import scan_band
    from hil.reports.scan import build_channel_table, describe_occupancy, write_scan_page
    from hil.results.outputs import PAGE_OUTPUT, check_output
    from hil.settings.files import parse_assignments

    check_output(out, PAGE_OUTPUT, [bench])
    overrides = parse_assignments(assignments or [])
    with show_progress() as update_progress:
        result = scan_band(
            bench,
            from_hz,
            to_hz,
            dwell_s=dwell,
            overrides=overrides,
            on_channel=lambda fraction: update_progress(fraction, ""),
        )
    occupancy = result.occupancy
    bench_description = result.bench_name + (f" (with {', '.join(assignments)})" if assignments else "")
    conditions_text = (
        f"Bench: {bench_description}, heard with {result.receiver_name}. "
        f"Dwell: {result.dwell_s:.3g} s on each channel of {result.width_hz / 1e6:.4g} MHz, "
        "so rarer traffic may be missed."
    )
    if as_json:
        measurements = {
            "noise_dbfs": occupancy.noise_dbfs,
            "channels": list(map(to_stored, occupancy.channels)),
            "signals": list(map(to_stored, occupancy.signals)),
            "suggested_hz": occupancy.suggested_hz,
        }
        conditions = {
            "level": result.level,
            "bench": result.bench_name,
            "width_hz": result.width_hz,
            "dwell_s": result.dwell_s,
        }
        print(json.dumps(conditions | measurements, indent=2))
    else:
        bars = ["", *("#" * math.ceil(BAR_WIDTH * round(channel.duty_cycle, 3)) for channel in occupancy.channels)]
        for (carrier, duty_cycle, level), bar in zip(build_channel_table(occupancy), bars, strict=True):
            print(f"{carrier:>13} {duty_cycle:>7} {level:>18}  {bar}".rstrip())
        print(
            "",
            *describe_occupancy(occupancy),
            conditions_text,
            f"Plots: {out} ({describe_level(result.level)}).",
            sep="\n",
        )
    write_scan_page(out, result.level, occupancy, conditions_text)
