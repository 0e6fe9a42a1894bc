"""A thread that keeps the streams running in real time while the caller trains, plans or decodes."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

from hil.cores import count_usable_cores

SWITCH_INTERVAL_S = 2e-4
"""The GIL switch interval. Python's default of 5 ms is longer than a frame."""
STREAMING_CORES = 2
"""The number of cores that PyTorch leaves for the streams and for the operating system's I/O."""


def limit_background_work(exit_stack: ExitStack) -> None:
    """Limit the garbage collector and the loaded libraries' thread pools, which would stall the streams."""
    # With PyTorch loaded, a full collection stops all threads for 0.1 s. Freezing excludes the long-lived objects.
    gc.freeze()
    exit_stack.callback(gc.unfreeze)
    # Idle BLAS and PyTorch workers spin on every core.
    exit_stack.enter_context(threadpool_limits(1, "blas"))
    if torch := sys.modules.get("torch"):
        exit_stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(min(torch.get_num_threads(), max(count_usable_cores() - STREAMING_CORES, 1)))


class KeepAlive:
    """Calls `step` repeatedly from a thread, except within a `pause` block."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step
        self._mutex = threading.Lock()
        self._enabled = threading.Event()
        self._is_closing = self._has_limits = False
        self._failure: Exception | None = None
        self._exit_stack = ExitStack()
        self._exit_stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        self._thread = threading.Thread(target=self._run, name="airsum-streams", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> Exception | None:
        """The exception that stopped the thread. The next `pause` raises it."""
        return self._failure

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Suspend the thread, and raise any exception from it. The thread resumes only if the block succeeds."""
        if not self._has_limits:
            limit_background_work(self._exit_stack)
            self._has_limits = True
        self._enabled.clear()
        with self._mutex:
            failure, self._failure = self._failure, None
            if failure:
                raise failure
            yield
        self._enabled.set()

    def close(self) -> None:
        self._is_closing = True
        self._enabled.set()
        self._thread.join()
        self._exit_stack.close()

    def _run(self) -> None:
        while self._enabled.wait() and not self._is_closing:
            with self._mutex:
                try:
                    if self._enabled.is_set():
                        self._step()
                except Exception as failure:
                    self._failure = failure
                    self._enabled.clear()
                    if self._is_closing:
                        return
