"""Tells whether a write of a checkpoint was interrupted, and what it has left of the write before."""

from __future__ import annotations

import json
from pathlib import Path

from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.record import Marker
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.formats.checkpoints import MARKER, PREVIOUS

# In PREVIOUS: it holds the whole earlier write, and what lies around it is newer. The file may list other code's
# files, which belong to that write for as long as they are unchanged.
ALL_MOVED = ".all-moved"


def is_interrupted(folder: Path) -> bool:
    """Returns whether the folder has a marker that counts. A copy may have kept one that the record outlives."""
    marker = records.read_marker(folder)
    if marker is None:
        return False
    record = records.read(folder)
    is_outlived = record is not None and set(marker.nonces) <= set(record.nonces)
    return not (is_outlived or _was_rewritten_by_stock(folder, marker))


def _was_rewritten_by_stock(folder: Path, marker: Marker) -> bool:
    """A run without hfsavefix knows nothing of the marker, and may have written the checkpoint to its end since."""
    is_half_moved = (folder / PREVIOUS).is_dir() and not (folder / PREVIOUS / ALL_MOVED).exists()
    if not marker.last or marker.last in marker.kept or "/" in marker.last or is_half_moved:
        return False
    has_another_end = records.tails(folder, [marker.last]) not in ({}, marker.tails)
    return has_another_end and not checkpoints.problems_in_files(folder, None)


def is_overwritten(folder: Path) -> bool:
    """Returns whether a run without hfsavefix has written it again, so that our extra files are another run's."""
    return records.is_outdated(folder) or ((folder / MARKER).exists() and records.read(folder) is None)


def can_be_put_back(folder: Path) -> bool:
    """Returns whether an interrupted write has left all of the one before."""
    try:
        others = json.loads(folders.read_bytes(folder / PREVIOUS / ALL_MOVED) or "{}")
    except FileNotFoundError:
        return (folder / PREVIOUS).is_dir()
    except (SaveError, OSError, ValueError):
        return False
    now = records.files_in(folder)
    return isinstance(others, dict) and all(list(now.get(name, ())) == version for name, version in others.items())
