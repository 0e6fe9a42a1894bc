"""The settings of an experiment file, and `Setup`, which pairs them with a bench's settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, field_serializer, field_validator

from hil.aggregation.observer import NULL_OBSERVER, RoundObserver
from hil.aggregation.pipeline import AggregationPipeline
from hil.aggregation.privacy.settings import PrivacySettings
from hil.aggregation.round_loop import RoundLoop
from hil.aggregation.schedulers import create_selector
from hil.aggregation.telemetry import Telemetry
from hil.aggregation.timing import ComputeTiming
from hil.aggregation.transforms.base import UpdateTransform
from hil.aggregation.transforms.registry import NO_COMPRESSION, create_compression
from hil.bench.opening import open_link
from hil.bench.settings import Bench, RigBench, apply_bench_overrides, get_bench_class
from hil.errors import InputError
from hil.learning.settings import MODELS, DataSettings, TrainingSettings, validate_name_or_object
from hil.link import Link, LinkInfo
from hil.results.migrations.settings import migrate_bench, migrate_experiment, migrate_scheme
from hil.results.runs import FORMAT_VERSION
from hil.schemes.base import Scheme
from hil.schemes.registry import DEFAULT_KIND, Task, make_scheme, resolve_scheme_class
from hil.settings import Document, FileOrContent, Overrides, Settings, Source, parse_settings, read_yaml
from hil.settings.imports import allow_imports_from
from hil.settings.objects import NameOrObject, get_stored_name
from hil.settings.overrides import split_bench_overrides

if TYPE_CHECKING:
    from hil.aggregation.privacy.mechanism import PrivacyMechanism

SettingsReader = Callable[[Path], dict[str, Any]]

DEFAULT_ROUND_COUNT = 100
MAX_ROUNDS = 1_000_000
BUNDLED_CONFIG_DIRECTORY = Path(str(resources.files("hil.configs")))
DEMO_EXPERIMENT = BUNDLED_CONFIG_DIRECTORY / "experiments" / "demo.yaml"
PAPER_BENCH = BUNDLED_CONFIG_DIRECTORY / "benches" / "paper.yaml"
DEMO_BENCH = BUNDLED_CONFIG_DIRECTORY / "benches" / "cell.yaml"


class Experiment(Settings):
    seed: int = Field(0, ge=0)
    rounds: int | None = Field(None, ge=1, le=MAX_ROUNDS)
    time_units: float | None = Field(None, gt=0, le=MAX_ROUNDS)
    air_time_s: float | None = Field(None, gt=0)
    elapsed_s: float | None = Field(None, gt=0)
    energy: float | None = Field(None, gt=0)
    evaluate_every: int = Field(10, ge=1)
    max_skipped_rounds: int = Field(20, ge=1)
    """The run stops after this many consecutive skipped rounds."""
    data: DataSettings = Field({}, validate_default=True)
    model: NameOrObject = "mlp"
    training: TrainingSettings = Field({}, validate_default=True)
    scheme: dict[str, Any] = Field(default_factory=dict)
    compression: dict[str, Any] = Field(default_factory=dict)
    privacy: PrivacySettings | None = None

    @field_validator("model")
    @classmethod
    def _validate_model(cls, name: Any) -> Any:
        return validate_name_or_object(name, MODELS)

    @field_validator("scheme", mode="before")
    @classmethod
    def _expand_scheme_shorthand(cls, scheme: object) -> object:
        return {} if scheme is None else {"kind": scheme} if isinstance(scheme, str | type | Scheme) else scheme

    @field_serializer("scheme", when_used="json")
    def _serialize_scheme(self, scheme: dict[str, Any]) -> dict[str, Any]:
        return scheme | {"kind": get_stored_name(scheme.get("kind", DEFAULT_KIND))}

    @field_validator("compression", mode="before")
    @classmethod
    def _expand_compression_shorthand(cls, compression: object) -> object:
        return {} if compression is None else compression if isinstance(compression, dict) else {"kind": compression}

    @field_serializer("compression", when_used="json")
    def _serialize_compression(self, compression: dict[str, Any]) -> dict[str, Any]:
        return compression | {"kind": get_stored_name(compression.get("kind", NO_COMPRESSION))}

    @classmethod
    def suggest_key(cls, unknown_key: str) -> str:
        if unknown_key in ("experiment", "grid"):
            return "it is a key of a sweep; use `airsum sweep`, or `airsum.sweep` from Python"
        if unknown_key == "bench":
            return "the bench has its own file; pass it with --bench"
        if unknown_key in get_bench_class({"backend": "symbol"}, Source.from_python()).model_fields:
            return f"it belongs in the bench file (--bench); as an override, did you mean bench.{unknown_key}?"
        return super().suggest_key(unknown_key)

    @property
    def round_limit(self) -> int:
        has_cost_limit = self.time_units or self.air_time_s or self.elapsed_s or self.energy
        return self.rounds or (MAX_ROUNDS if has_cost_limit else DEFAULT_ROUND_COUNT)

    def resolve_privacy(self) -> PrivacySettings | None:
        """Return `privacy`, with `rounds` defaulting to the run's number of rounds if that is known in advance."""
        if self.privacy is None or self.privacy.rounds or self.round_limit == MAX_ROUNDS:
            return self.privacy
        return self.privacy.model_copy(update={"rounds": self.round_limit})

    def validate_limits(self, total_energy: float) -> None:
        """Raise `InputError` if `energy` is the only limit, and a completed round left `total_energy` at zero."""
        if self.energy and not (total_energy or self.rounds or self.time_units or self.air_time_s or self.elapsed_s):
            raise InputError("energy: the scheme uses no energy, so the run would not end; give rounds too")

    def compute_progress(
        self, round_count: int, time_units: float, air_time_s: float, elapsed_s: float = 0.0, energy: float = 0.0
    ) -> float:
        """Return the completed fraction of the run: the largest ratio of a total to its limit, at most 1."""
        limits = [(round_count, self.round_limit), (time_units, self.time_units), (air_time_s, self.air_time_s)]
        limits += [(elapsed_s, self.elapsed_s), (energy, self.energy)]
        return min(max(total / limit for total, limit in limits if limit), 1)


