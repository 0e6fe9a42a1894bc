"""`airsum keygen`."""

from pathlib import Path
from typing import Annotated

import typer

from hil.errors import InputError


def command(
    key_directory: Annotated[Path, typer.Argument(metavar="DIR", help="The output directory.")],
    device_count: Annotated[int, typer.Option("--devices", min=1, help="The total number of devices.")],
) -> None:
    """Write the keys of a server and its remote devices. Existing keys are kept, so a larger count adds devices."""
    from hil.bench.settings import MAX_DEVICES
    from hil.remote.keys import generate_keys

    if device_count > MAX_DEVICES:
        raise InputError(f"--devices: {device_count} exceeds the limit of {MAX_DEVICES}")
    generated = generate_keys(key_directory, device_count)
    if generated.server_path is None:
        print(f"{key_directory} already has the keys of {device_count} devices; no file was changed.")
        return
    for path in (generated.server_path, *generated.device_paths):
        print(f"Wrote {path}")
    print("Each file contains a secret key. Move each device's file to that device only.")
