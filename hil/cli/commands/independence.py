"""`airsum independence`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from hil.cli.list_parsers import parse_carriers, parse_states
from hil.errors import InputError


def command(
    survey: Annotated[
        Path,
        typer.Argument(
            help="A survey; gains as CSV, .npy or .mat; or a network analyzer's files, "
            "by a pattern such as 'rx_{placement}/{state}.s2p'."
        ),
    ],
    carrier: Annotated[
        str | None, typer.Option(metavar="HZ", help="The frequency to read from a sweep, or several with commas.")
    ] = None,
    trace: Annotated[str | None, typer.Option(metavar="S21", help="The trace or MATLAB variable to read.")] = None,
    states: Annotated[str | None, typer.Option(metavar="0,5,9", help="The states to analyze. Default: all.")] = None,
    margin: Annotated[float, typer.Option(help="States are independent if their correlation is below this.")] = 0.5,
    up_to: Annotated[int, typer.Option(metavar="N", help="Select sets of up to N states.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and write no page without --report.")] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Default: NAME.independence.html, beside the survey.")
    ] = None,
    require: Annotated[bool, typer.Option("--require", help="Exit with 1 unless the verdict is independent.")] = False,
) -> None:
    """Test whether the mirror states are independent, and recommend which to use."""
    from hil.channel.independence import analyse
    from hil.reports.independence.sections import build_analysis_sections, format_section
    from hil.results.files import to_json_value
    from hil.results.outputs import PAGE_OUTPUT, check_output
    from hil.results.surveys import read_survey
    from hil.results.surveys.pattern import FilePattern

    if report and (report.suffix.lower() not in (".html", ".htm") or not report.parent.is_dir()):
        raise InputError(f"cannot write {report}: --report takes an .html file in an existing directory")
    if report:
        check_output(report, PAGE_OUTPUT)
    requested_states = parse_states(states)
    survey_data = read_survey(survey, carriers_hz=parse_carriers(carrier, "--carrier"), trace=trace)
    try:
        analysis = analyse(survey_data, requested_states, margin=margin, up_to=up_to)
    except InputError as error:
        raise InputError(f"{survey}: {error}") from None

    findings_by_topic = build_analysis_sections(analysis)
    paragraphs = map(format_section, findings_by_topic.values())
    print(
        json.dumps(to_json_value(analysis.to_summary()), indent=2) if as_json else "\n\n".join(paragraphs), flush=True
    )
    if report or not as_json:
        from hil.reports.independence.page import write_report

        pattern = FilePattern.from_path(survey)
        report_path = report or (pattern.base_directory / "survey" if pattern else survey).with_suffix(
            ".independence.html"
        )
        try:
            write_report(report_path, analysis, str(survey) if pattern else survey.name)
            print(f"\nReport: {report_path}", file=sys.stderr if as_json else sys.stdout)
        except (OSError, InputError) as error:
            if report:
                raise
            message = f"{report_path}: {error.strerror}; specify another path" if isinstance(error, OSError) else error
            print(f"\nNo report: {message} with --report.", file=sys.stderr)
    if not as_json:  # The start of the output has scrolled out of view by now.
        conclusions = (format_section(findings_by_topic[topic]) for topic in ("verdict", "recommendation"))
        print("\n" + "\n\n".join(conclusions))
    if require and analysis.verdict != "independent":
        raise typer.Exit(1)
