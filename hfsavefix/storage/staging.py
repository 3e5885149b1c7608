"""The staging folder, inside the target so that publishing is a rename, and the sweep of abandoned ones."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from hfsavefix.storage.manifest import MANIFEST, Digest

PREFIX = "_stage-hfsavefix-"  # Hub pushes skip names that start with an underscore
OWNER = ".owner"  # locked for as long as the saving process lives
FOREIGN_STAGE_SECONDS = 3600


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep out other savers of the same folder, where the filesystem has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def stages_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(PREFIX + "*"))


def sweep(folder: Path, committed: bool) -> None:
    """Remove what crashed saves left. A stage with a manifest may be the live model until the next commit."""
    for stage in stages_in(folder):
        if not _in_use(stage) and (committed or not (stage / MANIFEST).exists()):
            shutil.rmtree(stage, ignore_errors=True)


def _host() -> str:
    return str(Digest(socket.gethostname().encode()))


def _in_use(stage: Path) -> bool:
    host, _, _ = stage.name.removeprefix(PREFIX).rpartition("-")
    try:
        # Locks may not reach across hosts, as on Lustre without `flock`.
        if host not in ("", _host()):
            changed = max(path.stat().st_mtime for path in (stage, *stage.rglob("*")))
            if time.time() - changed < FOREIGN_STAGE_SECONDS:
                return True
        with open(stage / OWNER, "r+b") as owner:
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Stage:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / f"{PREFIX}{_host()}-{secrets.token_hex(4)}"
        self.keep = False
        self._made_folder = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            sweep(folder, committed=False)
            self.path.mkdir()
            self._owner = open(self.path / OWNER, "wb")  # noqa: SIM115
            with contextlib.suppress(OSError):
                fcntl.flock(self._owner, fcntl.LOCK_EX)
        # Asking for the umask means setting it, which races with other threads.
        self.file_mode = os.fstat(self._owner.fileno()).st_mode & 0o777

    def files(self) -> list[Path]:
        return sorted(path for path in self.path.rglob("*") if path.is_file() and path.name != OWNER)

    def clear(self) -> None:
        for path in self.path.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != OWNER:
                path.unlink()

    def __enter__(self) -> Stage:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._owner.close()
        if not self.keep:
            shutil.rmtree(self.path, ignore_errors=True)
        if error_type and self._made_folder:
            with contextlib.suppress(OSError):
                self.folder.rmdir()
