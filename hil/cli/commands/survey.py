"""`airsum survey`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hil.cli.antenna_moves import create_move_callback, prompt_for_move
from hil.cli.list_parsers import parse_carriers, parse_states
from hil.cli.options import BenchOption, LiveOption, OverridesOption, PortOption
from hil.cli.progress import report_interrupts
from hil.reports.labels import describe_level

if TYPE_CHECKING:
    from hil.experiments.survey import SurveyProgress


def command(
    bench: BenchOption,
    out: Annotated[Path, typer.Option(metavar="SURVEY.nc", help="The output file. An existing survey is resumed.")],
    placements: Annotated[int, typer.Option(metavar="N", help="The total placement count in the file.")] = 32,
    states: Annotated[
        str | None, typer.Option(metavar="0,5,9|all", help="Default: all, or a sample of 256 if there are more.")
    ] = None,
    sample: Annotated[int | None, typer.Option(metavar="N", help="Measure a sample of N states.")] = None,
    carriers: Annotated[str | None, typer.Option(metavar="HZ,HZ", help="Default: the bench's carrier.")] = None,
    move: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Moves the antennas to {placement}, from 0. Default: prompt for each."),
    ] = None,
    average: Annotated[
        int | None, typer.Option(metavar="N", help="Measurements of each gain. Default: 4, or fewer above 64 states.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Default: 0.")] = None,
    assignments: OverridesOption = None,
    live: LiveOption = False,
    port: PortOption = 0,
) -> None:
    """Measure every transmitter's gain over the mirror states, at many antenna placements."""
    from hil.channel.independence.validity import MIN_CONTROL_CORRELATION
    from hil.experiments.survey import ALL_STATES, take_survey
    from hil.settings.files import parse_assignments

    def print_progress(progress: SurveyProgress) -> None:
        control_text = f"the control correlates at {progress.control_correlation:.3f}"
        warning_text = (
            f", and the survey needs {MIN_CONTROL_CORRELATION}"
            if (progress.control_correlation or 0) < MIN_CONTROL_CORRELATION
            else ""
        )
        print(f"Saved placement {progress.placement_count} of {placements}: {control_text}{warning_text}.", flush=True)

    requested_states = parse_states(states)
    with report_interrupts():
        result = take_survey(
            bench,
            out,
            placements,
            states=requested_states,
            sample=ALL_STATES if states is not None and requested_states is None and sample is None else sample,
            carriers_hz=parse_carriers(carriers),
            average=average,
            seed=seed,
            overrides=parse_assignments(assignments or []),
            move=create_move_callback(move),
            ask=prompt_for_move,
            on_placement=print_progress,
            live=live,
            port=port,
        )
    header = result.header
    size_text = (
        f"{result.placement_count} placements of {header.device_count} transmitters in {len(header.states)} states"
    )
    if result.new_placement_count:
        placement_air_time_s = result.air_time_s / result.new_placement_count
        print(
            f"{out} holds {size_text}, "
            f"at {placement_air_time_s:.3g} s of air time each ({describe_level(header.level)})."
        )
    else:
        print(f"{out} already holds {size_text}; raise --placements to add more.")
    print(f"Next: airsum independence {shlex.quote(str(out))}")
