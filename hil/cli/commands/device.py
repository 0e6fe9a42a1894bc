"""`airsum device`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer


def command(
    device_path: Annotated[Path, typer.Argument(metavar="DEVICE", help="The device's file.")],
    once: Annotated[
        bool, typer.Option("--once", help="Exit when the server has finished, instead of waiting for the next.")
    ] = False,
) -> None:
    """Hold one radio of a remote bench, train on this computer's data, and send the updates over the air."""
    from hil.experiments.device_process import serve_device

    with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to end this command.
        serve_device(device_path, partial(print, flush=True), once=once)
