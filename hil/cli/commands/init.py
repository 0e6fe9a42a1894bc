"""`airsum init`."""

from pathlib import Path
from typing import Annotated

import typer

from hil.errors import InputError

SCHEMA_BY_DIRECTORY = {"benches": "bench", "experiments": "experiment"}
"""The other YAML files are sweeps."""


def command(output_directory: Annotated[Path, typer.Argument(metavar="DIR", help="The output directory.")]) -> None:
    """Copy the bundled bench, experiment and sweep files as templates, and write their schemas for editors."""
    import json

    from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
    from hil.experiments.schemas import build_schemas

    config_files = {
        output_directory / path.relative_to(BUNDLED_CONFIG_DIRECTORY): _add_schema_comment(
            path.relative_to(BUNDLED_CONFIG_DIRECTORY), path.read_bytes()
        )
        for path in sorted(BUNDLED_CONFIG_DIRECTORY.rglob("*"))
        if path.suffix in (".yaml", ".grc")
    }
    for target, content in config_files.items():
        if target.exists() and target.read_bytes() != content:
            raise InputError(f"{target} exists and differs from the bundled file; specify another directory")
    schema_files = {
        output_directory / "schemas" / f"{name}.schema.json": json.dumps(schema).encode()
        for name, schema in build_schemas().items()
    }
    for target, content in (config_files | schema_files).items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
    demo_path, cell_path = output_directory / "experiments" / "demo.yaml", output_directory / "benches" / "cell.yaml"
    print(f"Copied {len(config_files)} files. Try: airsum run {demo_path} --bench {cell_path}")


def _add_schema_comment(path: Path, content: bytes) -> bytes:
    """Return `content`, prefixed with the comment that points editors to its schema if `path` is a YAML file."""
    if path.suffix != ".yaml":
        return content
    schema = f"{'../' * len(path.parent.parts)}schemas/{SCHEMA_BY_DIRECTORY.get(path.parent.name, 'sweep')}.schema.json"
    return f"# yaml-language-server: $schema={schema}\n".encode() + content
