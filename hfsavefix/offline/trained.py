"""The base's weights that were trained beside an adapter. PEFT saves none of them, but ZeRO's shards list them."""

from __future__ import annotations

import contextlib
from pathlib import Path

from hfsavefix.backends import zero_files
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.model import names


def beside_the_adapter(shards: Path) -> set[str]:
    """Returns their names in the live model. There are none unless this is the folder of ZeRO's shards."""
    if not (shards.is_dir() and any(shards.glob("*mp_rank_00_model_states.pt"))):
        return set()
    held = names.without_wrappers(dict.fromkeys(zero_files.trained_names(shards)))
    adapters = set(names.adapters_in(held))
    pefts = {*adapters, "original_module"}  # which a module that is trained whole stands in for
    return {name for name in held if adapters and pefts.isdisjoint(name.split("."))}


def missing_from(entry: Path) -> set[str]:
    """Returns those that the adapter's file in a checkpoint does not have."""
    with contextlib.suppress(SaveError, OSError, IndexError):  # there are no shards, or they show nothing
        if entry.name in folders.ADAPTER_ENTRIES and checkpoints.is_checkpoint(entry.parent):
            stored = names.without_wrappers(folders.read_weights(entry))
            trained = beside_the_adapter(zero_files.folder_in(entry.parent))
            return {name for name in trained if not any(saved.endswith(name) for saved in stored)}
    return set()
