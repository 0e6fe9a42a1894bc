"""The CURVE key files of a server and its devices. Every key is 40 bytes of Z85 text."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import zmq
from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError
from zmq.utils import z85

from hil.errors import InputError

SERVER_KEY_FILE = "server.key"
KEY_LENGTH = 40


def _validate_key(key: bytes) -> bytes:
    if len(key) != KEY_LENGTH or not set(key) <= set(z85.Z85CHARS):
        raise ValueError(f"expected {KEY_LENGTH} characters of Z85")
    try:
        zmq.curve_public(key)
    except zmq.ZMQError:
        raise ValueError("the value exceeds 256 bits") from None
    return key


type _Key = Annotated[bytes, AfterValidator(_validate_key)]


class _KeyFile(BaseModel, frozen=True, extra="forbid"):
    secret_key: _Key = Field(repr=False)

    @property
    def public_key(self) -> bytes:
        return bytes(zmq.curve_public(self.secret_key))


class ServerKeys(_KeyFile, frozen=True):
    role: Literal["server"] = "server"
    device_public_keys: tuple[_Key, ...]
    """By device index."""


class DeviceKeys(_KeyFile, frozen=True):
    role: Literal["device"] = "device"
    index: int = Field(ge=0)
    server_public_key: _Key


@dataclass(frozen=True)
class GeneratedKeys:
    """The files that `generate_keys` wrote."""

    server_path: Path | None
    """None if the server's file already listed enough devices."""
    device_paths: list[Path]


def get_device_key_path(key_directory: Path, index: int) -> Path:
    return key_directory / f"device-{index}.key"


def load_server_keys(path: Path) -> ServerKeys:
    if not isinstance(keys := _read_key_file(path), ServerKeys):
        raise InputError(f"{path} is the key of device {keys.index}; the server requires {SERVER_KEY_FILE}")
    return keys


def load_device_keys(path: Path) -> DeviceKeys:
    if not isinstance(keys := _read_key_file(path), DeviceKeys):
        raise InputError(f"{path} is the server's key; a device requires its own, such as device-0.key")
    return keys


def generate_keys(key_directory: Path, device_count: int) -> GeneratedKeys:
    """Write the key files of a server and of `device_count` devices, readable only by their owner.

    Existing keys stay valid: if `key_directory` has a server's file, only the devices that it lacks are added.
    """
    server_path = key_directory / SERVER_KEY_FILE
    if server_path.exists():
        server_keys = load_server_keys(server_path)
    else:
        server_keys = ServerKeys(secret_key=zmq.curve_keypair()[1], device_public_keys=())
    new_keys = {
        get_device_key_path(key_directory, index): DeviceKeys(
            secret_key=zmq.curve_keypair()[1], index=index, server_public_key=server_keys.public_key
        )
        for index in range(len(server_keys.device_public_keys), device_count)
    }
    if not new_keys:
        return GeneratedKeys(None, [])
    if existing_paths := [path for path in new_keys if path.exists(follow_symlinks=False)]:
        raise InputError(
            f"{existing_paths[0]} exists, but {server_path} does not list it; remove it, or choose another directory"
        )
    key_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for path, device_keys in new_keys.items():
        _write_key_file(path, device_keys)
    public_keys = (*server_keys.device_public_keys, *(keys.public_key for keys in new_keys.values()))
    _write_key_file(server_path, server_keys.model_copy(update={"device_public_keys": public_keys}))
    return GeneratedKeys(server_path, list(new_keys))


def _read_key_file(path: Path) -> ServerKeys | DeviceKeys:
    adapter = TypeAdapter[ServerKeys | DeviceKeys](Annotated[ServerKeys | DeviceKeys, Field(discriminator="role")])
    try:
        return adapter.validate_json(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; airsum keygen writes the key files") from None
    except ValidationError:  # Its message would quote the secret key.
        raise InputError(f"{path} is damaged, or was not written by airsum keygen") from None


def _write_key_file(path: Path, keys: _KeyFile) -> None:
    """Replace `path` atomically. The file has mode 600 before it contains the secret key."""
    temporary_path = path.with_name(f".{path.name}.partial")
    temporary_path.unlink(missing_ok=True)
    with open(temporary_path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(keys.model_dump_json(indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
