"""`airsum sum`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hil.cli.formatting import describe_nmse
from hil.cli.options import BenchOption, OverridesOption, RecordLimitOption
from hil.reports.labels import MAX_WEAK_WEIGHT, describe_level, describe_lost_senders
from hil.results.recordings import DEFAULT_LIMIT_MB

if TYPE_CHECKING:
    from hil.experiments.summation import Sum


def command(
    vectors: Annotated[Path, typer.Argument(help="A .npy file with a real array of shape (devices, length).")],
    bench: BenchOption,
    out: Annotated[Path, typer.Option(metavar="SUM.npy", help="The output file for the sum.")],
    assignments: OverridesOption = None,
    record: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the bursts there as SigMF.")] = None,
    record_limit: RecordLimitOption = DEFAULT_LIMIT_MB,
) -> None:
    """Add the rows of an array over the air."""
    from hil.experiments.summation import sum_vectors
    from hil.results.npy import SUM_OUTPUT, read_array, write_sum
    from hil.results.outputs import check_output
    from hil.settings.files import parse_assignments

    rows = read_array(vectors)
    check_output(out, SUM_OUTPUT, [vectors, bench])
    overrides = parse_assignments(assignments or [])
    result = sum_vectors(
        rows, bench, overrides=overrides, record=record, record_limit_mb=record_limit, name=str(vectors)
    )
    write_sum(out, result.values)
    print("\n".join(_describe_sum(result, len(rows), out)))


def _describe_sum(result: Sum, row_count: int, output_path: Path) -> Iterator[str]:
    cost_text = f"{result.cost.air_time_s:.3g} s of air time ({describe_level(result.level)})"
    if result.instead_of_sum:
        yield f"{output_path} holds no sum, but {row_count} times {result.instead_of_sum}. It took {cost_text}."
    elif result.values.dtype.kind != "f":
        yield f"{output_path} holds the exact sum of all {row_count} rows, from {cost_text}."
    else:
        estimated_nmse_db = result.metrics.get("estimated_nmse_db")
        estimate_text = (
            "" if estimated_nmse_db is None else f" The receiver itself estimated {describe_nmse(estimated_nmse_db)}."
        )
        nmse_text = describe_nmse(result.nmse_db)
        yield (
            f"{output_path} holds an estimate of the sum of all {row_count} rows, "
            f"from {cost_text}: {nmse_text}.{estimate_text}"
        )
    weights = [] if result.arriving_weight is None else result.arriving_weight.tolist()
    if lost_text := describe_lost_senders(weights, range(row_count), "row"):
        received_weights = [weight for weight in weights if weight > MAX_WEAK_WEIGHT]
        received_text = (
            f" The other {len(received_weights)} "
            f"count {sum(received_weights) / len(received_weights):.2f} times on average."
            if received_weights
            else ""
        )
        yield f"{lost_text}.{received_text} Rows are numbered from 0."
    elif result.participants < row_count:
        yield f"Only {result.participants} of the {row_count} rows are in it."
