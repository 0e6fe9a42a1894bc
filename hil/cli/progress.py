"""A progress bar on a terminal, and plain status lines for redirected output."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ProgressCallback = Callable[[float, str], None]
"""Takes the completed fraction, and a status line or "" to keep the previous status."""


@contextmanager
def show_progress(*, has_prompts: bool = False) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar, or prints each status if stdout is not a terminal.

    `has_prompts` also selects printed lines, because the bar would overwrite a prompt.
    """
    if has_prompts or not sys.stdout.isatty():
        yield lambda _, status: print(status, flush=True) if status else None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (
        BarColumn(20),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, transient=True) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda completed_fraction, status: bar.update(
            task, completed=completed_fraction, description=status or None
        )


@contextmanager
def report_interrupts() -> Iterator[None]:
    """Print a KeyboardInterrupt's notes, such as how to resume. Typer would exit without showing them."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        print("airsum:", "; ".join(["interrupted", *getattr(interrupt, "__notes__", [])]), file=sys.stderr)
        raise
