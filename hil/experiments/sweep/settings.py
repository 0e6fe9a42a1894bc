"""The settings model of a sweep file."""

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from hil.experiments.configuration.experiment import Experiment
from hil.results.sweep.layout import Label, Plot
from hil.settings import Settings
from hil.settings.objects import get_display_name
from hil.settings.overrides import flatten_overrides
from hil.settings.values import normalize_value

MAX_RUNS = 1_000_000
MAX_POINTS = 10_000
MAX_GRID_KEYS = 24
"""Each is a dimension of `results.nc`, and HDF5 allows 32."""
CASE = "case"
"""The grid key whose values each set several keys."""
LABEL_ADVICE = "; to distinguish values, write each as a mapping with a `label`"


class SweepFile(Settings):
    title: str | None = Field(None, coerce_numbers_to_str=True)
    experiment: str | dict[str, Any] | None = None
    bench: str | dict[str, Any] | None = None
    task: Literal["train", "sum"] = "train"
    length: int = Field(1000, ge=2, le=10_000_000)
    """The length of the random vectors that `task: sum` adds."""
    seeds: tuple[int, ...] = (0,)
    set: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Any] = Field(default_factory=dict)
    plots: tuple[Plot, ...] = ()
    target_accuracy: float | None = Field(None, gt=0, le=1)
    """The tables give the cost of reaching this test accuracy."""
    fade_depths: bool | None = None
    """Whether each run first measures the devices' fade depths. By default it does on radios, and with `--move`."""

    @classmethod
    def suggest_key(cls, unknown_key: str) -> str:
        section_name = unknown_key.partition(".")[0]
        if section_name == "bench" or section_name in Experiment.model_fields.keys() - {"seed"}:
            return "it is a setting of the runs; put it under `set`, or under `grid` with a list of values"
        return super().suggest_key(unknown_key)

    @field_validator("seeds", mode="before")
    @classmethod
    def _parse_seeds(cls, seeds: object) -> object:
        seeds = normalize_value(seeds, int)
        if isinstance(seeds, str) and seeds.isdecimal():
            seeds = int(seeds)
        if isinstance(seeds, int) and 1 <= seeds <= MAX_RUNS:
            return range(seeds)
        if isinstance(seeds, list | tuple | range) and 1 <= len(seeds) <= MAX_RUNS:
            if not all(isinstance(seed, int) and 0 <= seed < 2**63 for seed in seeds):
                raise ValueError("each seed must be an integer from 0 to 2**63 - 1")
            _reject_duplicates(seeds, "seed")
            return seeds
        raise ValueError(f"expected a count from 1 to {MAX_RUNS:,} or a list of seeds; found {seeds!r:.60}")

    @field_validator("experiment", "bench", mode="before")
    @classmethod
    def _convert_path_to_string(cls, value: object) -> object:
        return str(value) if isinstance(value, Path) else value

    @field_validator("plots", mode="before")
    @classmethod
    def _default_empty_plots(cls, plots: object) -> object:
        return () if plots is None else plots

    @field_validator("set", "grid", mode="before")
    @classmethod
    def _flatten_keys(cls, content: object) -> object:
        if not isinstance(content, dict):
            return {} if content in (None, "none") else content
        pairs = list(flatten_overrides(content))
        _reject_duplicates([key for key, _ in pairs], "the key")
        return dict(pairs)

    @field_validator("grid")
    @classmethod
    def _parse_grid(cls, grid: dict[str, Any]) -> dict[str, list[GridValue]]:
        grid = {key: values.tolist() if hasattr(values, "tolist") else values for key, values in grid.items()}
        for key, values in grid.items():
            if not isinstance(values, list | tuple | range) or not values:
                raise ValueError(f"{key} needs a list of values in brackets, such as [1, 5]; found {values!r:.60}")
        if len(grid) > MAX_GRID_KEYS:
            raise ValueError(f"it has {len(grid)} keys; the limit is {MAX_GRID_KEYS}")
        if (point_count := _count_combinations(grid)) > MAX_POINTS:
            raise ValueError(f"it has {point_count:,} combinations; the limit is {MAX_POINTS:,}")
        choices_by_key = {key: [GridValue.from_setting(key, value) for value in values] for key, values in grid.items()}
        for key, choices in choices_by_key.items():
            labels = [choice.label for choice in choices]
            _reject_duplicates(labels, f"{key}:", LABEL_ADVICE)  # 1 and 1.0 are equal numbers,
            _reject_duplicates(map(str, labels), f"{key}:")  # and 1 and "1" are equal strings.
        return choices_by_key

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if (run_count := _count_combinations(self.grid) * len(self.seeds)) > MAX_RUNS:
            raise ValueError(f"the grid times the seeds is {run_count:,} runs; the limit is {MAX_RUNS:,}")
        if self.task != "sum" and "length" in self.model_fields_set:
            raise ValueError("length has a meaning only with `task: sum`")
        if duplicate_keys := self.grid.keys() & self.set.keys():
            raise ValueError(f"{min(duplicate_keys)} is under both set and grid")
        return self


@dataclass(frozen=True)
class GridValue:
    """One value of a grid key."""

    label: Label
    changes: dict[str, Any]
    """The settings that this value changes, by dotted key."""
    max_seed_count: int
    """The maximum number of seeds for which this value is run."""

    @classmethod
    def from_setting(cls, key: str, value: object) -> GridValue:
        value = value.item() if isinstance(value, np.generic) else str(value) if isinstance(value, Path) else value
        if not isinstance(value, dict):
            if key == CASE:
                raise ValueError(f"each {CASE} is a mapping, such as {{label: quiet, bench.noise_power: 0.1}}")
            return cls(_create_label(value), dict(flatten_overrides({key: value})), MAX_RUNS)
        settings = dict(value)
        label, max_seed_count = settings.pop("label", None), settings.pop("seeds", MAX_RUNS)
        if isinstance(label, bool):
            raise ValueError(f"{key}: put a label such as on, off, yes or no in quotes; YAML read it as {label}")
        if type(max_seed_count) is not int or max_seed_count < 1:
            raise ValueError(f"{key}: seeds must be a count from 1; found {max_seed_count!r:.60}")
        changes = dict(flatten_overrides(settings if key == CASE else {key: settings}))
        return cls(_create_label(settings if label is None else label), changes, max_seed_count)


def _create_label(value: object) -> Label:
    """Return `value` if it is a number that JSON and netCDF can store, and otherwise a string."""
    if isinstance(value, str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**63:
        return value
    if isinstance(value, dict):
        terms = (
            str(_create_label(item)) if key in ("kind", "scheme") else f"{key}={_create_label(item)}"
            for key, item in value.items()
        )
        return " ".join(terms) or "unchanged"
    try:
        return json.dumps(value)
    except TypeError:
        return get_display_name(value)


def _count_combinations(grid: dict[str, Any]) -> int:
    return math.prod(map(len, grid.values()))


def _reject_duplicates(items: Iterable[Hashable], description: str, advice: str = "") -> None:
    for item, count in Counter(items).most_common(1):
        if count > 1:
            raise ValueError(f"{description} {item} is given twice{advice}")
