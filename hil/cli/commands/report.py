"""`airsum report`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    directories: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run or sweep directories.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: DIR/report.html, or comparison.html.")
    ] = None,
) -> None:
    """Write an HTML report from stored results."""
    from hil.reports.run.report import write_run_report
    from hil.results.outputs import PAGE_OUTPUT, check_output
    from hil.results.runs import REPORT_FILE, read_run
    from hil.results.sweep.layout import is_sweep_directory

    report_path = out or (directories[0] / REPORT_FILE if len(directories) == 1 else Path("comparison.html"))
    if out:
        check_output(out, PAGE_OUTPUT)  # Before the results are read, which can be slow.
    runs = [read_run(directory) for directory in directories if not is_sweep_directory(directory)]
    if sweep_directories := list(filter(is_sweep_directory, directories)):
        from hil.reports.sweep import write_sweep_report

        write_sweep_report(sweep_directories, report_path, runs)
    else:
        write_run_report(runs, report_path)
    print(f"Report: {report_path}")
