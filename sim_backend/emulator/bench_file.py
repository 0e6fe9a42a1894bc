"""Writes and reads the `backend: pluto` file that holds a running emulator's addresses."""

import re
from pathlib import Path
from typing import Any

import yaml

from hil.errors import InputError
from hil.results.files import write_text
from sim_backend.emulator.server import HOST

_HEADER_PREFIX = f"# Emulated Plutos, written by airsum-emulate and good while it runs. It takes orders at {HOST}:"


def _read_first_line(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.readline(200)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def validate_destination(path: Path) -> None:
    """Raise `InputError` unless `path` is a new file, an empty file, or one that an emulator wrote."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no directory {path.parent}")
    if path.exists() and not (
        path.is_file() and (not path.stat().st_size or _read_first_line(path).startswith(_HEADER_PREFIX))
    ):
        raise InputError(f"{path} was not written by airsum-emulate; choose another name, or remove it first")


def write_bench_file(path: Path, bench_settings: dict[str, Any], control_port: int) -> None:
    """Write `bench_settings` to `path` as YAML, after a header comment that records `control_port`."""
    write_text(
        path,
        f"{_HEADER_PREFIX}{control_port}\n{yaml.safe_dump(bench_settings, sort_keys=False, default_flow_style=None)}",
    )


def read_control_port(path: Path) -> int:
    """Return the control port that the header of the bench file at `path` records."""
    match = re.fullmatch(rf"{re.escape(_HEADER_PREFIX)}(\d+)\s*", _read_first_line(path))
    if not match or int(match[1]) >= 2**16:
        raise InputError(f"{path} was not written by airsum-emulate; give the file that it wrote with --write")
    return int(match[1])
