"""Less garbage collection at the start and the end of the processes that airsum starts."""

import atexit
import gc
import importlib
import sys

_is_airsum_process = False


def register_fast_shutdown() -> None:
    """Register an exit handler that runs the garbage collector once and then freezes it, and enable `preload_library`.

    At shutdown, Python otherwise scans all objects for cycles several times, which takes most of a second with PyTorch.
    """
    global _is_airsum_process
    _is_airsum_process = True
    atexit.register(_freeze_objects)


def _freeze_objects() -> None:
    # `torch.optim` imports Triton, whose bindings print every object that outlives the shutdown as a leak.
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.collect()
        gc.freeze()


def preload_library(module_name: str) -> None:
    """Import `module_name`, and exempt all existing objects from garbage collection, unless this is a user's process.

    A library's objects last until exit, so scanning them frees nothing. Call it before a run creates its own objects.
    """
    if not _is_airsum_process or module_name in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module(module_name)
    finally:
        gc.freeze()
        gc.enable()
