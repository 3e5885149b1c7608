"""Reads a save that stopped after it had withdrawn the old model. Each file is in the stage, or in its place."""

from __future__ import annotations

import contextlib
from pathlib import Path

from hfsavefix.backends import whole
from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, MODEL_ENTRIES
from hfsavefix.offline import records
from hfsavefix.offline.discovery import Found
from hfsavefix.offline.side_files import Files


class _NamedAdapter(Found):
    """The save's only adapter, whose files move to the top."""

    def own_files(self) -> Files:
        prefix, files = f"{self.place.parent.name}/", super().own_files()
        return {name.removeprefix(prefix): path for name, path in files.items() if path != self.place}


def completed(folder: Path, stage: Path, thorough: bool) -> Found | None:
    """Returns the stage's model, or None if `folder` loads as it is or the files moved there have changed."""
    listed = records.listed(stage)
    entry = _entry_among(list(listed))
    if entry is None or not (stage / entry).exists() or _loads(folder / entry.parent):
        return None
    moved = [name for name in listed if not (stage / name).exists()]
    states = (records.state_of(folder / name, listed[name], thorough) for name in moved)
    if any(state is not records.FileState.AS_SAVED for state in states):
        return None
    with contextlib.suppress(SaveError, OSError):  # the search reports the damage
        files = [stage / entry]
        if folders.is_index(entry):
            shards = {path.name for path in folders.weight_map(stage / entry).values()}
            files = [(folder if name in moved else stage) / name for name in sorted(shards)]
        tensors = {name: weight for file in files for name, weight in whole.read_checkpoint(file).items()}
        kind = Found if entry.parent == Path() else _NamedAdapter
        return kind("weight files", stage / entry, tensors, folder, stage)
    return None


def _entry_among(names: list[str]) -> Path | None:
    at_the_top = [name for name in ADAPTER_ENTRIES + MODEL_ENTRIES if name in names]
    named = [name for name in names if name.partition("/")[2] in ADAPTER_ENTRIES]
    return Path((at_the_top or named)[0]) if at_the_top or len(named) == 1 else None


def _loads(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG).exists():
        return bool(folders.present(folder, ADAPTER_ENTRIES))
    return bool(folders.model_entries(folder))
