"""Wraps filesystem calls that some mounts do not support. There the save goes on, and warns of what is lost."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from hfsavefix.errors import is_from_the_disk
from hfsavefix.log import warn_once

# How CIFS, FUSE and object-store mounts say "not here". An I/O error or a full disk is not among them.
_UNSUPPORTED = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV}
NOT_ATOMIC = "cannot rename files, so replacing a model there is not atomic: a crash in the middle can leave a mix"


@contextlib.contextmanager
def _if_supported(otherwise: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if otherwise:
            warn_once(f"this filesystem {otherwise}")


def sync(path: Path) -> None:
    with _if_supported("cannot sync, so a power cut soon after a save can undo it"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def set_mode(path: Path, mode: int) -> None:
    if path.stat().st_mode & 0o777 != mode:
        with _if_supported("cannot change permissions, so the weights may be readable only by their owner"):
            os.chmod(path, mode)


def write_synced(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    sync(path)


def move(source: Path, target: Path) -> None:
    with _if_supported(NOT_ATOMIC):
        return os.replace(source, target)
    with _if_supported(None):
        target.unlink(missing_ok=True)  # the live model may be mapped from it
    shutil.copyfile(source, target, follow_symlinks=False)
    if not source.is_symlink():
        set_mode(target, source.stat().st_mode & 0o777)
        sync(target)
    with _if_supported(None):
        source.unlink()


def remove(path: Path) -> None:
    """Deletes a file that is about to be overwritten anyway, if the mount can delete."""
    with _if_supported(None):
        path.unlink(missing_ok=True)


def restrict(path: Path, sources: Iterable[Path]) -> None:
    """Takes from group and others each permission that one of `sources` denies them."""
    mode = path.stat().st_mode & 0o777
    for source in sources:
        mode &= source.stat().st_mode | 0o700
    set_mode(path, mode)


def link(source: Path, target: Path) -> bool:
    with _if_supported(None):
        os.link(source, target)
        return True
    return False


def can_rename(folder: Path) -> bool:
    """Returns whether files in `folder` can be renamed. Raises if it cannot be written at all."""
    with tempfile.TemporaryDirectory(dir=folder, prefix="_") as scratch:
        Path(scratch, "old").write_bytes(b"")
        with _if_supported(None):
            os.replace(Path(scratch, "old"), Path(scratch, "new"))
            return True
    return False


def has_failed(error: BaseException, folder: Path) -> bool:
    """Returns whether `error` is a failed write to `folder`. A missing source file of a copy is not."""
    if not isinstance(error, OSError):
        return is_from_the_disk(error)
    named = [Path(name).absolute() for name in (error.filename, error.filename2) if isinstance(name, (str, Path))]
    return not named or any(path.is_relative_to(folder.absolute()) for path in named)
