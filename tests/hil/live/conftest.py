import subprocess
import sys
from contextlib import ExitStack

import pytest


@pytest.fixture
def start_command(tmp_path):
    """A function that starts an `airsum` command and returns its process and page address. Teardown terminates it."""

    def start_command(*arguments):
        command = [sys.executable, "-c", "from hil.cli.main import main; main()", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        stack.callback(process.terminate)
        line = process.stdout.readline()
        assert line.startswith("Live page: http://127.0.0.1:"), line or process.stderr.read()
        return process, line.split()[-1]

    with ExitStack() as stack:
        yield start_command
