"""Moves old files aside if a loader would take them in place of new ones. They are never deleted or overwritten."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from pathlib import Path

from hfsavefix.log import logger
from hfsavefix.storage import disk

NAME = "_replaced-hfsavefix"  # Hub pushes skip the underscore


def free_folder_in(folder: Path) -> Path:
    """Returns a folder for one save's old files that does not exist yet."""
    names = (NAME + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
    return next(folder / name for name in names if not (folder / name).exists())


def move(paths: Iterable[Path], source: Path, aside: Path) -> None:
    """Moves these files from within `source` to the same places within `aside`, with a warning for each."""
    for path in paths:
        target = aside / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        disk.move(path, target)
        old = aside.parent / path.relative_to(source)
        logger.warning(f"moved {old} to {target.parent}: it is from an earlier save, and would be loaded instead")
