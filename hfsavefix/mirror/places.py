"""Where in the mirror each `output_dir` of a process goes: the first to the top, and later ones to subfolders."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from hfsavefix.checkpoints.record import Record
from hfsavefix.errors import SaveError
from hfsavefix.mirror.store import Store

_REMEMBERED = "_output-dirs-hfsavefix.json"


def subfolder_for(output_dir: Path, others: Collection[Path]) -> str:
    """Returns the shortest end of the path that none of the `others` has."""
    ends = (output_dir.parts[start:] for start in range(len(output_dir.parts) - 1, 0, -1))
    own = (end for end in ends if all(other.parts[-len(end) :] != end for other in others))
    return "/".join(next(own, output_dir.parts[1:]))


def remembered(store: Store, top: Collection[str]) -> dict[str, str]:
    """Returns the subfolders of earlier starts, by `output_dir`. `top` has the names of the files at the top."""
    known = store.read(_REMEMBERED) if _REMEMBERED in top else {}
    if known is None:
        raise SaveError(
            f"{_REMEMBERED} in the mirror {store} is damaged. Restore it, or give each phase its own mirror."
        )
    return {folder: prefix.rstrip("/") for folder, prefix in known.items()}


def remember(store: Store, known: dict[str, str]) -> None:
    """A later start may skip the first phase of a script, and begin with one of these."""
    store.write(_REMEMBERED, {folder: f"{prefix}/" for folder, prefix in known.items()})


def has_finished_elsewhere(last: Record, output_dir: str) -> bool:
    """Returns whether this is the end of a run in a folder of another name, such as a script's earlier phase."""
    if not (last.ended_at and last.output_dir):
        return False
    theirs, ours = Path(last.output_dir), Path(os.path.normpath(output_dir))
    if not (theirs.is_absolute() or ours.is_absolute()):
        return theirs != ours
    if theirs.name != ours.absolute().name:
        return True
    # The paths before the name differ from one machine to the next. Here, both are in sight.
    if theirs.is_dir() and theirs.resolve() != ours.resolve() and not any(ours.glob("checkpoint-*")):
        raise SaveError(
            f"the mirror holds a run that has finished in {theirs}, and this one trains in {ours}. If that is the "
            "same run, use its output_dir. Otherwise give this one a mirror of its own."
        )
    return False
