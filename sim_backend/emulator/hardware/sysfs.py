"""IIO devices as the kernel's sysfs presents them: text attribute files, grouped into channels."""

import errno
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn
from xml.etree import ElementTree

IIOD_VERSION = (0, 26, "v0.26  ")
"""The version of the iiod that firmware v0.39 runs. Clients need a tag of exactly seven characters."""


def reject_command(error_number: int = errno.EINVAL) -> NoReturn:
    """Fail the current command: the client receives `-error_number`."""
    raise CommandError(error_number, os.strerror(error_number))


class CommandError(OSError):
    """An error reply from the radio, as opposed to a connection failure."""


def parse_number(text: str, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Parse `text` as the kernel does, with no exponent and an optional unit dB. It must be in [minimum, maximum]."""
    digits = text.removesuffix("dB").strip()
    if not digits.lstrip("+-").replace(".", "", 1).isdecimal() or digits.count("-") + digits.count("+") > 1:
        reject_command()
    return float(digits) if minimum <= float(digits) <= maximum else reject_command()


@dataclass(frozen=True)
class AttributeFile:
    """An attribute file. It is read-only if `write` is None."""

    read: Callable[[], object]
    write: Callable[[str], None] | None = None


def create_constant_file(text: object) -> AttributeFile:
    """Return a read-only file that contains `text`."""
    return AttributeFile(lambda: text)


def create_number_file(value: float, minimum: float, maximum: float, unit: str = "") -> AttributeFile:
    """Return a file that stores a number in [minimum, maximum], initially `value`. Writing has no side effects."""

    def write(text: str) -> None:
        nonlocal value
        value = parse_number(text, minimum, maximum)

    return AttributeFile(lambda: f"{value:f}{unit}", write)


def create_choice_file(*options: str, on_change: Callable[[], None] = lambda: None) -> AttributeFile:
    """Return a file that stores one of `options`, initially the first, and calls `on_change` after each write."""
    current = [options[0]]

    def write(text: str) -> None:
        current[0] = text if text in options else reject_command()
        on_change()

    return AttributeFile(lambda: current[0], write)


@dataclass(frozen=True)
class Channel:
    id: str
    is_output: bool
    name: str | None = None
    scan_element: tuple[int, str] | None = None
    """The scan element's index and sample format, if the channel streams."""

    def map_attributes(self, filenames: Iterable[str]) -> dict[str, str]:
        """Map attribute names to `filenames`. As in libiio, a file with no channel index is shared by its type."""
        direction = "out" if self.is_output else "in"
        stems = [f"{self.id}_{self.name}"] if self.name else [self.id, self.id.rstrip("0123456789")]
        if self.id == "out":
            return {name.removeprefix("in_out_"): name for name in filenames if name.startswith("in_out_")}
        prefixes = [f"{direction}_{stem}_" for stem in stems]
        return {name.removeprefix(prefix): name for prefix in prefixes for name in filenames if name.startswith(prefix)}


@dataclass
class Device:
    name: str
    channels: list[Channel]
    files: dict[str, AttributeFile]
    debug_files: dict[str, AttributeFile] = field(default_factory=dict)
    buffer_files: dict[str, AttributeFile] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._paths: dict[tuple[str, ...], str] = {
            (name,): name for name in self.files if not name.startswith(("in_", "out_"))
        } | {
            ("OUTPUT" if channel.is_output else "INPUT", label, attribute): name
            for channel in self.channels
            for label in {channel.id, channel.name or channel.id}
            for attribute, name in channel.map_attributes(self.files).items()
        }

    def find_file(self, path: list[str]) -> tuple[str, AttributeFile]:
        """Return the name and file that `path` identifies, such as `["OUTPUT", "voltage0", "hardwaregain"]`."""
        match path:
            case ["DEBUG", name] if name in self.debug_files:
                return name, self.debug_files[name]
            case ["BUFFER", name] if name in self.buffer_files:
                return name, self.buffer_files[name]
        name = self._paths.get(tuple(path)) or reject_command(errno.ENOENT)
        return name, self.files[name]


_CONTENT_MODELS = {
    "context": "(device | context-attribute)*",
    "device": "(channel | attribute | debug-attribute | buffer-attribute)*",
    "channel": "(scan-element?, attribute*)",
}


def build_context_xml(context_attributes: Mapping[str, str], devices: Mapping[str, Device]) -> bytes:
    """Return the reply to `PRINT`. libiio validates it, so it includes a DTD for the elements that it uses."""
    add_element = ElementTree.SubElement
    versions = dict(zip(("version-major", "version-minor", "version-git"), map(str, IIOD_VERSION), strict=True))
    root = ElementTree.Element("context", versions, name="network", description="Linux pluto armv7l")
    for name, value in context_attributes.items():
        add_element(root, "context-attribute", name=name, value=value)
    for identifier, device in devices.items():
        parent = add_element(root, "device", id=identifier, name=device.name)
        for channel in device.channels:
            node = add_element(parent, "channel", id=channel.id, type="output" if channel.is_output else "input")
            if channel.name:
                node.set("name", channel.name)
            if channel.scan_element:
                add_element(node, "scan-element", index=str(channel.scan_element[0]), format=channel.scan_element[1])
            for name, filename in sorted(channel.map_attributes(device.files).items()):
                add_element(node, "attribute", name=name, filename=filename)
        device_attributes = [name for name in device.files if not name.startswith(("in_", "out_"))]
        for tag, names in (
            ("attribute", device_attributes),
            ("buffer-attribute", device.buffer_files),
            ("debug-attribute", device.debug_files),
        ):
            for name in sorted(names):
                add_element(parent, tag, name=name)

    attributes_by_tag: dict[str, set[str]] = {}
    for element in root.iter():
        attributes_by_tag.setdefault(element.tag, set()).update(element.attrib)
    declarations = [f"<!ELEMENT {tag} {_CONTENT_MODELS.get(tag, 'EMPTY')}>" for tag in attributes_by_tag]
    declarations += [
        f"<!ATTLIST {tag} {key} CDATA #IMPLIED>" for tag in attributes_by_tag for key in sorted(attributes_by_tag[tag])
    ]
    header = f'<?xml version="1.0" encoding="utf-8"?><!DOCTYPE context [{"".join(declarations)}]>'
    return header.encode() + ElementTree.tostring(root)
