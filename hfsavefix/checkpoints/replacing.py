"""Writes over a checkpoint's folder on one disk, so that a kill at any moment leaves the earlier write or the new one.

The folder is never renamed, and only upstream's files are touched.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from hfsavefix.checkpoints import interruptions
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.interruptions import ALL_MOVED
from hfsavefix.checkpoints.record import Marker, Record, Run
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.formats.checkpoints import MARKER, PREVIOUS, RECORD
from hfsavefix.log import warn_once
from hfsavefix.storage import aside, disk, versions
from hfsavefix.storage.manifest import MANIFEST
from hfsavefix.storage.versions import Versions

_PROBE = "_probe-hfsavefix"


@dataclasses.dataclass(frozen=True)
class FileSet:
    """What one kind of upstream save writes, beside the state of training."""

    model_files: tuple[str, ...]  # patterns
    last: str  # the file that it writes last
    has_hooks: bool = False  # other code writes with it, and what that overwrites cannot be put back
    shadows: bool = True  # its loader goes by the files that it finds, so those of an earlier write would mislead it

    def has(self, name: str) -> bool:
        return checkpoints.is_training_state(name.partition("/")[0]) or self.is_of_the_model(name)

    def is_of_the_model(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, each) and name.count("/") == each.count("/") for each in self.model_files)


_WEIGHTS = (*folders.MODEL_ENTRIES, "model-*-of-*.safetensors", "pytorch_model-*-of-*.bin", *folders.ADAPTER_ENTRIES)
_CONFIGS = (folders.CONFIG, folders.ADAPTER_CONFIG, MANIFEST)
TRAINERS = FileSet(
    (*_WEIGHTS, *_CONFIGS, *(f"*/{name}" for name in (*folders.ADAPTER_ENTRIES, folders.ADAPTER_CONFIG))),
    checkpoints.STATE,
)


def begin(
    folder: Path, run: Run, file_set: FileSet, nonce: str, is_finite: bool, is_new: bool = False
) -> Marker | None:
    """Marks the folder, and moves a finished write aside. Returns None if the marker could never be removed.

    If it `is_new`, all that it holds is of the write under way.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if not can_delete(folder):
        return None
    if is_new:
        marker = Marker(run, [nonce], last=file_set.last, finite=is_finite)
        records.write_marker(folder, marker)
        return marker
    put_back(folder, file_set)
    old, record = records.read_marker(folder), records.read(folder)
    present = records.files_in(folder).keys()
    if old and interruptions.is_interrupted(folder):
        # The new write replaces the torn one's weights. Others with such names may be a callback's.
        _remove(
            folder, [name for name in _of_the_attempt(folder, old, file_set) if not file_set.is_of_the_model(name)]
        )
        previous = set()
    elif record:
        previous = {RECORD, *present & _listed_in(record)}
        if (_listed_in(record) - present).intersection(_WEIGHTS):  # the user may have converted the weights
            previous |= {name for name in present if "/" not in name and file_set.is_of_the_model(name)}
    else:
        previous = _by_their_names(present, file_set) if checkpoints.has_ended(folder) else set()
        (folder / RECORD).unlink(missing_ok=True)
    _clear_what_was_aside(folder, file_set)
    others = {name: version for name, version in records.files_in(folder).items() if name not in previous}
    nonces = dict.fromkeys([*(record.nonces if record else ()), *(old.nonces if old else ()), nonce])
    marker = Marker(run, list(nonces)[-100:], sorted(filter(file_set.has, others)), file_set.last, finite=is_finite)

    is_kept = previous and disk.can_rename(folder)
    if is_kept:
        (folder / PREVIOUS).mkdir()
    records.write_marker(folder, marker)
    if is_kept:
        _move(sorted(previous), folder, folder / PREVIOUS)
        disk.write_synced(folder / PREVIOUS / ALL_MOVED, json.dumps(others).encode() if file_set.has_hooks else b"")
        disk.sync(folder / PREVIOUS)
    else:
        _remove(folder, previous & {RECORD, file_set.last, *_listed_in(record)})
    return marker


def note_the_end(folder: Path, marker: Marker) -> None:
    """Notes how upstream's last file ends, which tells our write from one that stock has made since."""
    records.write_marker(folder, dataclasses.replace(marker, tails=records.tails(folder, [marker.last])))


def put_back(folder: Path, file_set: FileSet) -> None:
    """Undoes an interrupted write over a finished one. A kill in here leaves the rest to the next call."""
    marker, previous = records.read_marker(folder), folder / PREVIOUS
    if marker is None or not interruptions.can_be_put_back(folder) or not interruptions.is_interrupted(folder):
        return
    if (previous / ALL_MOVED).exists():
        _remove(folder, _of_the_attempt(folder, marker, file_set))
        (previous / ALL_MOVED).unlink()
    _move([*records.files_in(previous), RECORD], previous, folder)
    disk.sync(folder)
    (folder / MARKER).unlink()
    shutil.rmtree(previous, ignore_errors=True)


