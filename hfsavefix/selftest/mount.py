"""`selftest --dir`: which of the steps of a save a mount refuses, or only pretends to take."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_in(folder: str | Path | None) -> Iterator[Path]:
    scratch = Path(tempfile.mkdtemp(prefix="hfsavefix-selftest-", dir=folder)).absolute()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if scratch.exists():
            print(f"hfsavefix: could not delete {scratch}", file=sys.stderr)


def _renames(file: Path) -> bool:
    file.replace(file.with_suffix(".renamed"))
    return not file.exists()


def _links(file: Path) -> bool:
    os.link(file, file.with_suffix(".linked"))
    return True


def _deletes(file: Path) -> bool:
    file.unlink()
    return not file.exists()


def _changes_modes(file: Path) -> bool:
    file.chmod(0o640)
    return file.stat().st_mode & 0o777 == 0o640


def _syncs(file: Path) -> bool:
    with open(file, "rb") as opened:
        os.fsync(opened.fileno())
    return True


def _locks(file: Path) -> bool:
    with open(file, "r+b") as first, open(file, "r+b") as second:
        fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


_PROBES: dict[Callable[[Path], bool], str] = {
    _renames: "rename files, so a crash while a model or a checkpoint is replaced can leave a mix",
    _links: "make hard links, so rotation may delete a checkpoint before the mirror has copied it",
    _deletes: "delete files, so save_total_limit does nothing, and checkpoints get no record and no mirror",
    _changes_modes: "change permissions, so weights may be readable only by their owner",
    _syncs: "sync, so a power cut soon after a save can undo it",
    _locks: "lock files, so what a killed save has left is cleared only after a wait",
}


def limits_of(folder: Path) -> list[str]:
    """Returns what the mount cannot do, as ends of "it cannot ...". Raises if nothing can be written there."""
    limits = []
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_in(folder) as scratch:
        for number, (probe, limit) in enumerate(_PROBES.items()):
            (scratch / str(number)).write_bytes(b"probe")
            try:
                works = probe(scratch / str(number))
            except OSError:
                works = False
            if not works:
                limits.append(limit)
    return limits
