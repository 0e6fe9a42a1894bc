"""Timeouts with which a starved process keeps its session. A killed one still loses it, as its connections close.

python tests/remote_timeouts.py ARGUMENTS...

This runs `airsum ARGUMENTS...` with those timeouts. It imports PyTorch, prints `READY_TEXT`, and starts once it has
read a line, so that no radio has to stream during the import.
"""

import importlib

TIMEOUT_S = 300
"""It only ends a test that has failed, so it allows for a heavily loaded machine."""
READY_TEXT = "imported"
_NAMES_BY_MODULE = {
    "hil.remote.device_session": ("LEASE_S", "WELCOME_TIMEOUT_S"),
    "hil.remote.server": ("SESSION_TIMEOUT_S",),
    "hil.remote.transmitters": ("TUNE_TIMEOUT_S",),
}


def extend_timeouts(set_attribute=setattr):
    for module_name, names in _NAMES_BY_MODULE.items():
        for name in names:
            set_attribute(importlib.import_module(module_name), name, TIMEOUT_S)


if __name__ == "__main__":
    from hil.cli.main import main
    from hil.shutdown import preload_library, register_fast_shutdown

    extend_timeouts()
    register_fast_shutdown()
    preload_library("hil.remote.training.device_trainer")
    print(READY_TEXT, flush=True)
    input()
    main()