def written(folder: Path, before: Versions, file_set: FileSet) -> tuple[dict[str, int], list[str]]:
    """Returns the sizes of the new files that a resume needs, and the names of upstream's other new files."""
    changed = versions.changed(before, records.files_in(folder))
    sizes = {name: version.size for name, version in changed.items() if file_set.has(name)}
    has_own_weights = any(map(checkpoints.holds_backends_weights, sizes))  # which the backend's loader reads
    spare = [n for n in sizes if file_set.is_of_the_model(n) and (has_own_weights or Path(n).name in _CONFIGS)]
    return {name: size for name, size in sizes.items() if name not in spare}, spare


def finish(folder: Path, record: Record | None, file_set: FileSet) -> None:
    if record:
        records.write(folder, record)
    (folder / MARKER).unlink(missing_ok=True)
    disk.sync(folder)
    _clear_what_was_aside(folder, file_set)


def _listed_in(record: Record | None) -> set[str]:
    return {*record.files, *record.spare_files} if record else set()


def _clear_what_was_aside(folder: Path, file_set: FileSet) -> None:
    """A file that the new write has not replaced stays, as on stock, unless it would be loaded with another's."""
    previous = folder / PREVIOUS
    old, new = records.read(previous), records.read(folder)
    # A backend reads every shard that it finds, and they may be for other ranks.
    shards = {name for name in _listed_in(old) if "/" in name and not file_set.is_of_the_model(name)}
    formats = set(map(folders.format_of, folders.present(folder, folders.MODEL_ENTRIES)))
    if previous.is_dir() and (folder / folders.CONFIG).exists():  # `save_pretrained` deletes those of its format
        shards |= {shard.name for shard in folders.shards_in(previous) if folders.format_of(shard) in formats}
    earlier = records.files_in(previous).keys() - shards - {ALL_MOVED}
    left = sorted(name for name in earlier if not (folder / name).exists() and not checkpoints.is_only_ours(name))
    is_of_this_step = bool(old and new and old.run == new.run and old.step == new.step)
    suspects = [name for name in left if file_set.is_of_the_model(name) or not is_of_this_step]
    misleading = [name for name in suspects if file_set.shadows and _would_be_loaded(name, folder, left)]
    _move([name for name in left if name not in misleading], previous, folder)
    with contextlib.suppress(FileNotFoundError):  # a node that did not see our marker is doing the same
        aside.move((previous / name for name in misleading), previous, aside.free_folder_in(folder))
    shutil.rmtree(previous, ignore_errors=True)


def _would_be_loaded(name: str, folder: Path, left: Collection[str]) -> bool:
    """Returns whether a loader would take this file of an earlier write, if `left` lay beside the new one."""
    if name in folders.MODEL_ENTRIES:
        # Trainer prefers either single file to an index, and `from_pretrained` prefers safetensors.
        preferred = folders.MODEL_ENTRIES if name == folders.MODEL_ENTRIES[-1] else (folders.SINGLE_FILE,)
        return not folders.present(folder, preferred)
    if name in (*folders.ADAPTER_ENTRIES, folders.ADAPTER_CONFIG):
        if folders.present(folder, folders.ADAPTER_ENTRIES):
            return name == folders.ADAPTER_ENTRIES[0]
        return folders.ADAPTER_CONFIG in left
    return checkpoints.is_training_state(name.partition("/")[0])


def _of_the_attempt(folder: Path, marker: Marker, file_set: FileSet) -> set[str]:
    present = records.files_in(folder).keys()
    return (
        set(filter(file_set.has, present)) - set(marker.kept) if marker.nonces else _by_their_names(present, file_set)
    )


def _by_their_names(present: Collection[str], file_set: FileSet) -> set[str]:
    """Picks upstream's files where no list of ours has them. An override may use much the same names."""
    return {
        name for name in present if file_set.is_of_the_model(name) or checkpoints.is_upstreams_state(name, present)
    }


def _move(names: list[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # a node that did not see our marker is doing the same
            disk.move(source / name, target / name)
    _remove_empty_folders(source, names)


def _remove(folder: Path, names: Collection[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
    _remove_empty_folders(folder, names)


def _remove_empty_folders(folder: Path, names: Collection[str]) -> None:
    """Upstream tells a backend's checkpoint by its folder."""
    for name in {name.partition("/")[0] for name in names if "/" in name}:
        with contextlib.suppress(OSError):
            os.rmdir(folder / name)


def can_delete(folder: Path) -> bool:
    probe = folder / _PROBE
    with contextlib.suppress(FileExistsError):
        probe.touch(exist_ok=False)
    try:
        probe.unlink(missing_ok=True)
    except OSError as error:
        warn_once(
            f"this filesystem cannot delete files ({error.strerror}), so a torn checkpoint is known only by its files"
        )
        return False
    return True
