"""Starts the processes of a remote bench, and ends exactly those."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from tests.remote_timeouts import TIMEOUT_S

BIN_DIRECTORY = Path(sys.executable).parent


class ProcessGroup:
    """Runs commands in `directory`, each with its output in `NAME.log`. Exiting the context kills them."""

    def __init__(self, directory):
        self.directory, self._processes, self._monitored = Path(directory), [], {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in reversed(self._processes):
            # Flower starts its workers in new sessions, so killing a process group would miss them.
            descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            process.kill()
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            process.wait()
            process.stdin.close()

    def start(self, name, *argv, environment=None):
        """Start `argv`. `wait_until` fails if the process exits with an error."""
        with (self.directory / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                [*map(str, argv)],
                cwd=self.directory,
                env=os.environ | (environment or {}),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._processes.append(process)
        self._monitored[name] = process
        return process

    def kill(self, name):
        """Send SIGKILL to the process alone, as `kill -9` does."""
        process = self._monitored.pop(name)
        process.kill()
        process.wait()

    def get_pid(self, name):
        return self._monitored[name].pid

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text(errors="replace")

    def wait_until(self, condition, description):
        """Return the first true result of `condition`."""
        deadline = time.monotonic() + TIMEOUT_S
        while not (result := condition()):
            failed_names = [name for name, process in self._monitored.items() if process.poll()]
            if failed_names or time.monotonic() > deadline:
                logs = [f"--- {name}\n{self.read_log(name)[-3000:]}" for name in failed_names or self._monitored]
                raise AssertionError("\n".join([f"while waiting until {description}:", *logs]))
            time.sleep(0.05)
        return result

    def wait_for_exit(self, name):
        self.wait_until(lambda: self._monitored[name].poll() == 0, f"{name} exits")


def update_yaml(path, **settings):
    """Set keys of the YAML file at `path`, and keep its first line, which the emulator's commands read."""
    text = path.read_text()
    path.write_text(f"{text.splitlines()[0]}\n{yaml.safe_dump(yaml.safe_load(text) | settings)}")
