"""The base classes of every backend's settings, and loading of bench files."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any, ClassVar

from pydantic import Field

from hil.errors import InputError
from hil.link import Link
from hil.radios.listener import Listener
from hil.radios.rig import Rig
from hil.radios.settings import RadioSettings
from hil.settings import Document, FileOrContent, Overrides, Settings, Source, parse_settings, suggest_name
from hil.settings.imports import import_object
from hil.settings.objects import NameOrObject, get_display_name
from hil.settings.overrides import split_bench_overrides

MAX_DEVICES = 10_000
MAX_MIRRORS = 16


class Bench(Settings):
    """A bench file. A backend is a subclass, which the entry-point group `airsum.backends` may give a name.

    Attributes:
        backend: A registered name, `module:Class`, or the class itself.
        self_contained: Whether `open` builds an independent simulation from the seed. A sweep then opens many instances
            at once, and a survey uses a new seed for each placement. Otherwise the bench is treated as one physical set
            of radios.
        tunable: Whether the key `carrier_hz` retunes the bench.
        remedies: The keys that may change when a run is resumed, because changing them can correct a bench fault.
        alternatives: Groups of mutually exclusive keys. Overriding one key of a group removes the others from the
            file's settings.
    """

    backend: NameOrObject

    self_contained: ClassVar[bool] = False
    tunable: ClassVar[bool] = False
    remedies: ClassVar[tuple[str, ...]] = ()
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = ()

    @abstractmethod
    def open(self, seed: int) -> AbstractContextManager[Link | Rig]:
        """Return a context that starts the bench and stops all transmission on exit. `seed` keys any simulation."""


class RigBench(Bench, RadioSettings):
    """A bench of physical or simulated radios. `open_link` adds the physical layer to its rig.

    Attributes:
        tunable: True, since radios have a `carrier_hz`.
        remedies: The latency, the mirrors' timing, the carriers, the sample rate, the target SNR and the radios.
        devices: The number of devices, by default one per transmitter. Further devices are time-multiplexed: device k
            uses transmitter `k % transmitters`.
    """

    tunable: ClassVar[bool] = True
    remedies: ClassVar[tuple[str, ...]] = (
        *("latency_s", "mirror_guard_s", "mirrors.settle_s", "carrier_hz", "carriers_hz", "sample_rate_hz"),
        *("target_snr_db", "transmitters", "receiver"),
    )

    devices: int | None = Field(None, ge=1, le=MAX_DEVICES)

    @abstractmethod
    def open(self, seed: int) -> AbstractContextManager[Rig]:
        """Return a context that configures the radios without transmitting, and stops all transmission on exit.

        `seed` keys any simulation.
        """

    def open_scan_receiver(self) -> AbstractContextManager[Listener]:
        """Return a context that opens only the receiver, with every transmitter's oscillator off, for `airsum scan`."""
        raise InputError(f"a {self.backend} bench cannot tune its receiver, so it cannot scan")


@cache
def get_backend_entry_points() -> EntryPoints:
    return entry_points(group="airsum.backends")


def get_bench_class(raw_settings: Mapping[str, Any], source: Source) -> type[Bench]:
    """Return the settings class of the backend that `raw_settings` names. `source` labels error messages."""
    name, backend_names = raw_settings.get("backend"), sorted(get_backend_entry_points().names)
    if name is None:
        raise InputError(f"{source.name}: backend: this key is required; choose from {', '.join(backend_names)}")
    if not isinstance(name, str) or ":" in name or name.startswith("<"):
        try:
            return _resolve_user_backend(name, source)
        except InputError as error:
            raise InputError(f"{source.name}: backend: {error}") from error
    if name not in backend_names:
        advice = suggest_name(name, [*backend_names, "module:Class"])
        raise InputError(f"{source.name}: backend: unknown backend {name}; {advice}")
    model: type[Bench] = get_backend_entry_points()[name].load()
    return model


def _resolve_user_backend(name: object, source: Source) -> type[Bench]:
    candidate = import_object(name, source.base_directory) if isinstance(name, str) else name
    if not (isinstance(candidate, type) and issubclass(candidate, Bench)):
        raise InputError(f"{get_display_name(candidate)} is not a subclass of hil.bench.settings.Bench")
    if inspect.isabstract(candidate):
        raise InputError(f"{candidate.__name__} must define {', '.join(sorted(candidate.__abstractmethods__))}")
    return candidate


def parse_bench(raw_settings: Mapping[str, Any], source: Source) -> Bench:
    """Validate `raw_settings` against its backend's model, without opening the bench."""
    return parse_settings(get_bench_class(raw_settings, source), raw_settings, source)


def apply_bench_overrides(document: Document, overrides: Overrides) -> Document:
    """Apply `overrides`, whose keys have no `bench.` prefix, to `document`, and drop the keys that they exclude."""
    updated = document.apply_overrides(overrides)
    overridden_keys = {key.split(".")[0] for key, value in overrides.items() if value is not None}
    groups = get_bench_class(updated.content, updated.source).alternatives
    excluded_keys = {key for group in groups if overridden_keys.intersection(group) for key in group} - overridden_keys
    return Document({key: value for key, value in updated.content.items() if key not in excluded_keys}, updated.source)


def load_bench(bench: FileOrContent, overrides: Overrides | None = None) -> Bench:
    """Load and validate a bench.

    Args:
        bench: The path of a bench file, or its settings as a dict.
        overrides: Values by dotted key, such as `{"mirrors.count": 4}`. The prefix `bench.` is optional.

    Returns:
        The settings, as an instance of the backend's class. The bench is not opened.

    Raises:
        InputError: The file cannot be read, or a key is invalid.
    """
    unprefixed, replacement_bench, prefixed = split_bench_overrides(overrides or {})
    document = apply_bench_overrides(Document.from_file_or_content(replacement_bench or bench), unprefixed | prefixed)
    return parse_bench(document.content, document.source)
