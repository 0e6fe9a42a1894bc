"""`airsum sweep`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from hil.cli.antenna_moves import ASK, PLACEMENT_FIELD, create_move_callback
from hil.cli.options import OverridesOption
from hil.cli.progress import report_interrupts, show_progress
from hil.errors import AirsumError, DivergenceError
from hil.reports.labels import describe_level

MAX_PROGRESS_LINES = 50
"""If the output is not a terminal, at most this many lines of progress are printed."""
MAX_PRINTED_FAILURES = 10


def command(
    file: Annotated[Path, typer.Argument(metavar="SWEEP", help="The sweep file.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")],
    bench: Annotated[Path | None, typer.Option(metavar="FILE", help="Replaces the sweep file's bench.")] = None,
    assignments: OverridesOption = None,
    move: Annotated[
        str | None,
        typer.Option(metavar="COMMAND|ask", help="Before each seed, moves the antennas to {placement}, from 0."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Local processes. Default: one per core, at most four per GPU.")
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Execute only the runs missing from --out.")] = False,
) -> None:
    """Run a grid of settings over many seeds, and report means with confidence bands."""
    from hil.experiments.sweep import Progress, sweep
    from hil.results.sweep.layout import REPORT_FILE
    from hil.settings.files import parse_assignments

    overrides = ({"bench": str(bench.absolute())} if bench else {}) | parse_assignments(assignments or [])
    with report_interrupts(), show_progress(has_prompts=move == ASK) as update_progress:

        def print_progress(counts: Progress) -> None:
            if counts.failure and counts.failed <= MAX_PRINTED_FAILURES:
                print(f"failed: {counts.failure}", file=sys.stderr)
            completed_count = counts.finished + counts.failed + counts.diverged
            should_print = (
                sys.stdout.isatty() or completed_count * MAX_PROGRESS_LINES % counts.total < MAX_PROGRESS_LINES
            )
            status = f"{completed_count:,} of {counts.total:,} runs" + f", {counts.failed:,} failed" * bool(
                counts.failed
            )
            status += f", {counts.diverged:,} diverged" * bool(counts.diverged)
            update_progress(completed_count / counts.total, status * should_print)

        result = sweep(
            file,
            out,
            overrides=overrides,
            workers=workers,
            scheduler=scheduler,
            resume=resume,
            move=create_move_callback(move),
            is_move_repeatable=PLACEMENT_FIELD in (move or ""),
            on_run=print_progress,
        )
    if result.finished:
        print(f"Finished runs: {result.finished:,} ({'; '.join(map(describe_level, result.levels))}).")
    from hil.reports.sweep.summary import summarize_sweep  # Deferred, since it imports matplotlib.

    print(*summarize_sweep(out), f"Report: {out / REPORT_FILE}", sep="\n")
    run_count = result.finished + result.failed + result.diverged
    if result.diverged == run_count:
        raise DivergenceError(f"all {run_count:,} runs diverged; the report gives each reason")
    if result.diverged:
        print(f"Diverged runs: {result.diverged:,} of {run_count:,}. They are in no mean.", file=sys.stderr)
    if result.failed:
        raise AirsumError(
            f"{result.failed:,} of {run_count:,} runs failed; the report lists them, and --resume retries them"
        )
