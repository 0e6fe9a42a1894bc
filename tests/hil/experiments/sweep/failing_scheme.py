"""A user scheme that raises, crashes or blocks on request."""

import os
import socket
from pathlib import Path

from hil.schemes.mirror import Mirror, MirrorSettings

BARRIER_PORT_VARIABLE = "AIRSUM_TEST_BARRIER_PORT"
started_run_count = 0


class FailingSchemeSettings(MirrorSettings):
    failure: str = "disabled"
    disable_file: str = ""
    """While this file exists, `failure` is ignored."""


class FailingScheme(Mirror):
    settings_model = FailingSchemeSettings

    def aggregate(self, updates, weights, link, rng):
        if not (self.settings.disable_file and Path(self.settings.disable_file).exists()):
            if self.settings.failure == "raises":
                raise ZeroDivisionError("injected\nfailure")
            if self.settings.failure == "crashes":
                os._exit(3)
        return super().aggregate(updates, weights, link, rng)

    def check(self, info):
        """If a barrier port is set, the second run in this process connects to it and blocks until it is killed."""
        global started_run_count
        started_run_count += 1
        if started_run_count == 2 and BARRIER_PORT_VARIABLE in os.environ:
            socket.create_connection(("127.0.0.1", int(os.environ[BARRIER_PORT_VARIABLE]))).recv(1)
        super().check(info)
