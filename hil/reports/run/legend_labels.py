"""Legend labels that name the settings in which runs differ."""

from collections.abc import Mapping
from typing import Any

from hil.reports.labels import describe_setting, flatten_settings
from hil.results.runs import Run

SCHEME_KEY, BACKEND_KEY = "scheme.kind", "bench.backend"
MAX_NAMED_KEYS = 3
MAX_VALUE_LENGTH = 24
INCIDENTAL_KEYS = ("data.root", "data.download", "evaluate_every", "bench.survey_fingerprint")
"""These do not affect training."""

FlatSettings = dict[str, Any]


def label_runs(runs: Mapping[str, Run]) -> dict[str, str]:
    """Return a distinct label for each run by its name: up to `MAX_NAMED_KEYS` differing settings, then the name."""
    settings = {
        name: dict(flatten_settings(run.summary["experiment"] | {"bench": run.summary["bench"]}))
        for name, run in runs.items()
    }
    differing_keys = _find_differing_keys(list(settings.values()))
    named_keys = _select_keys(differing_keys, list(settings.values()))
    labels = {}
    for name, values in settings.items():
        parts = [_describe_value(key, values[key]) for key in named_keys if values.get(key) is not None]
        description = ", ".join(parts + ["..."] * (len(named_keys) < len(differing_keys)))
        labels[name] = f"{description} ({name})" if parts and description != name.replace("_", " ") else name
    return labels


def _find_differing_keys(settings: list[FlatSettings]) -> list[str]:
    """A key counts only if it differs among the runs that have it, and a scheme's key among runs of one scheme."""

    def is_differing(key: str) -> bool:
        is_per_scheme = key.startswith("scheme.") and key != SCHEME_KEY
        pairs = {
            (values.get(SCHEME_KEY) if is_per_scheme else None, repr(values[key]))
            for values in settings
            if key in values
        }
        return len(pairs) > len({scheme for scheme, _ in pairs})

    keys = dict.fromkeys([SCHEME_KEY, BACKEND_KEY, "bench.devices", *(key for values in settings for key in values)])
    return [key for key in keys if key not in INCIDENTAL_KEYS and is_differing(key)]


def _select_keys(differing_keys: list[str], settings: list[FlatSettings]) -> list[str]:
    """Prefer the scheme and the backend, and then the keys that separate runs whose labels would be equal."""
    selected_keys = [key for key in (SCHEME_KEY, BACKEND_KEY) if key in differing_keys]

    def count_labels(extra_key: str) -> int:
        return len({repr([values.get(key) for key in (*selected_keys, extra_key)]) for values in settings})

    while len(selected_keys) < min(MAX_NAMED_KEYS, len(differing_keys)):
        selected_keys.append(max((key for key in differing_keys if key not in selected_keys), key=count_labels))
    return selected_keys


def _describe_value(key: str, value: object) -> str:
    if key == BACKEND_KEY:
        return f"{value} bench"
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    is_long = len(text) > MAX_VALUE_LENGTH
    return describe_setting(key, f"...{text[-MAX_VALUE_LENGTH:]}" if is_long else text)
