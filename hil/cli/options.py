"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

BenchOption = Annotated[Path, typer.Option("--bench", metavar="FILE", help="The bench file.")]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. Prefix bench keys: bench.devices=4."),
]
LiveOption = Annotated[bool, typer.Option("--live", help="Serve a live page of the bench on 127.0.0.1.")]
PortOption = Annotated[
    int,
    typer.Option(
        metavar="N",
        help="The live page's port. With run and survey it requires --live. Default: any free port.",
        show_default=False,
    ),
]
RecordLimitOption = Annotated[
    float, typer.Option(metavar="MB", help="Above this size, --record deletes the oldest bursts, corrupted ones last.")
]
