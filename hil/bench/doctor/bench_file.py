"""`doctor --write`: a Pluto bench file with the suggested gains."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from hil.bench.pluto import PlutoBench
from hil.settings import merge_overrides

FILE_HEADER = "# Written by `airsum doctor --write`, with its suggested gains.\n"


def is_suggested_bench_file(path: Path) -> bool:
    """Return whether the file at `path` starts with `FILE_HEADER`."""
    with path.open("rb") as file:
        return file.read(len(FILE_HEADER)) == FILE_HEADER.encode()


def format_bench_file(bench: PlutoBench, gains_db: Mapping[str, float]) -> str:
    """Return the YAML text of `bench` with `gains_db`, whose keys are dotted, such as `receiver.gain_db`."""
    raw_settings: dict[str, Any] = {"backend": bench.backend} | bench.model_dump(mode="json", exclude_defaults=True)
    if bench.mirrors and not bench.mirrors.driver:
        raw_settings["mirrors"].pop("folder", None)
    body = yaml.safe_dump(merge_overrides(raw_settings, gains_db), sort_keys=False, default_flow_style=None, width=120)
    return FILE_HEADER + body
