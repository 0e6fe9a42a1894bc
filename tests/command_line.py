"""Calls a program's entry point in the test's process, which saves seconds of imports."""

import io
import subprocess
from contextlib import redirect_stderr, redirect_stdout

import pytest


def call_main(main, *arguments):
    """Return what `subprocess.run` would for the program whose entry point is `main`. It installs no signal handler."""
    argv, stdout, stderr = ["program", *map(str, arguments)], io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.setattr("sys.argv", argv)
        patch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as exit_info:
            main()
    return subprocess.CompletedProcess(argv, exit_info.value.code, stdout.getvalue(), stderr.getvalue())
