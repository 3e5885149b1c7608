"""Compares a folder's files with its manifest. File times play no part."""

from __future__ import annotations

import contextlib
import enum
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.storage import manifest

FileEntry = Mapping[str, object]
# Nobody edits these by hand, and some load without an error when truncated.
_VOCABULARIES = ("vocab.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken")


class FileState(enum.Enum):
    AS_SAVED = enum.auto()
    REWRITTEN = enum.auto()  # by another tool, or by hand
    DAMAGED = enum.auto()


def state_of(path: Path, entry: FileEntry, deep: bool) -> FileState:
    if not path.is_file():
        return FileState.REWRITTEN
    outline, size = manifest.outline(path), entry["size"]
    if not outline.items() <= entry.items():
        is_truncated = any(map(path.match, _VOCABULARIES)) and isinstance(size, int) and path.stat().st_size < size
        return FileState.DAMAGED if is_truncated else FileState.REWRITTEN
    if not deep or manifest.digest(path) == entry["crc32"]:
        return FileState.AS_SAVED
    if path.suffix == ".bin":  # an archive has checksums of its own, which another tool's save would have renewed
        with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
            return FileState.DAMAGED if archive.testzip() else FileState.REWRITTEN
        return FileState.DAMAGED
    is_data = path.suffix == ".safetensors" or any(map(path.match, _VOCABULARIES))
    return FileState.DAMAGED if is_data else FileState.REWRITTEN


def listed(folder: Path) -> dict[str, FileEntry]:
    """Returns the manifest's entries by path inside the folder, or none if it cannot be read."""
    try:
        return {path.relative_to(folder).as_posix(): entry for path, entry in manifest.read(folder).items()}
    except (SaveError, OSError):
        return {}


def step_in(folder: Path) -> int | None:
    with contextlib.suppress(SaveError, OSError):
        step = folders.read_json(folder / manifest.MANIFEST).get("step")
        return step if isinstance(step, int) else None
    return None


def _save_of(path: Path, deep: bool) -> Path | None:
    """Returns the folder whose manifest lists this file as it is now. A named adapter lies in a subfolder of that."""
    for top in (path.parent, path.parent.parent):
        recorded = listed(top).get(path.relative_to(top).as_posix())
        if recorded and state_of(path, recorded, deep) is FileState.AS_SAVED:
            return top
    return None


def is_as_saved(path: Path) -> bool:
    return _save_of(path, deep=False) is not None


def base_of_adapter(*places: Path | None) -> dict[str, Any] | None:
    """Returns the base recorded with the first adapter in `places`, unless another tool has saved there since."""
    for place in filter(None, places):
        entries = folders.present(place, folders.ADAPTER_ENTRIES)
        if entries and (top := _save_of(entries[0], deep=True)):
            record = manifest.base_in(top)
            return record if record is None or top == place else {**record, "active": []}
    return None


def describes(folder: Path, files: set[Path], deep: bool) -> bool:
    """Returns whether these weight files are the ones that the manifest in `folder` lists."""
    entries = listed(folder)
    return all(
        path.name in entries and state_of(path, entries[path.name], deep) is FileState.AS_SAVED for path in files
    )
