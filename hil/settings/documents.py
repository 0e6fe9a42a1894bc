"""Unvalidated settings, paired with their source."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from hil.errors import InputError
from hil.settings.files import read_yaml
from hil.settings.models import Source
from hil.settings.overrides import Overrides, merge_overrides

FileOrContent = Path | str | Mapping[str, Any]


@dataclass(frozen=True)
class Document:
    content: Mapping[str, Any]
    source: Source

    @classmethod
    def from_file_or_content(cls, path_or_content: FileOrContent) -> Document:
        """Read a YAML file, or wrap a mapping."""
        if isinstance(path_or_content, Mapping):
            return cls(path_or_content, Source.from_python())
        if not isinstance(path_or_content, str | PathLike):
            raise InputError(f"expected settings as a file's path or a dict; found {path_or_content!r:.60}")
        return cls(read_yaml(Path(path_or_content)), Source.from_path(Path(path_or_content)))

    def apply_overrides(self, overrides: Overrides) -> Document:
        """Return a copy with `overrides` applied, whose source name says so."""
        source = (
            Source(f"{self.source.name} (with overrides)", self.source.base_directory) if overrides else self.source
        )
        return Document(merge_overrides(self.content, overrides), source)
