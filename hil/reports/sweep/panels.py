"""Grouping the points of a grid into panels, within which they are compared."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hil.reports.file_names import encode_label, join_stem, slugify
from hil.reports.labels import SELF_EXPLAINING_KEYS, describe_setting, get_setting_metric
from hil.results.sweep.layout import Label
from hil.results.sweep.reader import StoredPoint

MAX_LINES = 20
LINE_KEY_PREFIXES = ("scheme", "case", "sweep")
"""Keys with these prefixes distinguish the lines of a panel. If there is none, the grid's last key does."""


@dataclass(frozen=True)
class Panel:
    title: str
    lines: dict[str, list[StoredPoint]]
    """The points of each line, by its label. A line has one point, unless the x axis is a grid key."""
    file_suffix: str = ""
    """The panel's own settings, for file names."""
    line_file_suffixes: Mapping[str, str] = field(default_factory=dict)
    """Likewise for each line, by its label."""


def group_into_panels(points: Sequence[StoredPoint], x_key: str | None = None) -> list[Panel]:
    """Group `points` into panels of at most `MAX_LINES` lines. `x_key` is the grid key on the x axis, if any."""
    lines_by_panel: dict[tuple[str, str], dict[str, list[StoredPoint]]] = {}
    short_labels, line_file_suffixes = _shorten_labels(points), {}
    for point in points:
        labels = {key: short_labels[key][label] for key, label in point.labels.items() if key != x_key}
        line_keys = [key for key in labels if key.split(".")[0] in LINE_KEY_PREFIXES] or list(labels)[-1:]
        panel_keys = [key for key in labels if key not in line_keys]
        title = ", ".join(describe_setting(key, labels[key]) for key in panel_keys)
        line_label = ", ".join(describe_setting(key, labels[key]) for key in line_keys)
        line_label = line_label or describe_setting("scheme", point.scheme_kind)
        line_file_suffixes[line_label] = _encode_settings(point, line_keys)
        lines_by_panel.setdefault((title, _encode_settings(point, panel_keys)), {}).setdefault(line_label, []).append(
            point
        )
    return [
        Panel(title, dict(part), join_stem([file_suffix, f"part-{number}" * (number > 1)]), line_file_suffixes)
        for (title, file_suffix), lines in lines_by_panel.items()
        for number, part in enumerate(itertools.batched(lines.items(), MAX_LINES, strict=False), 1)
    ]


def _encode_settings(point: StoredPoint, keys: Sequence[str]) -> str:
    """Return the values of `keys` for a file name, such as "power-budget-minus-10-dbm". They are not rounded."""
    parts = []
    for key in keys:
        metric, label = get_setting_metric(key), point.labels[key]
        name = "" if key in SELF_EXPLAINING_KEYS and isinstance(label, str) else metric.label
        parts += [slugify(name), encode_label(label), slugify(metric.unit)]
    return join_stem(parts)


def _shorten_labels(points: Sequence[StoredPoint]) -> dict[str, dict[Label, Label]]:
    """Return display labels by key and label. A float like 0.30000000000000004 is rounded if all remain distinct."""
    labels_by_key: dict[str, dict[Label, Label]] = {}
    for point in points:
        for key, label in point.labels.items():
            is_long = isinstance(label, float) and float(f"{label:.12g}") != label
            labels_by_key.setdefault(key, {})[label] = float(f"{label:.4g}") if is_long else label
    return {
        key: rounded_labels
        if len(set(rounded_labels.values())) == len(rounded_labels)
        else {label: label for label in rounded_labels}
        for key, rounded_labels in labels_by_key.items()
    }
