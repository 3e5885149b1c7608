"""Replaces the model in a folder so that, after any single step, it loads as wholly old, wholly new, or not at all.

If only one set of weights changes, one step switches from the old to the new. If more does, no single step can. Then
the old entry points go first and the new ones come last; in between, each new file is in the stage or in its place.

The folder itself is never renamed: it holds checkpoints and the user's other files.
"""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from hfsavefix.background import Worker, uninterrupted
from hfsavefix.errors import SaveError, describe
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, MODEL_ENTRIES
from hfsavefix.storage import disk, manifest, staging, stale
from hfsavefix.storage.staging import Stage
from hfsavefix.storage.stale import Stale

_TEMPORARY = ".temporary"
_NOT_LOADED = ("README.md", "training_args.bin")


def seal(
    stage: Stage,
    digests: Mapping[Path, str],
    step: int | None,
    sources: Collection[Path] = (),
    base: Mapping | None = None,
) -> int:
    """Makes the staged files durable and lists them in a manifest. Returns their size.

    Weights that were read from the files `sources` are no more widely readable than those.
    """
    files = [path for path in staging.files_in(stage.path) if path.name != manifest.MANIFEST]
    with Worker() as worker:
        hashing = worker.submit(lambda: {path: digests.get(path) or manifest.digest(path) for path in files})
        for path in files:
            if sources and folders.is_weight_file(path):
                disk.restrict(path, sources)
            elif not sources and path.suffix == ".safetensors":
                disk.set_mode(path, stage.file_mode)  # safetensors 0.8 writes 0600
            disk.sync(path)
    manifest.write(stage.path, hashing.result(), step, base)
    disk.sync(stage.path)
    disk.sync(stage.root)
    return sum(path.stat().st_size for path in files)


def publish(stage: Stage, is_partial: bool = False, spared: Collection[Path] = ()) -> None:
    """Moves the stage into place. `is_partial` and `spared` say which old weights stay: see `Stale`."""
    # A signal handler's own save must find this either finished or not begun.
    uninterrupted(lambda: _publish(stage, is_partial, spared))


def _publish(stage: Stage, is_partial: bool, spared: Collection[Path]) -> None:
    stage.keep = True  # from here on the stage may be the only copy
    with stage.lock():
        try:
            has_model = _replace(stage, is_partial, spared)
            disk.move(stage.path / manifest.MANIFEST, stage.folder / manifest.MANIFEST)
            disk.sync(stage.folder)
        except OSError as error:
            raise SaveError(
                f"the new model was written but could not be moved into place ({describe(error)}). "
                f"Keep {stage.root}, which holds the rest of it, until a save or `hfsavefix recover` succeeds"
            ) from error
        stage.keep = False
        stage.overtake(lambda sealed: has_model or not _has_model_files(sealed))


def _has_model_files(sealed: Path) -> bool:
    return any(folders.is_weight_file(path) and path.name not in ADAPTER_ENTRIES for path in sealed.rglob("*"))


class _Level:
    """One folder of the save: the top, a named adapter, or a part of a processor or a sentence-transformer."""

    def __init__(self, stage: Stage, staged: Path, is_partial: bool, spared: Collection[Path]) -> None:
        self.staged, self.folder = staged, stage.folder / staged.relative_to(stage.path)
        self.folder.mkdir(exist_ok=True)
        self.entries = folders.present(staged, MODEL_ENTRIES + ADAPTER_ENTRIES)
        self.shards = folders.shards_in(staged) if folders.present(staged, MODEL_ENTRIES) else []
        below = list(filter(staging.is_folder, staged.iterdir()))
        others = set(staged.iterdir()) - {staged / manifest.MANIFEST, *self.entries, *self.shards, *below}
        # An adapter's config is first, since a base beside it would load with the other side files.
        self.side_files = sorted(others, key=lambda path: (path.name != ADAPTER_CONFIG, path))
        self._below, self._is_partial, self._spared = below, is_partial, spared
        self.judge(self.shards)

    def judge(self, shards: list[Path]) -> None:
        """Finds what is stale, if the new shards have these names."""
        self.stale = Stale(self.folder, self.entries + shards + self._below, self._is_partial, self._spared)

    def changes_more_than_weights(self) -> bool:
        loaded = (path for path in self.side_files if path.name not in _NOT_LOADED)
        return self.stale.detaches_adapter or not all(_are_same(path, self.folder / path.name) for path in loaded)


def _are_same(new: Path, old: Path) -> bool:
    with contextlib.suppress(OSError):
        return filecmp.cmp(new, old, shallow=False)
    return False


