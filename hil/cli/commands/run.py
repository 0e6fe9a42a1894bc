"""`airsum run`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hil.cli.formatting import describe_nmse
from hil.cli.options import LiveOption, OverridesOption, PortOption, RecordLimitOption
from hil.cli.progress import ProgressCallback, report_interrupts, show_progress
from hil.reports.labels import describe_lost_senders, describe_score, is_serious_loss
from hil.results.recordings import DEFAULT_LIMIT_MB

MIN_ROUND_PARTICIPANT_FRACTION = 0.5
"""A round with a lower fraction of participants warns immediately. It is low because early rounds have short pilots."""


def command(
    experiment: Annotated[Path | None, typer.Argument(help="The experiment file. Default: the demo.")] = None,
    bench: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: the demo's cell, or with an experiment the mirror paper's bench."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a new directory in runs/.")] = None,
    assignments: OverridesOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume from the checkpoint in --out.")] = False,
    record: Annotated[bool, typer.Option("--record", help="Save the bursts as SigMF in the run directory.")] = False,
    record_limit: RecordLimitOption = DEFAULT_LIMIT_MB,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also log each round for TensorBoard.")] = False,
    live: LiveOption = False,
    port: PortOption = 0,
    open_report: Annotated[bool, typer.Option("--open", help="On a terminal, open the report in a browser.")] = False,
) -> None:
    """Train a model over the air and write a report."""
    import webbrowser

    from hil.experiments.run import run
    from hil.reports.descriptions import describe_trainer
    from hil.reports.run.overview import NO_PROBLEMS, build_overview
    from hil.results.runs import REPORT_FILE
    from hil.settings.files import parse_assignments

    overrides = parse_assignments(assignments or [])
    with report_interrupts(), show_progress() as update_progress:
        result = run(
            experiment,
            bench,
            out,
            overrides=overrides,
            resume=resume,
            record=record,
            record_limit_mb=record_limit,
            tensorboard=tensorboard,
            live=live,
            port=port,
            on_round=_RoundReporter(update_progress),
        )
    assert result.run_directory
    overview, report_path = build_overview(result), result.run_directory / REPORT_FILE
    problems = [f"Problem: {problem}" for problem in overview.problems] or [NO_PROBLEMS]
    print(overview.result, overview.cost, *problems, *overview.notes, describe_trainer(result.summary), sep="\n")
    print(f"Report: {report_path}")
    if open_report and sys.stdout.isatty():
        webbrowser.open(report_path.resolve().as_uri())


class _RoundReporter:
    """Prints warnings, and the status of every round on a terminal, or else of the first and the evaluated rounds."""

    def __init__(self, update_progress: ProgressCallback) -> None:
        self._update_progress = update_progress
        self._score_text = ""
        self._round_count = self._retransmission_count = 0
        self._next_warning_round = {"lost": 0, "fault": 0}

    def __call__(self, record: dict[str, Any], completed_fraction: float) -> None:
        round_number, is_evaluated = record["round"], record["loss"] is not None
        self._round_count, self._retransmission_count = (
            self._round_count + 1,
            self._retransmission_count + record["resends"],
        )
        weights = record["arriving_weight"] or []
        if weights and is_serious_loss(weights, record["participants"] / len(weights), MIN_ROUND_PARTICIPANT_FRACTION):
            self._print_warning(
                "lost", round_number, describe_lost_senders(weights, record["senders"] or range(len(weights)), "device")
            )
        if record.get("fault") or record.get("skipped"):
            self._print_warning(
                "fault",
                round_number,
                f"{'Skipped' if record['skipped'] else 'Used the best attempt'}: {record['fault']}",
            )
        if is_evaluated:
            self._score_text = describe_score(record["accuracy"], record["loss"]).removeprefix("test ")
        nmse_text = describe_nmse(record["nmse_db"]) if is_evaluated else ""
        if record["nmse_db"] is None and record.get("likely_nmse_db") is not None:
            nmse_text = f"estimated {describe_nmse(record['likely_nmse_db'])}"
        retransmission_text = f"{self._retransmission_count} resend{'s' * (self._retransmission_count != 1)}" * bool(
            self._retransmission_count
        )
        status = ", ".join(
            filter(
                None, (self._score_text, f"{record['air_time_s']:.3g} s of air time", nmse_text, retransmission_text)
            )
        )
        self._update_progress(
            completed_fraction,
            f"round {round_number}: {status}" if is_evaluated or self._round_count == 1 or sys.stdout.isatty() else "",
        )

    def _print_warning(self, kind: str, round_number: int, text: str) -> None:
        """Print a warning, with exponential backoff for each `kind` to limit the output of a long run."""
        if text and round_number >= self._next_warning_round[kind]:
            self._next_warning_round[kind] = round_number + self._round_count
            print(f"round {round_number}: {text}.", flush=True)
