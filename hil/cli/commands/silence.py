"""`airsum silence`."""

from typing import Annotated

import typer

from hil.cli.options import BenchOption
from hil.errors import BenchError, InputError


def command(
    bench: BenchOption,
    force: Annotated[bool, typer.Option("--force", help="Also silence radios that an active run is using.")] = False,
) -> None:
    """Power down every transmitter, for example after a crash."""
    from hil.bench.pluto import PlutoBench
    from hil.bench.settings import load_bench
    from hil.radios.pluto.locks import RadioInUseError
    from hil.radios.pluto.silence import silence_radios

    settings = load_bench(bench)
    if not isinstance(settings, PlutoBench):
        raise InputError(f"{bench}: backend: silence requires the pluto backend; found {settings.backend}")
    error_by_radio = silence_radios({radio.name: radio.uri for radio in settings.radios}, force=force)
    for name, error in error_by_radio.items():
        if error is None:
            print(f"{name}: muted, carrier off")
    if errors := [error for error in error_by_radio.values() if error]:
        hint = ["--force silences it anyway"] if any(isinstance(error, RadioInUseError) for error in errors) else []
        raise BenchError(
            "; ".join([f"{len(errors)} of {len(error_by_radio)} radios not silenced", *map(str, errors), *hint])
        )
