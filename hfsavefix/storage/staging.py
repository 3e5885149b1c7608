"""The staging folder, inside the target so that publishing is a rename, and what it takes for two savers to share one.

out/_stage-hfsavefix-HOST-PID-RANDOM/out       the new contents of `out`
out/_stage-hfsavefix-HOST-PID-RANDOM/out_ema   what a writer puts beside the folder that it is given
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from hfsavefix.formats import folder as folders
from hfsavefix.log import logger
from hfsavefix.storage.manifest import MANIFEST, Digest

PREFIX = "_stage-hfsavefix-"  # Hub pushes skip names that start with an underscore
OWNER = ".owner"  # locked for as long as the saving process lives
LOCK = "_lock-hfsavefix"
QUIET_STAGE_SECONDS = 3600
STALE_LOCK_SECONDS = 300
SMALL_FILE_BYTES = 2**22
_own_stages: set[str] = set()


class Stage:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder / f"{PREFIX}{_host()}-{os.getpid()}-{secrets.token_hex(4)}"
        self.path = path_in(self.root)
        self.keep = False

    def __enter__(self) -> Stage:
        self._made_folder = not self.folder.exists()
        self.folder.mkdir(parents=True, exist_ok=True)
        sweep(self.folder, is_replaced=lambda _: False)
        _own_stages.add(self.root.name)
        self.path.mkdir(parents=True)
        self._owner = open(self.root / OWNER, "wb")
        with contextlib.suppress(OSError):
            fcntl.flock(self._owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Asking for the umask means setting it, which races with other threads.
        self.file_mode = os.fstat(self._owner.fileno()).st_mode & 0o777
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._owner.close()
        if not self.keep:
            shutil.rmtree(self.root, ignore_errors=True)
        _own_stages.discard(self.root.name)
        if error_type and self._made_folder:
            with contextlib.suppress(OSError):
                self.folder.rmdir()

    def siblings(self) -> list[Path]:
        return sorted(set(self.root.iterdir()) - {self.path, self.root / OWNER})

    def clear(self) -> None:
        for path in [self.path, *self.siblings()]:
            shutil.rmtree(path) if is_folder(path) else path.unlink(missing_ok=True)
        self.path.mkdir()

    @contextlib.contextmanager
    def showing_old_files(self) -> Iterator[None]:
        """Give a writer copies of the folder's small files. Those that it leaves alone are not part of the save."""
        copies = {}
        for old in self.folder.iterdir():
            is_ours = folders.is_weight_file(old) or old.name in (MANIFEST, LOCK, folders.ADAPTER_CONFIG)
            with contextlib.suppress(OSError):
                if old.is_file() and not is_ours and old.stat().st_size <= SMALL_FILE_BYTES:
                    copy = Path(shutil.copyfile(old, self.path / old.name))
                    with contextlib.suppress(OSError):
                        os.utime(copy, (0, 0))
                    copies[copy] = _as_it_is(copy)
        yield
        for copy, before in copies.items():
            with contextlib.suppress(FileNotFoundError):
                if _as_it_is(copy) == before:  # not compared with the original, which another rank may be writing
                    copy.unlink()

    def adopt_strays(self) -> None:
        """A writer that uses `output_dir.replace("checkpoint", "ema")` makes a namesake of this stage next door."""
        for stray in set(self.folder.parent.glob(f"*/{self.root.name}")):
            if not stray.samefile(self.root):
                for path in stray.iterdir():
                    shutil.move(path, self.root / path.name)
                stray.rmdir()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keep out other publishers. Creating a file is atomic even where `flock` is missing or local to a host."""
        lock = self.folder / LOCK
        with contextlib.suppress(OSError):  # a mount on which even this fails is saved to without a lock
            while not _take(lock, self.root.name):
                time.sleep(0.02)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()


def _as_it_is(path: Path) -> tuple[int, str]:
    return path.stat().st_mtime_ns, str(Digest(path.read_bytes()))


def path_in(root: Path) -> Path:
    """Where a stage has its folder's new contents. Under the same name: writers read the step from it."""
    return root / ("model" if root.parent.name in ("", "..") else root.parent.name)


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def stages_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(PREFIX + "*"))


def sealed_in(root: Path) -> Path | None:
    """The new contents, if the save got as far as publishing them. Release 0.1.0 has them in `root` itself."""
    return next((path.parent for pattern in (MANIFEST, f"*/{MANIFEST}") for path in root.glob(pattern)), None)


def sweep(folder: Path, is_replaced: Callable[[Path], bool]) -> None:
    """Remove what crashed saves left. A sealed stage may be part of the live model until that is replaced."""
    for root in stages_in(folder):
        if not _in_use(root) and ((sealed := sealed_in(root)) is None or is_replaced(sealed)) and root.exists():
            shutil.rmtree(root, ignore_errors=True)
            logger.info(f"removed {root}, which an interrupted save left")


def _take(lock: Path, name: str) -> bool:
    with contextlib.suppress(FileExistsError), open(lock, "x") as file:
        file.write(name)
        return True
    try:
        holder, age = lock.read_text(), time.time() - lock.stat().st_mtime
        is_held = age < STALE_LOCK_SECONDS and _in_use(lock.parent / holder) if holder else age < 5
        if not is_held and lock.read_text() == holder:  # again: it may just have finished, and another begun
            lock.unlink()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):  # it has just been released
            raise
    return False


def _host() -> str:
    return str(Digest(socket.gethostname().encode()))


def _in_use(root: Path) -> bool:
    if root.name in _own_stages:
        return True
    try:
        with open(root / OWNER, "r+b") as owner:
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if isinstance(error, BlockingIOError):
            return True
    # That proves nothing where locks are missing, or do not reach across hosts.
    host, pid, *_ = [*root.name.removeprefix(PREFIX).split("-")[:-1], "", ""]
    if host in ("", _host()) and not _is_another_live_process(pid):
        return False
    try:
        return time.time() - max(path.lstat().st_mtime for path in (root, *root.rglob("*"))) < QUIET_STAGE_SECONDS
    except OSError:  # a file has just been moved
        return root.exists()


def _is_another_live_process(pid: str) -> bool:
    try:
        os.kill(int(pid), 0)
    except (ValueError, OverflowError, ProcessLookupError):
        return False
    except PermissionError:
        return True
    return int(pid) != os.getpid()
