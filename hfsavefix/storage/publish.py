"""Replaces the model in a folder so that, after any single step, it loads as wholly old or wholly new.

The folder itself is never renamed: it holds checkpoints and the user's other files.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hfsavefix.errors import SaveError, describe
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG, MODEL_ENTRIES
from hfsavefix.storage import disk, manifest, staging

_TEMPORARY = ".temporary"


def seal(stage: staging.Stage, digests: Mapping[Path, str], step: int | None) -> int:
    """Make the staged files durable and list them in a manifest. Returns their size."""
    files = [path for path in stage.files() if path.name != manifest.MANIFEST]
    for path in files:
        with contextlib.suppress(OSError):  # some mounts have no modes
            path.chmod(stage.file_mode)  # safetensors 0.8 writes 0600
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(lambda: {path: digests.get(path) or manifest.digest(path) for path in files})
        for path in files:
            disk.sync(path)
    manifest.write(stage.path, hashing.result(), step)
    disk.sync(stage.path)
    return sum(path.stat().st_size for path in files)


def publish(stage: staging.Stage) -> None:
    stage.keep = True  # from here on the stage may be the only copy
    with staging.locked(stage.folder):
        try:
            committed = _merge(stage.path, stage.folder)
            os.replace(stage.path / manifest.MANIFEST, stage.folder / manifest.MANIFEST)
            disk.sync(stage.folder)
        except OSError as error:
            raise SaveError(
                f"the new model was written but could not be moved into place ({describe(error)}). "
                f"Keep {stage.path}, which holds the rest of it, until a save succeeds"
            ) from error
        stage.keep = False
        staging.sweep(stage.folder, committed)


def _merge(staged: Path, folder: Path) -> bool:
    """Move one level of the stage into place. Returns whether that committed a full model."""
    folder.mkdir(exist_ok=True)
    for path in sorted(staged.iterdir()):
        if path.is_dir():  # named adapters, the modules of a sentence-transformer
            _merge(path, folder / path.name)
    model, adapter = folders.present(staged, MODEL_ENTRIES), folders.present(staged, ADAPTER_ENTRIES)
    shards = folders.shards_in(staged) if model else []
    handled = {manifest.MANIFEST, staging.OWNER, *(path.name for path in model + adapter + shards)}
    side_files = [path for path in sorted(staged.iterdir()) if path.is_file() and path.name not in handled]

    clashing = [shard for shard in shards if os.path.lexists(folder / shard.name)]
    if model:
        _switch(model, shards, bool(clashing), folder)
    if adapter:
        _switch_to(adapter, ADAPTER_ENTRIES, folder)
    elif model:
        # Before config.json: with both configs present, the old adapter would be attached to the new weights.
        (folder / ADAPTER_CONFIG).unlink(missing_ok=True)
    for path in sorted(side_files, key=lambda path: path.name not in (CONFIG, ADAPTER_CONFIG)):
        os.replace(path, folder / path.name)
    disk.sync(folder)

    if model:
        keep = {path.name for path in model + adapter + ([] if clashing else shards)}
        for path in folders.present(folder, MODEL_ENTRIES + ADAPTER_ENTRIES) + folders.shards_in(folder):
            if path.name not in keep:
                path.unlink()
    if clashing:
        for shard in shards:
            disk.link_or_copy(shard, staged / _TEMPORARY)
            os.replace(staged / _TEMPORARY, folder / shard.name)
        disk.sync(folder)
        for index in filter(folders.is_index, model):
            os.replace(staged / (index.name + _TEMPORARY), folder / index.name)
    return bool(model)


def _switch(entries: list[Path], shards: list[Path], names_clash: bool, folder: Path) -> None:
    if names_clash:
        # The old model needs those names until it is replaced, so the new one first loads from the stage.
        for index in filter(folders.is_index, entries):
            content = folders.read_json(index)
            disk.write_synced(index.with_name(index.name + _TEMPORARY), folders.json_bytes(content))
            files = folders.weight_map(index)
            content["weight_map"] = {name: os.path.relpath(file, folder) for name, file in files.items()}
            disk.write_synced(index, folders.json_bytes(content))
    else:
        for shard in shards:
            os.replace(shard, folder / shard.name)
        disk.sync(folder)
    _switch_to(entries, MODEL_ENTRIES, folder)


def _switch_to(entries: list[Path], family: tuple[str, ...], folder: Path) -> None:
    """Put the new entry points in place, then remove the old ones, the one that is loaded last."""
    for entry in entries:
        os.replace(entry, folder / entry.name)
    disk.sync(folder)
    for old in reversed(folders.present(folder, family)):
        if old.name not in {entry.name for entry in entries}:
            old.unlink()
