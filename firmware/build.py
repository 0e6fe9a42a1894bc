"""Rebuilds the firmware image: `python -m mirror_controller.firmware.build`."""

import subprocess
import tempfile
from pathlib import Path

from mirror_controller.firmware import IMAGE, SOURCE_DIRECTORY

COMPILER_RECORD = SOURCE_DIRECTORY / "compiler.txt"
"""Records the toolchain versions that built the committed image. The same versions reproduce it byte for byte."""

_FLAGS = ["-mmcu=atmega328p", "-DF_CPU=16000000UL", "-std=gnu11", "-Os", "-Wall", "-Wextra", "-Werror"]


def _run_tool(*command: str | Path, source: str = "") -> str:
    return subprocess.run(
        command, cwd=SOURCE_DIRECTORY, input=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def get_compiler_version() -> str:
    """Return the installed versions of avr-gcc and avr-libc, in the format of `COMPILER_RECORD`."""
    libc_version = _run_tool("avr-gcc", "-E", "-P", "-", source="#include <avr/version.h>\n__AVR_LIBC_VERSION_STRING__")
    return f"avr-gcc {_run_tool('avr-gcc', '-dumpversion').strip()}, avr-libc " + libc_version.strip().strip('"')


def build_image(image_path: Path) -> None:
    """Compile the firmware, and write it to `image_path` in Intel HEX format."""
    with tempfile.TemporaryDirectory() as build_directory:
        elf_path = Path(build_directory, "mirrors.elf")
        _run_tool("avr-gcc", *_FLAGS, "main.c", "line_code.c", "protocol.c", "-o", elf_path)
        _run_tool("avr-objcopy", "-O", "ihex", "-j", ".text", "-j", ".data", elf_path, image_path.absolute())


if __name__ == "__main__":
    build_image(IMAGE)
    COMPILER_RECORD.write_text(get_compiler_version() + "\n")
