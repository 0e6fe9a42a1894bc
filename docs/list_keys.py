"""Prints keys.md, the list of every key with its values and its default, from the settings models."""

import json

from hil.experiments.schemas import NULL_SCHEMA, build_schemas
from hil.remote.device_settings import DeviceSettings

HEADING = """# All keys and their limits

`make docs` generates this page from the code, so do not edit it. The page that each heading links to says what the keys
mean, and gives the limits that involve several keys. [Commands and files](files.md#limits) has the limits on files."""
PAGE_BY_TOPIC = {
    "experiment": "files.md#experiment",
    "sweep": "sweeps.md#the-sweep-file",
    "training.algorithm": "learning.md",
    "training.optimizer": "learning.md",
    "tdma": "baselines.md",
    "majority_vote": "baselines.md",
    "noma": "noma.md",
    "digital_sum": "exact-sums.md",
    "orthogonal": "noma.md",
    "scheme": "schemes.md",
    "compression": "compression.md",
    "symbol": "symbol-bench.md",
    "waveform": "waveform-bench.md",
    "pluto": "bench.md",
    "gnuradio": "gnuradio.md",
    "remote": "remote.md",
    "device": "remote.md#the-files",
}
TYPE_LABELS = {
    "integer": "integer",
    "number": "number",
    "boolean": "boolean",
    "string": "string",
    "object": "mapping",
}
BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
BOUND_SYMBOLS |= {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}

SCHEMAS = build_schemas()
DEVICE_SCHEMA = DeviceSettings.model_json_schema()
DEFINITIONS = DEVICE_SCHEMA["$defs"] | SCHEMAS["bench"]["$defs"]


def list_alternatives(schema):
    """Return the alternatives of `schema`, with `$ref`, `anyOf` and `oneOf` resolved."""
    if "$ref" in schema:
        return list_alternatives(DEFINITIONS[schema["$ref"].rpartition("/")[2]])
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return [
            alternative
            for branch in branches
            if branch not in (NULL_SCHEMA, {"type": "null"})
            for alternative in list_alternatives(branch)
        ]
    return [schema]


def format_literal(value):
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,}" if isinstance(value, int) else f"{value:g}"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def describe_alternative(alternative):
    kind = alternative["type"][0] if isinstance(alternative.get("type"), list) else alternative.get("type")
    if "enum" in alternative or "const" in alternative:
        return ", ".join(
            format_literal(value)
            for value in alternative.get("enum", [alternative.get("const")])
            if not isinstance(value, bool)
        )
    if kind == "array":
        items = alternative.get("items") or alternative.get("prefixItems", [{}])[0]
        length_limit = f", at most {alternative['maxItems']:,} items" if "maxItems" in alternative else ""
        return f"list ({describe_values(items)}{length_limit})"
    if alternative.get("pattern") == ":":
        return "`module:object`"
    bounds = ", ".join(
        f"{symbol} {format_literal(alternative[name])}" for name, symbol in BOUND_SYMBOLS.items() if name in alternative
    )
    return f"{'path' if alternative.get('format') == 'path' else TYPE_LABELS.get(kind, '')} {bounds}".strip()


def describe_values(schema):
    values = [*map(describe_alternative, list_alternatives(schema)), *map(format_literal, schema.get("examples", ()))]
    return " or ".join(dict.fromkeys(filter(None, values))) or "any"


def iterate_rows(schema, prefix=""):
    """Yield (key, allowed values, default) for each property of `schema`, followed by its nested keys."""
    for key, property_schema in schema["properties"].items():
        name, alternatives = f"{prefix}{key}", list_alternatives(property_schema)
        nested_schemas = [(name, alternative) for alternative in alternatives]
        nested_schemas += [
            (f"{name}.N", item)
            for alternative in alternatives
            for item in list_alternatives(alternative.get("items", {}))
        ]
        nested_schemas = [
            (path, alternative)
            for path, alternative in nested_schemas
            if "properties" in alternative and "allOf" not in alternative
        ]
        if [alternative for _, alternative in nested_schemas] != alternatives:
            default = property_schema.get("default")
            no_default_text = "required" if key in schema.get("required", ()) else "unset"
            yield (
                name,
                describe_values(property_schema),
                no_default_text if default in (None, [], {}) or isinstance(default, dict) else format_literal(default),
            )
        for path, alternative in nested_schemas:
            yield from iterate_rows(alternative, f"{path}.")


def merge_rows(rows):
    """Return the Markdown line of each key, in which all its rows are merged."""
    merged = {}
    for name, *cells in rows:
        for column, cell in zip(merged.setdefault(name, ({}, {})), cells, strict=True):
            column[cell] = None
    lines = {}
    for name, (allowed_values, (default, *other_defaults)) in merged.items():
        lines[name] = f"| `{name}` | {' or '.join(allowed_values)} | {'varies' if other_defaults else default} |"
    return lines


def iterate_sections():
    """Yield (title, link, rows) for each section of the page."""
    experiment = SCHEMAS["experiment"]
    yield "Experiment", PAGE_BY_TOPIC["experiment"], list(iterate_rows(experiment))
    choices = {
        "training.algorithm": ("Algorithm", DEFINITIONS["TrainingSettings"]["properties"]["algorithm"], "kind"),
        "training.optimizer": ("Optimizer", DEFINITIONS["TrainingSettings"]["properties"]["optimizer"], "kind"),
        "scheme": ("Scheme", experiment["properties"]["scheme"], "kind"),
        "compression": ("Compression", experiment["properties"]["compression"], "kind"),
        "bench": ("Backend", SCHEMAS["bench"], "backend"),
    }
    for topic, (category, schema, key) in choices.items():
        for case in list_alternatives(schema)[0]["allOf"]:
            name = case["if"]["properties"][key]["const"]
            prefix = "" if topic == "bench" else f"{topic}."
            if rows := [row for row in iterate_rows(case["then"], prefix) if row[0] != prefix + key]:
                yield f"{category} `{name}`", PAGE_BY_TOPIC.get(name) or PAGE_BY_TOPIC.get(topic, "extending.md"), rows
    yield "Sweep", PAGE_BY_TOPIC["sweep"], list(iterate_rows(SCHEMAS["sweep"]))
    yield "Device file", PAGE_BY_TOPIC["device"], list(iterate_rows(DEVICE_SCHEMA))


def render_page():
    """Return the page. A key whose row equals its latest row above is only named."""
    blocks, latest_lines = [HEADING], {}
    for title, link, rows in iterate_sections():
        lines = merge_rows(rows)
        repeated_keys = [name for name, line in lines.items() if latest_lines.get(name) == line]
        latest_lines |= lines
        blocks.append(f"## [{title}]({link})")
        if repeated_keys:
            blocks.append(f"These keys are as above: {', '.join(f'`{name}`' for name in repeated_keys)}.")
        if new_lines := [line for name, line in lines.items() if name not in repeated_keys]:
            blocks.append("\n".join(["| Key | Values | Default |", "|---|---|---|", *new_lines]))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(render_page(), end="")
