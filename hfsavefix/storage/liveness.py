"""Tells whether the process that owns a stage is alive. It may be on another host, or in another container."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from hfsavefix.background import Worker

HEARTBEAT = ".heartbeat"  # rewritten every few seconds
DEAD_AFTER_SECONDS = 15.0
_OWNER = ".owner"  # locked for as long as the owner lives
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@contextlib.contextmanager
def owning(root: Path) -> Iterator[int]:
    """Shows signs of life in `root`. Yields the mode of a new file there: asking for the umask means setting it."""
    has_ended = threading.Event()

    def keep_beating() -> None:
        while not has_ended.wait(DEAD_AFTER_SECONDS / 10):
            _beat(root)

    with open(root / _OWNER, "wb", buffering=0) as owner, Worker() as thread:
        with contextlib.suppress(OSError):
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_locked(root):  # on some mounts, locking succeeds and does nothing
                owner.write(_lock_scope(root))
        _beat(root)
        try:
            thread.submit(keep_beating)
            yield os.fstat(owner.fileno()).st_mode & 0o777
        finally:
            has_ended.set()


def is_owned(root: Path) -> bool:
    return os.path.exists(root / _OWNER) or os.path.exists(root / HEARTBEAT)


def is_dead(root: Path, own_root: Path) -> bool:
    with contextlib.suppress(OSError):
        if _is_locked(root):
            return False
    try:
        return has_exited(root) or (root.exists() and are_stale([root, *root.rglob("*")], own_root))
    except OSError:  # a file has just been moved
        return False


def has_exited(root: Path) -> bool:
    """Returns whether the owner's lock would be visible here, and is gone. Containers reuse process ids."""
    try:
        return (root / _OWNER).read_bytes() == _lock_scope(root) and not _is_locked(root)
    except OSError:
        return False


def are_stale(signs: Iterable[Path], own_root: Path) -> bool:
    """Returns whether no sign has changed lately by the filesystem's clock, which our own heartbeat shows."""
    newest = max((path.lstat().st_mtime for path in signs if os.path.lexists(path)), default=0)
    _beat(own_root)
    return (own_root / HEARTBEAT).stat().st_mtime - newest > DEAD_AFTER_SECONDS


def _beat(root: Path) -> None:
    with contextlib.suppress(OSError):
        (root / HEARTBEAT).write_bytes(b".")


def _is_locked(root: Path) -> bool:
    with open(root / _OWNER, "r+b") as owner:
        try:
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _lock_scope(root: Path) -> bytes:
    """Identifies this kernel and mount. A lock is sure to be seen only through the same two."""
    boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else ""
    return f"{socket.gethostname()} {root.stat().st_dev} {boot}".encode()
