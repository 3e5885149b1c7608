"""Replaces the model in a folder so that, after any single step, it loads as wholly old or wholly new.

The folder itself is never renamed: it holds checkpoints and the user's other files.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from hfsavefix.background import Worker, uninterrupted
from hfsavefix.errors import SaveError, describe
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG, MODEL_ENTRIES
from hfsavefix.storage import disk, manifest, staging
from hfsavefix.storage.staging import Stage
from hfsavefix.storage.stale import Stale

_TEMPORARY = ".temporary"
FindStale = Callable[[Path, list[Path]], Stale]


def seal(stage: Stage, digests: Mapping[Path, str], step: int | None, base: Mapping | None = None) -> int:
    """Make the staged files durable and list them in a manifest. Returns their size."""
    files = [path for path in staging.files_in(stage.path) if path.name != manifest.MANIFEST]
    with Worker() as worker:
        hashing = worker.submit(lambda: {path: digests.get(path) or manifest.digest(path) for path in files})
        for path in files:
            if path.suffix == ".safetensors":
                disk.set_mode(path, stage.file_mode)  # safetensors 0.8 writes 0600
            disk.sync(path)
    manifest.write(stage.path, hashing.result(), step, base)
    disk.sync(stage.path)
    disk.sync(stage.root)
    return sum(path.stat().st_size for path in files)


def publish(stage: Stage, is_partial: bool = False, spared: Collection[Path] = ()) -> None:
    """`is_partial` and `spared` say which old weights stay: see `Stale`."""
    # A signal handler's own save must find this either finished or not begun.
    uninterrupted(lambda: _publish(stage, partial(Stale, is_partial=is_partial, spared=spared)))


def _publish(stage: Stage, find_stale: FindStale) -> None:
    stage.keep = True  # from here on the stage may be the only copy
    with stage.lock():
        try:
            has_model = _merge(stage.path, stage.folder, stage, find_stale)
            disk.move(stage.path / manifest.MANIFEST, stage.folder / manifest.MANIFEST)
            disk.sync(stage.folder)
        except OSError as error:
            raise SaveError(
                f"the new model was written but could not be moved into place ({describe(error)}). "
                f"Keep {stage.root}, which holds the rest of it, until a save succeeds"
            ) from error
        stage.keep = False
        stage.overtake(lambda sealed: has_model or not _has_model_files(sealed))


def _has_model_files(sealed: Path) -> bool:
    return any(folders.is_weight_file(path) and path.name not in ADAPTER_ENTRIES for path in sealed.rglob("*"))


def _merge(staged: Path, folder: Path, stage: Stage, find_stale: FindStale) -> bool:
    """Move one level of the stage into place. Returns whether that replaced a full model."""
    folder.mkdir(exist_ok=True)
    for path in filter(staging.is_folder, sorted(staged.iterdir())):  # named adapters, a processor's parts
        _merge(path, folder / path.name, stage, find_stale)
    model, adapter = folders.present(staged, MODEL_ENTRIES), folders.present(staged, ADAPTER_ENTRIES)
    shards = folders.shards_in(staged) if model else []
    # The old model needs its shards' names until it is replaced.
    names_clash = any((folder / shard.name).exists() for shard in shards) and any(map(folders.is_index, model))
    if names_clash and not disk.link(shards[0], staged / _TEMPORARY):
        shards, names_clash = _renamed(shards, model, folder, stage.path), False
    stale = find_stale(folder, model + adapter + shards)
    handled = {manifest.MANIFEST, _TEMPORARY, *(path.name for path in model + adapter + shards)}
    side_files = [p for p in sorted(staged.iterdir()) if not staging.is_folder(p) and p.name not in handled]

    if names_clash:
        _point_into_the_stage(model, folder)
    _inherit_permissions(staged, folder)
    if names_clash:
        with contextlib.suppress(OSError):
            stage.root.chmod(folder.stat().st_mode)  # the model's readers come here for a moment
    else:
        _move(shards, folder)
    _move(model + adapter, folder)
    stale.remove_entry_points()
    _move(sorted(side_files, key=lambda path: path.name not in (CONFIG, ADAPTER_CONFIG)), folder)
    stale.remove_the_rest()
    if names_clash:
        for shard in shards:
            (staged / _TEMPORARY).unlink(missing_ok=True)
            os.link(shard, staged / _TEMPORARY)
            disk.move(staged / _TEMPORARY, folder / shard.name)
        disk.sync(folder)
        for index in filter(folders.is_index, model):
            disk.move(staged / (index.name + _TEMPORARY), folder / index.name)
    return stale.replaces_model


def _inherit_permissions(staged: Path, folder: Path) -> None:
    """A file keeps the mode and group of the one that it replaces. Weights under a new name take the old weights'."""
    old_weights = [*folders.shards_in(folder), *folders.present(folder, MODEL_ENTRIES + ADAPTER_ENTRIES)]
    for path in staged.iterdir():
        namesake = folder / path.name.removesuffix(_TEMPORARY)
        replaced = [namesake, *(old_weights if folders.is_weight_file(path) else ())]
        if path.is_file() and not path.is_symlink() and (old := next(filter(Path.is_file, replaced), None)):
            disk.set_mode(path, old.stat().st_mode & 0o777)
            with contextlib.suppress(OSError):  # only a member of that group may
                os.chown(path, -1, old.stat().st_gid)


def _point_into_the_stage(entries: list[Path], folder: Path) -> None:
    for index in filter(folders.is_index, entries):
        disk.write_synced(index.with_name(index.name + _TEMPORARY), index.read_bytes())
        _rewrite(index, {path.name: os.path.relpath(path, folder) for path in folders.shards_in(index.parent)})


def _renamed(shards: list[Path], entries: list[Path], folder: Path, top: Path) -> list[Path]:
    """Without hard links, the new shards take names that are free. The save after this has the usual ones again."""
    for number in itertools.count(1):
        names = {shard.name: shard.name.replace("model-", f"model-alt{number}-") for shard in shards}
        if not any((folder / name).exists() for name in names.values()):
            break
    for shard in shards:
        disk.move(shard, shard.with_name(names[shard.name]))
    for index in filter(folders.is_index, entries):
        _rewrite(index, names)
    changed = {shard: shard.with_name(names[shard.name]) for shard in shards}
    manifest.update(top, {**changed, **{index: index for index in filter(folders.is_index, entries)}})
    return list(changed.values())


def _rewrite(index: Path, files: Mapping[str, str]) -> None:
    content = folders.read_json(index)
    content["weight_map"] = {name: files.get(file, file) for name, file in content["weight_map"].items()}
    disk.write_synced(index, folders.json_bytes(content))


def _move(paths: list[Path], folder: Path) -> None:
    for path in paths:
        disk.move(path, folder / path.name)
    if paths:
        disk.sync(folder)
