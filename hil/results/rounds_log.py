"""`rounds.jsonl`: one object for each round, in order from round 1.

An editor or git may have changed its line endings, added blank lines or a byte-order mark, or removed the last newline.
"""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hil.errors import InputError

BLOCK_BYTES = 2**16
"""Larger blocks are slower, since their objects no longer fit in the CPU cache."""

RoundRecord = dict[str, Any]
"""The values that are stored for one round, by name."""


def read_blocks(path: Path, max_round: int | None = None) -> Iterator[tuple[list[RoundRecord], int]]:
    """Yield blocks of records up to round `max_round`, each with the byte offset at which its last record ends."""
    from pydantic_core import from_json  # Twice as fast as the json module.

    round_count = line_number = 0
    with path.open("rb") as file:
        end_offset = file.seek(len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0)
        while round_count != max_round and (lines := file.readlines(BLOCK_BYTES)):
            records = []
            for line in lines:
                line_number += 1
                if not line.isspace():
                    try:
                        record = from_json(line)
                    except ValueError:
                        if not line.endswith(b"\n") and b"\r" not in line.rstrip():
                            break  # A truncated line, from a run that was killed.
                        raise InputError(
                            f"{path}, line {line_number}: damaged; expected one JSON object in UTF-8"
                        ) from None
                    round_count += 1
                    if type(record) is not dict or record.get("round") != round_count:
                        raise InputError(
                            f"{path}, line {line_number}: expected round {round_count}; found {record!r:.60}"
                        )
                    records.append(record)
                end_offset += len(line)
                if round_count == max_round:
                    break
            if records:
                yield records, end_offset
