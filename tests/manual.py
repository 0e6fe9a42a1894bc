"""Reads the code blocks of a manual page, and executes them in order."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from hil.cli.main import build_app

ROOT = Path(__file__).parents[1]
SKIPPED_PROGRAMS = ("make",)


def read_code_blocks(page, *languages):
    """Return (language, text) for each block of `page` in one of `languages`, or in any. There must be one."""
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    blocks = [(language, text) for language, text in blocks if language in languages or not languages]
    assert blocks, f"{page} has no code block in {languages or 'any language'}"
    return blocks


@pytest.fixture
def run_manual_page(tmp_path, monkeypatch):
    """A function that saves a page's blocks that start with a file name, and runs its Python and `airsum` commands."""
    monkeypatch.chdir(tmp_path)

    def start_process(program, arguments):
        """Run `program` in the background until the test ends."""
        command = [Path(sys.executable).with_name(program), *arguments]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.terminate)
        return process

    def start_emulator(arguments):
        emulator = start_process("airsum-emulate", arguments)
        assert any(line.startswith("Wrote") for line in emulator.stdout)

    def run_command(line):
        program, *arguments = shlex.split(line.removesuffix("&"), comments=True)
        if program == "airsum-emulate":
            assert "--lock-step" in arguments, f"`{line}` would depend on the wall clock"
            start_emulator(arguments)
        elif program == "airsum" and line.endswith("&"):
            start_process(program, arguments)
        elif program == "airsum":
            assert not build_app()(arguments, standalone_mode=False)
        else:
            assert program in SKIPPED_PROGRAMS, f"no test runs `{line}`"

    def run_page(page):
        read_code_blocks(page, "python", "sh")
        namespace = {}
        for language, block in read_code_blocks(page):
            if file_name_match := re.match(r"# (\w+\.\w+)\n", block):
                Path(file_name_match[1]).write_text(block)
            elif language == "python":
                exec(block, namespace)
            elif language == "sh":
                for line in block.splitlines():
                    run_command(line)

    with ExitStack() as stack:
        yield run_page
