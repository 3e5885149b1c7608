"""The staging folder. It lies inside the target, so that publishing is a rename.

out/_stage-hfsavefix-RANDOM/model    the new contents of `out`
out/_stage-hfsavefix-RANDOM/.*       the signs of life that `liveness` reads
"""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from hfsavefix.formats import folder as folders
from hfsavefix.log import logger
from hfsavefix.storage import liveness
from hfsavefix.storage.manifest import MANIFEST

PREFIX = "_stage-hfsavefix-"  # Hub pushes skip names that start with an underscore
LOCK = "_lock-hfsavefix"
_OVERTAKEN = ".overtaken"  # a later save has been published, while this stage's owner might still be alive


class Stage:
    """A save's staging folder. Any rank may name it, but only its publisher enters it, which creates it."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.folder = folder
        self.root = folder / (name or PREFIX + secrets.token_hex(8))
        self.path = self.root / "model"
        self.keep = False
        self.left_out: list[str] = []  # a message for each side file that could not be written
        self.outdated: list[str] = []  # patterns for the old files that would be read in their place

    def __enter__(self) -> Stage:
        self._made_folder = not self.folder.exists()
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            undo.push(self._remove)
            while not self.path.exists():
                with contextlib.suppress(FileNotFoundError):  # another save has swept it while it was still empty
                    self.root.mkdir(0o700, parents=True, exist_ok=True)  # it may replace files that are private
                    self.file_mode = undo.enter_context(liveness.owning(self.root))
                    self.path.mkdir()
            self.sweep(is_replaced=lambda _: False)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self._undo.__exit__(*failure)  # type: ignore[arg-type]

    def _remove(self, error_type: object, *_: object) -> None:
        if not self.keep:
            _delete(self.root)
        if error_type and self._made_folder:
            with contextlib.suppress(OSError):
                self.folder.rmdir()

    def clear(self) -> None:
        self.left_out.clear()
        self.outdated.clear()
        for path in self.path.iterdir():
            if is_folder(path):
                shutil.rmtree(path)
            else:
                path.unlink()

    def entry_points(self) -> list[Path]:
        levels = [self.path, *sorted(filter(is_folder, self.path.rglob("*")))]
        return list(filter(None, map(folders.entry_point, levels)))

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps out other publishers. Creating a file is atomic even where `flock` is missing or local to a host."""
        lock = self.folder / LOCK
        with contextlib.suppress(OSError):  # a mount on which even this fails is saved to without a lock
            while not self._take(lock):
                time.sleep(0.02)
        try:
            with contextlib.suppress(OSError):
                (self.root / _OVERTAKEN).unlink()
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()

    def _take(self, lock: Path) -> bool:
        with contextlib.suppress(FileExistsError), open(lock, "x") as file:
            file.write(self.root.name)
            return True
        try:
            holder = lock.read_text()
            signs = [lock, self.folder / holder / liveness.HEARTBEAT]
            is_gone = not (self.folder / holder).exists() or liveness.has_exited(self.folder / holder)
            is_dead = is_gone or liveness.are_stale(signs, self.root)
            if is_dead and lock.read_text() == holder:  # again: it may just have finished, and another begun
                lock.unlink()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):  # it has just been released
                raise
        return False

    def sweep(self, is_replaced: Callable[[Path], bool]) -> list[Path]:
        """Removes what crashed saves left. Returns the stages that it spares only because their owners may live.

        A sealed stage may be part of the model that loads, until `is_replaced` says otherwise.
        """
        spared = []
        for root in set(self.folder.glob(PREFIX + "*")) - {self.root}:
            if (sealed := sealed_in(root)) and not is_replaced(sealed):
                continue
            if liveness.is_dead(root, self.root):
                _delete(root)
                logger.info(f"removed {root}, which an interrupted save left")
            elif not _delete_if_empty(root):
                spared.append(root)
        return spared

    def overtake(self, is_replaced: Callable[[Path], bool]) -> None:
        """Removes or marks earlier stages after publishing, so that they do not count against this save."""
        for root in self.sweep(is_replaced):
            with contextlib.suppress(OSError):
                (root / _OVERTAKEN).write_bytes(b"")


def _delete(root: Path) -> None:
    shutil.rmtree(root / "model", ignore_errors=True)  # first: without its owner's lock, nothing shows that it is dead
    shutil.rmtree(root, ignore_errors=True)


def _delete_if_empty(root: Path) -> bool:
    """Deletes an empty stage. Its owner was killed, or is creating it just now and will try again."""
    with contextlib.suppress(OSError):
        if all(name.startswith(".") for name in os.listdir(root)):
            for name in set(os.listdir(root)) - {"model"}:
                (root / name).unlink()
            root.rmdir()
    return not root.exists()


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def stages_in(folder: Path) -> list[Path]:
    """Returns the stages of saves that are not known to be older than the folder's model."""
    return sorted(root for root in folder.glob(PREFIX + "*") if not any(root.glob(_OVERTAKEN)))


def sealed_in(root: Path) -> Path | None:
    """Returns the new contents, if the save began to publish them. Release 0.1.0 has them in `root` itself."""
    return next((path.parent for pattern in (MANIFEST, f"*/{MANIFEST}") for path in root.glob(pattern)), None)
