"""JSON Schemas of the files that users write, from which an editor completes and checks keys."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from hil.aggregation.transforms.registry import BUILT_IN_COMPRESSORS, NO_COMPRESSION, resolve_compressor_class
from hil.bench.settings import get_backend_entry_points
from hil.experiments.configuration.experiment import Experiment
from hil.experiments.sweep.settings import SweepFile
from hil.learning.algorithms import ALGORITHMS
from hil.learning.optimizer_settings import OPTIMIZERS
from hil.learning.settings import DATA_SETS, LOSSES, MODELS, SCHEDULERS
from hil.schemes.registry import BUILT_IN_SCHEMES, DEFAULT_KIND, resolve_scheme_class
from hil.settings import Settings, Source

Schema = dict[str, Any]

USER_CODE_SCHEMA = {"type": "string", "pattern": ":", "title": "module:object"}
NULL_SCHEMA = {"enum": [None, "none", "all"]}


class _ShorthandSchemaGenerator(GenerateJsonSchema):
    """Also accepts the short forms that the settings' validators parse. Those validators remain authoritative."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return {"anyOf": [self.generate_inner(schema["schema"]), NULL_SCHEMA]}

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        return super().tuple_schema(schema) | {"type": ["array", "object", "string", "null"]}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return super().model_schema(schema) | {"type": ["object", "string", "boolean", "null"]}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def load_scheme_models() -> dict[str, type[BaseModel]]:
    """Return the settings model of each built-in scheme, by kind."""
    return {kind: resolve_scheme_class(kind, Source.from_python()).settings_model for kind in BUILT_IN_SCHEMES}


def load_compression_models() -> dict[str, type[BaseModel]]:
    """Return the settings model of each built-in kind of compression."""
    classes = {kind: resolve_compressor_class(kind, Source.from_python()) for kind in BUILT_IN_COMPRESSORS}
    return {NO_COMPRESSION: Settings} | {kind: compressor.settings_model for kind, compressor in classes.items()}


def load_bench_models() -> dict[str, type[BaseModel]]:
    """Return the settings model of each backend, by name, including backends from other packages."""
    return {name: get_backend_entry_points()[name].load() for name in sorted(get_backend_entry_points().names)}


def build_schemas() -> dict[str, Schema]:
    """Return the schemas of `bench`, `experiment` and `sweep` files. Each is self-contained, with all `$defs`."""
    schemes, benches = load_scheme_models(), load_bench_models()
    models: set[type[BaseModel]] = {Experiment, SweepFile, *schemes.values(), *benches.values(), *ALGORITHMS.values()}
    compressions = load_compression_models()
    models |= {*OPTIMIZERS.values(), *compressions.values()}
    ordered = [(model, "validation") for model in sorted(models, key=lambda model: (model.__module__, model.__name__))]
    references, root_schema = models_json_schema(ordered, schema_generator=_ShorthandSchemaGenerator)  # type: ignore[arg-type]
    definitions = root_schema["$defs"]

    def get_definition(model: type[BaseModel]) -> Schema:
        return dict(definitions[references[model, "validation"]["$ref"].rpartition("/")[2]])

    def build_tagged_union(key: str, choices: Mapping[str, type[BaseModel]], default: str | None) -> Schema:
        """Return the schema of a mapping whose model is selected by `key`. With a `default`, a bare name is valid."""
        name = _build_name_schema(choices)
        cases = [
            {
                "if": {
                    "type": "object",
                    "properties": {key: {"const": choice}},
                    "required": [key] * (choice != default),
                },
                "then": get_definition(model)
                | {"properties": get_definition(model)["properties"] | {key: {"const": choice}}},
            }
            for choice, model in choices.items()
        ]
        mapping = {"type": "object", "properties": {key: name}, "allOf": cases}
        return (
            {"anyOf": [mapping, name, {"type": "null"}], "default": default}
            if default
            else mapping | {"required": [key]}
        )

    experiment, sweep = get_definition(Experiment), get_definition(SweepFile)
    experiment["properties"]["scheme"] = build_tagged_union("kind", schemes, DEFAULT_KIND)
    experiment["properties"]["compression"] = build_tagged_union("kind", compressions, NO_COMPRESSION)
    experiment["properties"]["model"] |= _build_name_schema(MODELS)
    definitions["DataSettings"]["properties"]["name"] |= _build_name_schema(DATA_SETS)
    training = definitions["TrainingSettings"]["properties"]
    training["loss"] |= _build_name_schema(LOSSES)
    training["scheduler"] |= _build_name_schema(SCHEDULERS)
    training["algorithm"] = build_tagged_union("kind", ALGORITHMS, next(iter(ALGORITHMS)))
    training["optimizer"] = build_tagged_union("kind", OPTIMIZERS, next(iter(OPTIMIZERS)))
    sweep["properties"]["seeds"] = {
        "anyOf": [{"type": "integer", "minimum": 1}, sweep["properties"]["seeds"]],
        "default": 1,
    }
    file_schemas = {"bench": build_tagged_union("backend", benches, None), "experiment": experiment, "sweep": sweep}
    return {
        name: {"$schema": GenerateJsonSchema.schema_dialect, **schema, "$defs": definitions}
        for name, schema in file_schemas.items()
    }


def _build_name_schema(built_in_names: Any) -> Schema:
    return {"anyOf": [{"enum": list(built_in_names)}, USER_CODE_SCHEMA]}
