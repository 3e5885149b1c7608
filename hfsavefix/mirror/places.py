"""Where in the mirror each `output_dir` of a process goes: the first to the top, and later ones to subfolders."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from hfsavefix.checkpoints import choosing
from hfsavefix.checkpoints.record import Record
from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.log import logger
from hfsavefix.mirror import copies
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.store import Contents, Store, within

_REMEMBERED = "_output-dirs-hfsavefix.json"


def find(store: Store, output_dir: str, served: Collection[Path], given: str | None) -> tuple[str, list[Copy]]:
    """Returns the folder's place and the checkpoints there. A folder within a `served` one has its place `given`."""
    folder, top = Path(output_dir).resolve(), store.proven_contents()
    known = remembered(store, top.sizes)
    fixed = known.get(str(folder), given)
    for prefix in _candidates(folder, served, known) if fixed is None else [fixed]:
        contents = store.proven_contents(prefix) if prefix else top
        held = copies.read_all(store, prefix, contents.folders)
        if fixed is not None or not _is_another_folders(store, prefix, contents, held, output_dir):
            break
    else:
        raise SaveError(f"the mirror {store} has no free place for {output_dir}. Give it a mirror of its own.")
    if prefix and str(folder) not in known:  # a later start may skip the first phase, and begin with this folder
        store.write(_REMEMBERED, {path: f"{place}/" for path, place in {**known, str(folder): prefix}.items()})
    return prefix, held


def remembered(store: Store, top: Collection[str]) -> dict[str, str]:
    """Returns the subfolders of earlier starts, by `output_dir`. `top` has the names of the files at the top."""
    known = store.read(_REMEMBERED) if _REMEMBERED in top else {}
    if known is None:
        raise SaveError(f"{_REMEMBERED} in the mirror {store} is damaged. Restore it, or give each phase a mirror.")
    return {folder: prefix.rstrip("/") for folder, prefix in known.items()}


def _candidates(folder: Path, served: Collection[Path], known: dict[str, str]) -> Iterator[str]:
    """Yields the top, for a process's first folder, and then ever longer ends of the path that no other one has."""
    if not served:
        yield ""
    # One that an earlier start has placed is another folder if it lies beside this one, and not on another machine.
    others = [*served, *(Path(path) for path in known if Path(path).is_relative_to(Path.cwd()) or os.path.isdir(path))]
    for start in range(len(folder.parts) - 1, 0, -1):
        end = folder.parts[start:]
        if all(other.parts[-len(end) :] != end for other in others):
            yield "/".join(end)


def _is_another_folders(store: Store, prefix: str, contents: Contents, held: list[Copy], output_dir: str) -> bool:
    """Returns whether a run in a folder of another name, such as a script's earlier phase, has finished in this place.

    A run whose `train()` has not returned cannot have been skipped, so any folder may go on with that.
    """
    last = _last_record_among(held)
    if last is None or not (last.ended_at and last.outcome):
        return False
    theirs, ours = Path(last.output_dir), Path(os.path.normpath(output_dir))
    if theirs.is_absolute() or ours.is_absolute():  # what comes before the name differs from one machine to the next
        has_its_name = theirs.absolute().name == ours.absolute().name
    else:
        has_its_name = theirs == ours
    is_beside_it = theirs.is_dir() and theirs.resolve() != ours.resolve() and not any(ours.glob("checkpoint-*"))
    if has_its_name and not is_beside_it:
        return False
    if has_its_name or not _has_a_saved_model(store, prefix, contents, held):
        raise SaveError(
            f"the mirror {store} holds a run that has finished in {theirs}, and this one trains in {ours}. If it is "
            "the same run, use that output_dir. Otherwise give this one a mirror of its own."
        )
    logger.warning(f"the run of {theirs} in the mirror {store} has finished, so {ours} gets a subfolder there")
    return True


def _has_a_saved_model(store: Store, prefix: str, contents: Contents, held: list[Copy]) -> bool:
    others = {within(prefix, name) for name in contents.folders} - {copy.folder for copy in held}
    names = (*contents.sizes, *(name for folder in others for name in store.contents(folder).sizes))
    return any(folders.is_any_weight_file(Path(name)) for name in names)


def _last_record_among(held: list[Copy]) -> Record | None:
    latest = copies.latest_of_each(held)
    in_order = choosing.last_first(copy.as_checkpoint(Path()) for copy in latest.values() if copy.record)[0]
    return latest[in_order[0].path.name].record if in_order else None
