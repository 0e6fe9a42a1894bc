"""Validation of output paths. A command may replace only its own kind of output, never an input or a stored result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from hil.errors import InputError
from hil.results import runs
from hil.results.files import check_output_directory
from hil.results.sweep import layout

RESERVED_FILE_NAMES = tuple(dict.fromkeys((*runs.FILE_NAMES, *layout.FILE_NAMES)))
"""The file names that run directories and sweep directories use."""


@dataclass(frozen=True)
class OutputKind:
    """A type of file that a command writes, and may therefore overwrite."""

    name: str
    """For error messages, such as "a sum"."""
    recognizes: Callable[[Path], bool]
    """Returns whether the content of an existing file identifies it as an earlier output of this kind."""


def _create_recognizer(prefix: bytes, marker: bytes, foreign_marker: bytes | None = None) -> Callable[[Path], bool]:
    """Return a predicate for files that start with `prefix`, contain `marker` and lack `foreign_marker`."""

    def recognizes(path: Path) -> bool:
        with path.open("rb") as file:
            if file.read(len(prefix)) != prefix:
                return False
            content = file.read()
        return marker in content and not (foreign_marker and foreign_marker in content)

    return recognizes


PAGE_OUTPUT = OutputKind(
    "a page that airsum wrote",
    _create_recognizer(b"<!doctype html>", b"color: #1c2430; background: #fff; max-width: 66rem"),
)
"""The marker is the first rule of the style sheet, which every page since the first release contains."""
FIGURE_OUTPUT = OutputKind(
    "a figure that airsum drew", _create_recognizer(b"%PDF", b"/Creator (Matplotlib", b"/CreationDate")
)
"""Matplotlib writes a creation date into users' own figures, and airsum omits it."""
CSV_OUTPUT = OutputKind("a table that airsum wrote", _create_recognizer(b"Line,", b""))
LATEX_OUTPUT = OutputKind("a table that airsum wrote", _create_recognizer(rb"\begin{tabular}", rb"\shortstack[r]"))


EXPORT_KINDS = {".pdf": FIGURE_OUTPUT, ".csv": CSV_OUTPUT, ".tex": LATEX_OUTPUT}
"""The kinds of file that a report exports, by suffix."""


def check_output(path: Path, kind: OutputKind, inputs: Iterable[Path] = ()) -> None:
    """Raise `InputError` if an output cannot be written to `path`, or would overwrite data. Call it before computing.

    Args:
        path: The output file.
        kind: The only kind of existing file that may be replaced.
        inputs: The command's input files, none of which may be `path`.
    """
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"cannot write {path}: name a file in a directory that exists")
    if path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in inputs):
        raise InputError(f"{path} is also an input; choose another name")
    # These names are reserved even while their files are empty or not yet written.
    is_in_results_directory = any((path.parent / name).exists() for name in (runs.SUMMARY_FILE, layout.MANIFEST_FILE))
    if (
        is_in_results_directory
        and path.name in (*RESERVED_FILE_NAMES, ".lock")
        and (path.name, kind) != (runs.REPORT_FILE, PAGE_OUTPUT)
    ):
        raise InputError(f"{path} belongs to the results in that directory; choose another name")
    if path.exists() and path.stat().st_size and not kind.recognizes(path):
        raise InputError(f"{path} exists and is not {kind.name}, so it is left as it is; choose another name")


def validate_unused_directory(output_directory: Path, advice: str = "") -> None:
    """Raise `InputError` if `output_directory` has any file in `RESERVED_FILE_NAMES`. `advice` ends the message.

    An empty log is ignored: a process that was killed before it wrote its summary or manifest leaves one.
    """
    check_output_directory(output_directory)
    for name in RESERVED_FILE_NAMES:
        if (output_directory / name).exists() and (
            name not in (runs.ROUNDS_FILE, layout.JOURNAL_FILE) or (output_directory / name).stat().st_size
        ):
            raise InputError(f"{output_directory} already holds {name}; choose another --out{advice}")
