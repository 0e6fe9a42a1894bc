"""Writing a report: its page, and beside it exactly the PDF, CSV and LaTeX files that the page links."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hil.errors import InputError
from hil.reports.page import Page, StyledFigure
from hil.results.files import read_json, replace_atomically, write_json
from hil.results.migrations.exports import find_unindexed_exports
from hil.results.outputs import EXPORT_KINDS, PAGE_OUTPUT, check_output
from hil.results.runs import REPORT_FILE
from hil.results.sweep.layout import FIGURES_DIRECTORY, TABLES_DIRECTORY

INDEX_FORMAT_VERSION = 1


@dataclass(frozen=True)
class ExportedFile:
    name: str
    content: bytes


def write_report_files(page: Page, page_path: Path, table_files: Sequence[ExportedFile] = ()) -> None:
    """Write `page` with its figures and `table_files`, and delete the files that only its previous version had.

    A hidden index beside the page has the SHA-256 digest of each exported file. A file is deleted only if its name and
    its digest are in the index, so users' files, copies and edits remain.
    """
    check_output(page_path, PAGE_OUTPUT)
    directories = {name: _get_export_directory(page_path, name) for name in (FIGURES_DIRECTORY, TABLES_DIRECTORY)}
    index_path = page_path.with_name(f".{page_path.stem}.files.json")
    existing_paths = [path for directory in directories.values() for path in directory.glob("*") if path.is_file()]
    if index_path.exists():
        digests = _read_index(index_path)
    else:
        digests = {
            path.name: _compute_digest(path.read_bytes())
            for path in find_unindexed_exports(page_path, existing_paths)
            if path.suffix in EXPORT_KINDS and EXPORT_KINDS[path.suffix].recognizes(path)
        }
    page.write(page_path, {name: directory.name for name, directory in directories.items()})

    contents = {directories[TABLES_DIRECTORY] / file.name: file.content for file in table_files}
    contents |= {directories[FIGURES_DIRECTORY] / file.name: file.content for file in _render_figures(page)}
    new_digests = {path.name: _compute_digest(content) for path, content in contents.items()}
    for path in existing_paths:
        if path not in contents and path.name in digests and digests[path.name] == _compute_digest(path.read_bytes()):
            path.unlink()
    if new_digests or digests:
        write_json(index_path, {"format_version": INDEX_FORMAT_VERSION, "sha256": new_digests})
    for path, content in contents.items():
        path.parent.mkdir(exist_ok=True)
        check_output(path, EXPORT_KINDS[path.suffix])
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)


def _get_export_directory(page_path: Path, name: str) -> Path:
    return page_path.with_name(name if page_path.name == REPORT_FILE else f"{page_path.stem}-{name}")


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_index(index_path: Path) -> dict[str, str]:
    """Return the digests by file name. A damaged index is empty, so that nothing is deleted."""
    with suppress(InputError):
        if isinstance(digests := read_json(index_path, INDEX_FORMAT_VERSION).get("sha256"), dict):
            return digests
    return {}


def _render_figures(page: Page) -> Iterator[ExportedFile]:
    for figure in page.figures:
        if isinstance(figure, StyledFigure) and figure.file_stem:
            title, pdf = figure.axes[0].title, io.BytesIO()
            title_text = title.get_text()
            # In a paper the caption replaces the heading, so only the panel's settings remain.
            title.set_text(title_text.partition("\n")[2])
            metadata = {"CreationDate": None, "Title": " ".join(title_text.split()), "Subject": figure.get_label()}
            figure.savefig(pdf, format="pdf", metadata=metadata)
            title.set_text(title_text)
            yield ExportedFile(f"{figure.file_stem}.pdf", pdf.getvalue())
