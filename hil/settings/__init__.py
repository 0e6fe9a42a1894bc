"""Reads and validates users' settings files into frozen models."""

from hil.settings.documents import Document, FileOrContent
from hil.settings.files import read_yaml
from hil.settings.imports import import_object
from hil.settings.models import FilePath, Settings, Source, parse_settings, suggest_name
from hil.settings.overrides import Overrides, merge_overrides
from hil.settings.values import CountOrAll, Mask

__all__ = [
    "CountOrAll",
    "Document",
    "FileOrContent",
    "FilePath",
    "Mask",
    "Overrides",
    "Settings",
    "Source",
    "import_object",
    "merge_overrides",
    "parse_settings",
    "read_yaml",
    "suggest_name",
]
