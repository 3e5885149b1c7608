"""Tells which files have been written since an earlier look, without reading them."""

from __future__ import annotations

import contextlib
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Version(NamedTuple):
    """One write of a file. Two are only ever compared for equality, so no clock has to be right."""

    inode: int
    size: int
    modified_ns: int


Versions = dict[str, Version]  # by the file's path within a folder


def of(folder: Path, paths: Iterable[Path]) -> Versions:
    """Returns the versions of those `paths` that are files now. All lie within `folder`."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):  # another rank may be writing here
            status = path.stat()
            if stat.S_ISREG(status.st_mode):
                found[path.relative_to(folder).as_posix()] = Version(status.st_ino, status.st_size, status.st_mtime_ns)
    return found


def changed(before: Versions, now: Versions) -> Versions:
    """Returns the files that are new, or have been written again."""
    return {name: version for name, version in now.items() if version != before.get(name)}
