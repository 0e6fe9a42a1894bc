"""The defaults of format 1, with which a run, sweep or survey that began in that format continues.

Each function takes unvalidated settings, either stored ones or the user's own file, and adds only the missing keys.
"""

from collections.abc import Mapping
from typing import Any

from hil.schemes.analog import AnalogSettings
from hil.schemes.digital.settings import DigitalSettings
from hil.schemes.ideal import IdealSettings
from hil.schemes.mirror import MirrorSettings
from hil.schemes.truncated_inversion import TruncatedInversionSettings
from hil.settings import Settings

FORMAT_1_SCHEME_DEFAULTS: dict[type[Settings], dict[str, Any]] = {
    IdealSettings: {"packing": "real"},
    AnalogSettings: {"objective": "mse", "packing": "real", "pilot_repeats": 4},
    MirrorSettings: {"phases": None},
    TruncatedInversionSettings: {"threshold": 0.1},
}
"""An entry applies to the subclasses of its settings model too."""


def migrate_experiment(experiment: Mapping[str, Any], format_version: int) -> Mapping[str, Any]:
    """Add `data.redraw: false` for format 1, which read a user's `Dataset` only once."""
    data = experiment.get("data") or {}
    if format_version == 1 and isinstance(data, dict) and ":" in str(data.get("name")):
        return {**experiment, "data": {"redraw": False} | data}
    return experiment


def migrate_scheme(scheme: Mapping[str, Any], settings_model: type[Settings], format_version: int) -> Mapping[str, Any]:
    """Add the defaults of format 1, which minimized the MSE, on the real axis, with fixed pilot and phase counts.

    Formats 1 and 2 decoded every bit of a digital upload.
    """
    if format_version <= 2 and issubclass(settings_model, DigitalSettings):
        scheme = {"coding": "ldpc", **scheme}
    for model, defaults in FORMAT_1_SCHEME_DEFAULTS.items():
        if format_version == 1 and issubclass(settings_model, model):
            scheme = {**defaults, **scheme}
    return scheme


def migrate_bench(bench: Mapping[str, Any], format_version: int) -> Mapping[str, Any]:
    """Add the defaults of format 1, which had a different model of coupled mirrors and different Pluto settings."""
    if format_version > 1:
        return bench
    migrated = dict(bench)
    if isinstance(mirrors := bench.get("mirrors"), dict) and mirrors.get("model") == "coupled":
        migrated["mirrors"] = {"coupling": "normalized", "radius_wavelengths": 0.25} | mirrors
    if bench.get("backend") == "pluto":
        migrated.setdefault("max_sample_rate_hz", 5e6)
        if isinstance(receiver := bench.get("receiver"), dict):
            migrated["receiver"] = {"gain_db": 30} | receiver
    return migrated


def has_carrier_dependent_channel(format_version: int) -> bool:
    """Return whether a survey's simulated channel differs between its carriers. In format 1 it did not."""
    return format_version > 1


def has_incomplete_settings(format_version: int) -> bool:
    """Return whether stored settings omit keys whose defaults have since changed, and must be resolved again."""
    return format_version == 1
