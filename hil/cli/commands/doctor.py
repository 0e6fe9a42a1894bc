"""`airsum doctor`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from hil.cli.options import BenchOption, OverridesOption

COLOR_BY_STATUS = {"pass": "green", "warn": "yellow", "fail": "red"}


def command(
    bench: BenchOption,
    assignments: OverridesOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, at the end.")] = False,
    twin: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a waveform bench that is fitted to this one.")
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--write", metavar="FILE", help="Also write this Pluto bench with the suggested gains."),
    ] = None,
    leakage: Annotated[
        bool,
        typer.Option("--leakage", help="Measure only the signal that arrives with the receiver's port terminated."),
    ] = False,
) -> None:
    """Check a bench from its libraries to a trial sum, and report its capability. Exits with 1 if a check fails."""
    from hil.bench.doctor.bench_file import format_bench_file, is_suggested_bench_file
    from hil.bench.doctor.results import CheckResult
    from hil.bench.doctor.runner import diagnose_bench
    from hil.bench.pluto import PlutoBench
    from hil.bench.settings import load_bench
    from hil.bench.twin.workflow import diagnose_and_fit_twin, is_twin_file
    from hil.errors import InputError
    from hil.results.files import write_text
    from hil.results.outputs import OutputKind, check_output
    from hil.settings.files import parse_assignments

    def print_check_result(check_result: CheckResult) -> None:
        status = typer.style(check_result.status, fg=COLOR_BY_STATUS[check_result.status], bold=True)
        typer.echo(f"{status}  {check_result.check:<15} {check_result.summary}")
        if check_result.remedy:
            typer.echo(f"{'':<21} -> {check_result.remedy}")

    settings = load_bench(bench, parse_assignments(assignments or []))
    on_check_result, twin_text = None if as_json else print_check_result, None
    if leakage and (twin or output_path):
        raise InputError("--leakage needs a terminated port, and --twin and --write the antenna; run them separately")
    if output_path:
        if not isinstance(settings, PlutoBench):
            raise InputError(f"--write sets the gains of Plutos, and a {settings.backend} bench has none")
        if twin and twin.resolve() == output_path.resolve():
            raise InputError(f"--twin and --write both name {twin}; choose two names")
        check_output(output_path, OutputKind("a bench file that doctor wrote", is_suggested_bench_file), [bench])
    if twin is None:
        diagnosis = diagnose_bench(settings, on_check_result, leakage=leakage)
    else:
        check_output(twin, OutputKind("a twin", is_twin_file), [bench])
        diagnosis, twin_text = diagnose_and_fit_twin(settings, on_check_result)
        if twin_text:
            write_text(twin, twin_text)
    if output_path and isinstance(settings, PlutoBench) and diagnosis.suggested_gains_db:
        write_text(output_path, format_bench_file(settings, diagnosis.suggested_gains_db))
    if as_json:
        typer.echo(json.dumps(diagnosis.to_json(), indent=2, allow_nan=False))
    else:
        typer.echo(f"\n{diagnosis.conclusion}")
        if diagnosis.level not in ("bench", None):
            typer.echo(f"Level: {diagnosis.level}. No physical radio was measured.")
        if twin_text:
            typer.echo(f"Twin: {twin}")
        if output_path and diagnosis.suggested_gains_db:
            typer.echo(f"Bench file with the suggested gains: {output_path}")
        elif output_path:
            typer.echo(f"{output_path} was not written, since no level could be measured.")
    if diagnosis.status == "fail":
        raise typer.Exit(1)
