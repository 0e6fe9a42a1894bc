"""Lock files that limit each radio to one process, across all users. A lock is released when its process exits."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet

import filelock

from hil.errors import BenchError

LOCK_DIRECTORY = Path(os.environ["PUBLIC"] if sys.platform == "win32" else "/tmp")
"""The directory of the lock files. It is fixed, because the temporary directory can differ between users."""
LOCK_TIMEOUT_S = 2.0
"""How long to wait for a lock, so that a dead process's watchdog can finish silencing the radio."""
HOLDER_OFFSET = 1
"""File offset of the holder's description. On Windows the first byte is locked, and other processes cannot read it."""

close_on_fork_files: WeakSet[BinaryIO] = WeakSet()
"""Files whose closing signals that this process has exited. A forked child, such as a data loader, must close them."""


def _close_files_after_fork() -> None:
    for file in close_on_fork_files:
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_files_after_fork)


class RadioInUseError(BenchError):
    """Another program is using the radio, which was not modified."""


def _open_for_all_users(path: str, _: int) -> int:
    """Open or create `path` for all users. `filelock.FileLock` would fail on a file left by another user's crash."""
    flags = os.O_RDWR | getattr(os, "O_NOFOLLOW", 0)
    try:
        return os.open(path, flags)  # Linux rejects O_CREAT on another user's file in /tmp.
    except FileNotFoundError:
        descriptor = os.open(path, flags | os.O_CREAT)
        if hasattr(os, "fchmod"):
            os.fchmod(descriptor, 0o666)
        return descriptor


def _try_lock(file: BinaryIO, path: Path) -> bool:
    if not filelock.lock_descriptor(file.fileno(), blocking=False):
        return False
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())  # The previous holder may have just unlinked it.
    except FileNotFoundError:
        return False


@contextmanager
def lock_radio(key: str, name: str) -> Iterator[None]:
    """Hold the lock for `key`, a radio's address or serial number, or raise a `RadioInUseError` that names `name`."""
    path = LOCK_DIRECTORY / f"airsum-radio-{re.sub(r'[^0-9A-Za-z.]', '-', key)[:200]}.lock"
    deadline_s = time.monotonic() + LOCK_TIMEOUT_S
    while True:
        with open(path, "r+b", buffering=0, opener=_open_for_all_users) as file:
            file.seek(HOLDER_OFFSET)
            if _try_lock(file, path):
                close_on_fork_files.add(file)
                command = " ".join([Path(sys.argv[0]).name, *sys.argv[1:]])
                user = os.environ.get("USER") or os.environ.get("USERNAME", "an unknown user")
                file.truncate()
                file.write(os.fsencode(f"process {os.getpid()} of {user} ({command})"))
                try:
                    yield
                finally:
                    with suppress(OSError):
                        path.unlink()
                return
            if time.monotonic() > deadline_s:
                holder = " ".join(file.read(200).decode(errors="replace").split())
                raise RadioInUseError(f"{name} is in use by {holder}; wait for it, or stop it")
        time.sleep(0.05)
