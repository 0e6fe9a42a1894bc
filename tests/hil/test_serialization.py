from dataclasses import dataclass

import numpy as np
import pytest

from hil.serialization import from_stored, stored_keys, to_stored


@stored_keys(values="samples")
@dataclass
class Inner:
    values: np.ndarray


@stored_keys(row_count="rows", inner="part")
@dataclass
class Outer:
    row_count: int
    inner: Inner | None = None


def test_stored_keys_replace_field_names_in_nested_dataclasses():
    stored = to_stored(Outer(2, Inner(np.zeros(1))))
    assert stored == {"rows": 2, "part": {"samples": np.zeros(1)}}
    assert from_stored(Outer, stored) == Outer(2, Inner(np.zeros(1)))
    assert from_stored(Outer, {"rows": 2, "part": None}) == from_stored(Outer, {"rows": 2}) == Outer(2)


def test_a_stored_array_does_not_change_with_its_source():
    inner = Inner(np.zeros(1))
    stored = to_stored(inner)
    inner.values += 1
    assert stored["samples"] == 0


def test_a_field_without_a_stored_key_is_rejected_at_definition():
    with pytest.raises(TypeError, match=r"differ in \['count', 'row_count'\]"):

        @stored_keys(count="rows")
        @dataclass
        class Renamed:
            row_count: int
