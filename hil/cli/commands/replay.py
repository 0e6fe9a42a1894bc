"""`airsum replay`."""

from pathlib import Path
from typing import Annotated

import typer

from hil.reports.labels import describe_level


def command(
    recording: Annotated[Path, typer.Argument(help="A .sigmf-meta file, or a directory to replay its last burst.")],
    out: Annotated[Path, typer.Option(metavar="SUM.npy", help="The output file for the sum.")],
    round_index: Annotated[int | None, typer.Option("--round", metavar="N", help="The round, for a directory.")] = None,
) -> None:
    """Run the receiver again on a burst that --record saved."""
    from hil.experiments.replay import replay
    from hil.results.npy import SUM_OUTPUT, write_sum
    from hil.results.outputs import check_output

    result = replay(recording, round_index)
    check_output(out, SUM_OUTPUT)
    write_sum(out, result.values)
    metadata = result.metadata
    description = (
        "the sum"
        if metadata.total
        else "the mean update"
        if metadata.scaling
        else "the received symbols, which are no sum,"
    )
    print(f"Wrote {description} from {result.path} (round {metadata.round}; {describe_level(metadata.level)}).")
    print("The receiver got", "the same values as" if result.matches_recording else "OTHER values than", "at the time.")
    if metadata.fault is not None:
        # The text comes from a file, so control characters that would drive the terminal are removed.
        print("This burst was not used:", "".join(filter(str.isprintable, metadata.fault)))
