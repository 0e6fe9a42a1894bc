"""`airsum watch`."""

from contextlib import suppress
from typing import Annotated

import typer

from hil.cli.options import BenchOption, OverridesOption, PortOption


def command(
    bench: BenchOption,
    assignments: OverridesOption = None,
    port: PortOption = 0,
    duration: Annotated[float | None, typer.Option(metavar="SECONDS", help="Default: until Ctrl-C.")] = None,
) -> None:
    """Keep a bench synchronized, sum random vectors on it, and show it on a live page. The radios transmit."""
    from hil.experiments.watch import watch_bench
    from hil.settings.files import parse_assignments

    with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to end this command.
        watch_bench(bench, overrides=parse_assignments(assignments or []), port=port, duration_s=duration)