@dataclass(frozen=True)
class Setup:
    """The validated settings that determine a run."""

    experiment: Experiment
    bench: Bench
    source: Source
    """The origin of the experiment's settings."""
    bench_source: Source

    @classmethod
    def from_documents(
        cls,
        experiment: Document,
        bench: Document,
        overrides: Overrides | None = None,
        task: Task = "train",
        began_in_format: int = FORMAT_VERSION,
    ) -> Self:
        """Apply `overrides` to both documents, and validate the result.

        Args:
            experiment: The experiment's raw settings.
            bench: The bench's raw settings.
            overrides: Changes by dotted key. Keys of the bench start with `bench.`.
            task: Selects the scheme's defaults. For "train", the algorithm is validated too.
            began_in_format: The format version in which the run started, whose defaults apply.
        """
        experiment_overrides, replacement_bench, bench_overrides = split_bench_overrides(overrides or {})
        experiment = _drop_inapplicable_scheme_keys(experiment, experiment_overrides).apply_overrides(
            experiment_overrides
        )
        bench = apply_bench_overrides(
            bench if replacement_bench is None else Document.from_file_or_content(replacement_bench), bench_overrides
        )
        source = experiment.source

        validated = parse_settings(Experiment, migrate_experiment(experiment.content, began_in_format), source)
        kind = validated.scheme.get("kind", DEFAULT_KIND)
        scheme = make_scheme(
            migrate_scheme(validated.scheme, resolve_scheme_class(kind, source).settings_model, began_in_format),
            source,
            task,
        )
        if task == "train":
            _validate_algorithm(validated.training, scheme, source)
        scheme_settings = {} if isinstance(kind, Scheme) else scheme.settings.model_dump(mode="json")
        resolved = validated.model_copy(update={"scheme": {"kind": kind, **scheme_settings}})
        if compression := create_compression(validated.compression, scheme, source):
            compression_settings = validated.compression | compression.compressor.settings.model_dump(mode="json")
            resolved = resolved.model_copy(update={"compression": compression_settings})
            if task == "train":
                compression.validate_algorithm(validated.training.algorithm_class, source)
        backend = get_bench_class(bench.content, bench.source)
        return cls(
            resolved,
            parse_settings(backend, migrate_bench(bench.content, began_in_format), bench.source),
            source,
            bench.source,
        )

    @property
    def uses_radios(self) -> bool:
        """Whether the bench is a set of radios outside this process: physical, emulated, or in GNU Radio."""
        return isinstance(self.bench, RigBench) and not self.bench.self_contained

    def replace_scheme(self, scheme: object) -> Self:
        """Return this setup with `scheme`, in any form that the key takes, and none of the old settings."""
        raw_settings = {"kind": DEFAULT_KIND} | parse_settings(Experiment, {"scheme": scheme}, self.source).scheme
        settings = make_scheme(raw_settings, self.source).settings
        resolved = {} if isinstance(raw_settings["kind"], Scheme) else settings.model_dump(mode="json")
        return replace(self, experiment=self.experiment.model_copy(update={"scheme": raw_settings | resolved}))

    def dump_settings(self) -> dict[str, Any]:
        """Return the settings of the experiment and of the bench as JSON values, including every default."""
        return {"experiment": self.experiment.model_dump(mode="json"), "bench": self.bench.model_dump(mode="json")}

    def create_scheme(self) -> Scheme:
        return make_scheme(self.experiment.scheme, self.source)

    def create_transforms(self, scheme: Scheme) -> list[UpdateTransform]:
        """Return new transforms for `scheme`, in the order in which devices apply them."""
        compression = create_compression(self.experiment.compression, scheme, self.source)
        return [compression] if compression else []

    def create_privacy(self, link_info: LinkInfo) -> PrivacyMechanism | None:
        """Return a privacy mechanism with an unspent budget, or None if the experiment has no `privacy`."""
        if (settings := self.experiment.resolve_privacy()) is None:
            return None
        if link_info.fleet is not None:
            raise InputError(
                f"{self.source.name}: privacy: on a remote bench, move this section to each device's file, "
                "where the server cannot change it"
            )
        from hil.aggregation.privacy.mechanism import create_mechanism  # It imports SciPy.

        with self.annotate_errors():
            return create_mechanism(settings, link_info)

    def create_pipeline(self, link_info: LinkInfo, privacy: PrivacyMechanism | None) -> AggregationPipeline:
        """Return a new scheme with its transforms, after checking that it can run on the link and with `privacy`."""
        scheme = self.create_scheme()
        with self.annotate_errors():
            if link_info.subcarriers > 1 and not scheme.supports_subcarriers:
                raise InputError(
                    f"scheme.kind: {type(scheme).__name__} does not support the bench's {link_info.subcarriers} "
                    "subcarriers; use mirror or truncated_inversion, or set bench.subcarriers to 1"
                )
            scheme.check(link_info)
            transforms = self.create_transforms(scheme)
            if privacy:
                privacy.validate_transforms(transforms)
                privacy.attach_scheme(scheme)
                transforms.append(privacy.transform)
        if link_info.fleet is None:
            return AggregationPipeline(scheme, transforms, self.experiment.seed)
        from hil.remote.pipeline import RemotePipeline  # It imports ZeroMQ.

        device_settings = self.experiment.model_dump(mode="json", include={"scheme", "compression"})
        return RemotePipeline(scheme, transforms, self.experiment.seed, link_info.fleet, device_settings)

    def create_round_loop(self, link: Link) -> RoundLoop:
        """Return a round loop on `link`, with a new pipeline and a new device selector."""
        experiment = self.experiment
        with self.annotate_errors():
            timing = ComputeTiming.from_settings(experiment.training, link.info.devices, experiment.seed)
            selector = create_selector(
                experiment.training, timing.min_times_s, experiment.seed, self.source.base_directory
            )
        privacy = self.create_privacy(link.info)
        pipeline = self.create_pipeline(link.info, privacy)
        round_loop = RoundLoop(link, pipeline, selector, experiment.max_skipped_rounds, privacy, timing)
        round_loop.telemetry = Telemetry(link.info) if self.uses_radios else None
        return round_loop

    @contextmanager
    def open_bench(self, observer: RoundObserver = NULL_OBSERVER) -> Iterator[Link]:
        """Open the bench as a link that `observer` observes.

        Inside the block, user modules are importable from the settings' directories.
        """
        with (
            allow_imports_from(self.source.base_directory, self.bench_source.base_directory),
            open_link(self.bench, self.experiment.seed) as bench_link,
            observer.observe_link(bench_link, bench_link) as link,
        ):
            yield link

    @contextmanager
    def annotate_errors(self) -> Iterator[None]:
        """Prefix each `InputError` from the block with the experiment file's name.

        Errors from validating the data or the open bench lack that name.
        """
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.source.name}: {error}") from error


