"""Display names and short descriptions of metrics and settings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hil.metrics import Metric
from hil.reports.line_styles import SCHEME_KINDS

COST_AXES = ("round", "time_units", "channel_uses", "air_time_s", "elapsed_s", "energy")
"""The cumulative costs that every scheme reports, which can be the x axis of a plot."""

MAX_WEAK_WEIGHT = 0.5
"""A sender that arrives with at most this fraction of its intended weight is reported as weak."""
MISSING_WEIGHT = 0.005
"""A sender whose arriving weight is below this is reported as missing. It would print as 0.00."""
MAX_LISTED_SENDERS = 30
SELF_EXPLAINING_KEYS = ("scheme", "case", "sweep", "scheme.kind")
"""A text value of these keys is shown without the key."""
_SETTING_LABELS = {
    "max_power": "Power budget",
    "max_power_dbm": "Power budget",
    "count": "Mirrors",
    "dirichlet_alpha": "Dirichlet concentration",
    "rician_factor": "Rician K-factor",
    "csi_error_db": "CSI error",
    "radius_m": "Cell radius",
}
"""Axis labels for the settings whose keys are not self-explanatory, by the key's last component."""


def describe_level(level: str) -> str:
    phrases = {"bench": "measured on physical radios", "gnuradio": "simulated in GNU Radio"}
    return phrases.get(level, f"simulated, {level} bench")


def describe_score(accuracy: float | None, loss: float | None) -> str:
    if accuracy is not None:
        return f"test accuracy {accuracy:.1%}"
    return "test accuracy not measured" if loss is None else f"test loss {loss:.4g}"


def format_axis_label(metric: Metric) -> str:
    """Return the label and unit of `metric` for an axis or a heading, such as "Air time (s)"."""
    return f"{metric.label} ({metric.unit})" if metric.unit else metric.label


def format_inline_label(metric: Metric) -> str:
    """Return the label of `metric` with a lower-case initial, unless it starts with an acronym."""
    return metric.label if metric.label[:2].isupper() else metric.label[:1].lower() + metric.label[1:]


def get_setting_metric(key: str) -> Metric:
    """Return the label and unit of the dotted setting `key`. A power budget is linear, in the bench's own unit."""
    last_component = key.removesuffix(".kind").removesuffix(".name").rpartition(".")[2]
    return Metric(
        last_component, unit="" if last_component.endswith("power") else None, label=_SETTING_LABELS.get(last_component)
    )


def describe_setting(key: str, value: object) -> str:
    """Return a setting for a legend or a title, such as "power budget = -10 dBm"."""
    if key in SELF_EXPLAINING_KEYS and isinstance(value, str):
        return value.replace("_", " ") if value in SCHEME_KINDS else value
    metric = get_setting_metric(key)
    return f"{format_inline_label(metric)} = {value} {metric.unit}".rstrip()


def is_serious_loss(weights: Sequence[float | None], participant_fraction: float, min_fraction: float) -> bool:
    """Return whether a device is missing altogether, or `participant_fraction` is below `min_fraction`."""
    is_any_missing = any(weight is not None and weight < MISSING_WEIGHT for weight in weights)
    return is_any_missing or participant_fraction < min_fraction


def describe_lost_senders(weights: Sequence[float | None], indices: Iterable[int], noun: str) -> str:
    """Return a sentence that lists the missing and weak senders, or "" if there are none.

    Args:
        weights: Each sender's arriving weight as a fraction of the intended one, or None if unknown.
        indices: The index under which each sender is listed.
        noun: What `indices` refer to, such as "device".
    """
    lost_weights = {
        index: weight
        for index, weight in zip(indices, weights, strict=False)
        if weight is not None and weight <= MAX_WEAK_WEIGHT
    }
    missing_device_labels = [str(index) for index, weight in lost_weights.items() if abs(weight) < MISSING_WEIGHT]
    weak_device_labels = [
        f"{index} (weight {weight:.2f})" for index, weight in lost_weights.items() if abs(weight) >= MISSING_WEIGHT
    ]
    groups = (("Missing", missing_device_labels), ("Weak", weak_device_labels))
    return ". ".join(
        f"{heading}: {noun}{'s' * (len(names) > 1)} {_format_names(names)}" for heading, names in groups if names
    )


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:MAX_LISTED_SENDERS]) + f" and {len(names) - MAX_LISTED_SENDERS:,} more" * (
        len(names) > MAX_LISTED_SENDERS
    )


def label_directories(directories: Sequence[Path]) -> list[str]:
    """Return the name of each of `directories`, or their numbered paths if two names are equal."""
    names = [directory.resolve().name for directory in directories]
    return (
        names
        if len(set(names)) == len(names)
        else [f"{number}: {directory}" for number, directory in enumerate(directories, 1)]
    )


def flatten_settings(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the nested settings in `content` as pairs of dotted key and value."""
    for key, value in content.items():
        if isinstance(value, Mapping) and value:
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