def _replace(stage: Stage, is_partial: bool, spared: Collection[Path]) -> bool:
    """Moves the staged files into place. Returns whether that replaced a full model."""
    places = (stage.path, *sorted(filter(staging.is_folder, stage.path.rglob("*"))))
    levels = [_Level(stage, staged, is_partial, spared) for staged in places]
    outdated = stale.side_files(stage.folder, stage.path, stage.outdated)
    for level in levels:
        _inherit_permissions(level.staged, level.folder, stage.file_mode)
    has_parts = sum(bool(level.entries) for level in levels) > 1
    if outdated or has_parts or any(level.changes_more_than_weights() for level in levels):
        _withdraw_and_fill(levels, outdated)
    else:
        for level in levels:
            _switch(level, stage)
    return levels[0].stale.replaces_model


def _withdraw_and_fill(levels: list[_Level], outdated: list[Path]) -> None:
    for level in levels:
        level.stale.withdraw()
        disk.sync(level.folder)
    for level in levels:
        _move(_duplicates_of(level.side_files) + level.shards, level.folder)
    levels[0].stale.move_aside(outdated)
    for level in reversed(levels):
        _move(level.entries, level.folder)
        level.stale.put_back_the_outranked()


def _switch(level: _Level, stage: Stage) -> None:
    """Replaces the weights, in a folder that loads after every step."""
    staged, folder, entries, shards = level.staged, level.folder, level.entries, level.shards
    # The old model needs its shards' names until it is replaced.
    names_clash = any((folder / shard.name).exists() for shard in shards) and any(map(folders.is_index, entries))
    if names_clash and not disk.link(shards[0], staged / _TEMPORARY):
        shards, names_clash = _renamed(shards, entries, folder, stage.path), False
        level.judge(shards)
    if names_clash:
        _point_into_the_stage(entries, folder)
        with contextlib.suppress(OSError):
            stage.root.chmod(folder.stat().st_mode)  # the model's readers come here for a moment
    else:
        _move(shards, folder)
    _move(entries, folder)
    level.stale.remove_entry_points()
    _move(_duplicates_of(level.side_files), folder)
    level.stale.remove_the_rest()
    if names_clash:
        for shard in shards:
            (staged / _TEMPORARY).unlink(missing_ok=True)
            os.link(shard, staged / _TEMPORARY)
            disk.move(staged / _TEMPORARY, folder / shard.name)
        disk.sync(folder)
        for index in filter(folders.is_index, entries):
            disk.move(staged / (index.name + _TEMPORARY), folder / index.name)


def _inherit_permissions(staged: Path, folder: Path, usual: int) -> None:
    """Gives each file the mode and group of the one it replaces. Weights under a new name take the old weights'.

    Bits of the `usual` mode that a staged file does not have were withheld on purpose, and stay off.
    """
    old_weights = [*folders.shards_in(folder), *folders.present(folder, MODEL_ENTRIES + ADAPTER_ENTRIES)]
    for path in staged.iterdir():
        namesake = folder / path.name
        replaced = [namesake, *(old_weights if folders.is_weight_file(path) else ())]
        if path.is_file() and not path.is_symlink() and (old := next(filter(Path.is_file, replaced), None)):
            _copy_permissions(old, path, withheld=usual & ~path.stat().st_mode)


def _copy_permissions(source: Path, target: Path, withheld: int = 0) -> None:
    disk.set_mode(target, source.stat().st_mode & 0o777 & ~withheld)
    with contextlib.suppress(OSError):  # only a member of that group may
        os.chown(target, -1, source.stat().st_gid)


def _point_into_the_stage(entries: list[Path], folder: Path) -> None:
    for index in filter(folders.is_index, entries):
        final = index.with_name(index.name + _TEMPORARY)
        disk.write_synced(final, index.read_bytes())
        _copy_permissions(index, final)
        _rewrite(index, {path.name: os.path.relpath(path, folder) for path in folders.shards_in(index.parent)})


def _renamed(shards: list[Path], entries: list[Path], folder: Path, top: Path) -> list[Path]:
    """Gives the new shards free names, for a mount without hard links. The next save has the usual names again."""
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


def _duplicates_of(side_files: list[Path]) -> list[Path]:
    """Returns duplicates to publish, so that `recover` finds the whole tokenizer and remote code in the stage."""
    spares = []
    for path in side_files:
        if path.is_symlink() or folders.is_any_weight_file(path):  # a variant may be too large to copy
            spares.append(path)
            continue
        spare = path.with_name(path.name + _TEMPORARY)
        spares.append(spare)
        if not disk.link(path, spare):
            shutil.copyfile(path, spare)
            disk.sync(spare)
            _copy_permissions(path, spare)
    return spares


def _move(paths: list[Path], folder: Path) -> None:
    for path in paths:
        disk.move(path, folder / path.name.removesuffix(_TEMPORARY))
    if paths:
        disk.sync(folder)