def load_setup(
    experiment: FileOrContent | None = None,
    bench: FileOrContent | None = None,
    overrides: Overrides | None = None,
    task: Task = "train",
) -> Setup:
    """Load and validate an experiment and a bench, each given as a path or a dict.

    `experiment` defaults to the demo. `bench` defaults to the demo's cell if `experiment` is None, and otherwise to
    the mirror paper's bench.
    """
    default_bench = DEMO_BENCH if experiment is None else PAPER_BENCH
    return Setup.from_documents(
        load_default_document(DEMO_EXPERIMENT, Path.cwd())
        if experiment is None
        else Document.from_file_or_content(experiment),
        load_default_document(default_bench, Path.cwd()) if bench is None else Document.from_file_or_content(bench),
        overrides,
        task,
    )


def load_default_document(bundled_path: Path, base_directory: Path, read: SettingsReader = read_yaml) -> Document:
    """Read a bundled default file. Its relative paths resolve against `base_directory`, not the installation."""
    return Document(read(bundled_path), Source(bundled_path.name, base_directory))


def _validate_algorithm(training: TrainingSettings, scheme: Scheme, source: Source) -> None:
    try:
        training.algorithm_class.validate_estimate(scheme.instead_of_mean)
        training.algorithm_class.validate_optimizer(training.optimizer)
    except InputError as error:
        raise InputError(f"{source.name}: {error}") from None


def _drop_inapplicable_scheme_keys(experiment: Document, overrides: Overrides) -> Document:
    """If `scheme.kind` is overridden, drop the scheme keys that only the file's original kind accepts."""
    scheme = experiment.content.get("scheme")
    if "scheme.kind" not in overrides or not isinstance(scheme, dict):
        return experiment
    old_fields, new_fields = (
        resolve_scheme_class(kind, experiment.source).settings_model.model_fields
        for kind in (scheme.get("kind", DEFAULT_KIND), overrides["scheme.kind"])
    )
    retained_settings = {key: value for key, value in scheme.items() if key in new_fields or key not in old_fields}
    return Document({**experiment.content, "scheme": retained_settings}, experiment.source)
