"""The fingerprints of a setup, and their comparison with the stored ones."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hil.errors import InputError
from hil.experiments.configuration.experiment import Setup
from hil.experiments.configuration.fingerprints.digests import CODE_PREFIX, INITIAL_WEIGHTS, compute_digests
from hil.experiments.configuration.fingerprints.versions import is_outdated
from hil.settings.imports import import_object, reimport_user_modules

Fingerprints = dict[str, dict[str, str]]
"""For each key whose value is the user's own code or object, the digest of each of its components."""
FingerprintCache = dict[tuple[object, Path], dict[str, str]]
"""Digests by name or object identity, and module directory. The caller must keep the objects alive."""

MAX_REPORTED_COMPONENTS = 3


def compute_run_fingerprints(setup: Setup) -> Fingerprints:
    """Return the fingerprints of what this process would run, without the weights, which a checkpoint replaces."""
    fingerprints = {
        key: _compute_setting_digests(key, value, _get_module_directory(setup, key))
        for key, value in _get_user_code(setup).items()
    }
    fingerprints.get("model", {}).pop(INITIAL_WEIGHTS, None)
    return fingerprints


def compute_sweep_fingerprints(setup: Setup, cache: FingerprintCache) -> Fingerprints:
    """Return the fingerprints of what a new worker would run. `cache` is shared between the points of a sweep."""
    fingerprints = {}
    for key, value in _get_user_code(setup).items():
        is_name, module_directory = isinstance(value, str), _get_module_directory(setup, key)
        cache_key = value if is_name else id(value), module_directory
        if cache_key not in cache:
            with reimport_user_modules(module_directory) if is_name else nullcontext():
                cache[cache_key] = _compute_setting_digests(key, value, module_directory)
        fingerprints[key] = cache[cache_key]
    return fingerprints


def _get_user_code(setup: Setup) -> dict[str, Any]:
    """Return the settings that are Python objects or `module:object` names.

    Data is excluded because it has a content fingerprint, and a mirror driver because it is part of the hardware.
    """
    experiment = setup.experiment
    values = {"model": experiment.model, "training.loss": experiment.training.loss, "scheme": experiment.scheme["kind"]}
    values["compression"] = experiment.compression.get("kind", "none")
    values |= {f"training.{key}": section["kind"] for key, section in experiment.training if isinstance(section, dict)}
    values["training.scheduler"] = experiment.training.scheduler
    if (channel_model := getattr(setup.bench, "channel_model", None)) is not None:
        values["bench.channel_model"] = channel_model
    if setup.bench.self_contained:
        values["bench.backend"] = setup.bench.backend
    return {key: value for key, value in values.items() if not isinstance(value, str) or ":" in value}


def _get_module_directory(setup: Setup, key: str) -> Path:
    return (setup.bench_source if key.startswith("bench.") else setup.source).base_directory


def _compute_setting_digests(key: str, value: Any, module_directory: Path) -> dict[str, str]:
    if not isinstance(value, str):
        return compute_digests(value)
    if key in ("scheme", "compression", "training.scheduler") or key.startswith("bench."):
        return compute_digests(import_object(value, module_directory))

    from hil.learning.user_code import annotate_errors, resolve_object  # Imports torch, which sums do not need.

    with annotate_errors(key, include_libraries=True):
        return compute_digests(resolve_object(value, module_directory))


def check_fingerprints(stored: Fingerprints, current: Fingerprints, output_directory: Path) -> Fingerprints:
    """Raise `InputError` if a stored component has changed, and return the current digests of the stored components.

    A component is compared only under the package versions that it was stored with.
    """
    for key, stored_digests in stored.items():
        if not (changed := _find_changed_components(stored_digests, current.get(key, {}))):
            continue
        advice = f"use the original {key}"
        if changed == [INITIAL_WEIGHTS]:
            advice = "create the object with the same weights, for example after the same torch.manual_seed"
        raise InputError(
            f"{output_directory} was started with another {key}, which differs in "
            f"{', '.join(changed[:MAX_REPORTED_COMPONENTS])}; {advice}, or choose another --out"
        )
    return {
        key: {name: digest for name, digest in digests.items() if name in stored.get(key, {})}
        for key, digests in current.items()
    }


def _find_changed_components(stored: dict[str, str], current: dict[str, str]) -> list[str]:
    changed = [name for name, digest in stored.items() if current.get(name) != digest]
    if outdated := {name for name in changed if is_outdated(stored[name])}:
        # A component that only an outdated one referred to may have disappeared with the upgrade too.
        return [name for name in changed if name not in outdated and name in current]
    return changed


def check_worker_code(expected: Fingerprints, setup: Setup) -> None:
    """Raise `InputError` if this process has imported other code than the process that planned the sweep."""
    for key, digests in compute_run_fingerprints(setup).items():
        for name in _find_changed_components(expected.get(key, {}), digests):
            if name.startswith(CODE_PREFIX) and name in digests:
                raise InputError(
                    f"{key}: {name} differs between the sweep and the process that runs it; its module was edited "
                    "after it was imported, or two modules have its name; restart Python and any Dask workers"
                )


def drop_runtime_state(before: Fingerprints, after: Fingerprints) -> Fingerprints:
    """Return `before` without the components that a run changed itself, such as a counter, a log or a cache."""
    return {
        key: {name: digest for name, digest in digests.items() if after.get(key, {}).get(name) == digest}
        for key, digests in before.items()
    }
