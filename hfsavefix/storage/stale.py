"""Finds old files that the loader would take in place of a new save. They are moved aside, and all others stay.

The exception is stock's own: the numbered shards of the format that is written are deleted.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats import shadows, side_names
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG, MODEL_ENTRIES
from hfsavefix.storage import aside, disk, manifest


class Stale:
    """Judges the folder as it is before the new files replace any. Its steps keep it loadable between them."""

    def __init__(self, folder: Path, new: list[Path], is_partial: bool, spared: Collection[Path]) -> None:
        """`new` are the save's files. If it `is_partial`, as a head is, old weights that it omits must stay."""
        self._folder = folder
        self._staying = {path.name for path in new} | {path.name for path in spared if path.parent == folder}
        model, adapter = ([path for path in new if path.name in kind] for kind in (MODEL_ENTRIES, ADAPTER_ENTRIES))
        old_models = [old for old in folders.present(folder, MODEL_ENTRIES) if old not in spared]
        self.replaces_model = bool(model) and (not is_partial or all(_covers(model[0], old) for old in old_models))
        entries = adapter + model if self.replaces_model else adapter

        self._overwritten = folders.present(folder, tuple(path.name for path in adapter + model))
        preferred = shadows.preferred_to({path.name for path in entries})
        self._shadows = [old for old in self._old(preferred) if not any(_agrees(each, old) for each in entries)]
        is_pretrained = any(path.with_name(CONFIG).exists() for path in model)  # or else it is a plain module
        has_adapter = not self._staying.isdisjoint(ADAPTER_ENTRIES)
        if has_adapter:
            self._shadows = [old for old in self._shadows if old.name != ADAPTER_CONFIG]
        elif not is_pretrained:  # no loader builds it, so none attaches the adapter to it
            self._shadows = [old for old in self._shadows if old.name in MODEL_ENTRIES]
        self.detaches_adapter = not has_adapter and any(old.name not in MODEL_ENTRIES for old in self._shadows)
        # The loader would take these only while the new entry points are not there yet.
        kinds = (*(ADAPTER_ENTRIES if adapter else ()), *(MODEL_ENTRIES if self.replaces_model else ()))
        self._outranked = [old for old in self._old(kinds) if old.name not in preferred]

        shards = self._old(shard.name for shard in folders.shards_in(folder)) if self.replaces_model else []
        formats = {folders.format_of(path) for path in model}
        self._deleted = [shard for shard in shards if is_pretrained and folders.format_of(shard) in formats]
        indexes = [old for old in self._outranked if folders.is_index(old) and folders.format_of(old) in formats]
        self._deleted += [index for index in indexes if is_pretrained and _is_in_manifest(index, folder)]
        moved_formats = {folders.format_of(old) for old in self._shadows if folders.is_index(old)} - formats
        self._shadowing_shards = [shard for shard in shards if folders.format_of(shard) in moved_formats]
        self._aside = aside.free_folder_in(folder)

    def _old(self, names: Iterable[str]) -> list[Path]:
        return folders.present(self._folder, tuple(name for name in names if name not in self._staying))

    def withdraw(self) -> None:
        """Removes every entry point. From the first step on, the folder loads as the old model or not at all."""
        self._keep_config()
        # An adapter's config without its weights stops the loader. Of each kind, the one that loads goes last.
        for name in (*reversed(ADAPTER_ENTRIES), *reversed(MODEL_ENTRIES), ADAPTER_CONFIG):
            path = self._folder / name
            if path in self._overwritten:
                disk.remove(path)
            elif path in self._shadows:
                self.move_aside([path])
            elif path in self._deleted:
                path.unlink()
            elif path in self._outranked:
                self._aside.mkdir(exist_ok=True)
                disk.move(path, self._aside / name)
        self.remove_the_rest()

    def put_back_the_outranked(self) -> None:
        """Restores the old entry points that the new ones outrank, once those are in place."""
        for path in self._outranked:
            if path not in self._deleted:
                disk.move(self._aside / path.name, path)
        with contextlib.suppress(OSError):  # unless it holds more
            self._aside.rmdir()

    def remove_entry_points(self) -> None:
        """Moves aside the entry points that shadow the new ones. The one that loads goes last."""
        self._keep_config()
        self.move_aside(reversed(self._shadows))

    def remove_the_rest(self) -> None:
        self.move_aside(self._shadowing_shards)
        for path in self._deleted:
            path.unlink(missing_ok=True)

    def move_aside(self, paths: Iterable[Path]) -> None:
        aside.move(paths, self._folder, self._aside)

    def _keep_config(self) -> None:
        """Copies the old config beside the weights that are moved, so that they still load."""
        for config, entries in ((CONFIG, MODEL_ENTRIES), (ADAPTER_CONFIG, ADAPTER_ENTRIES)):
            if any(old.name in entries for old in self._shadows) and self._old([config]):
                self._aside.mkdir(exist_ok=True)
                shutil.copyfile(self._folder / config, self._aside / config)
                disk.restrict(self._aside / config, [self._folder / config])


def side_files(folder: Path, staged: Path, outdated: Iterable[str]) -> list[Path]:
    """Returns the files of an earlier tokenizer or processor, which would be read as the new model's."""
    old = side_names.found_in(folder, outdated)
    if (staged / side_names.TOKENIZER_CONFIG).exists():
        extras = side_names.found_in(folder, side_names.TOKENIZER_EXTRAS)
        # Only those that we wrote: the script may have put a chat template there.
        old += [path for path in extras if _is_in_manifest(path, folder)]
    return [path for path in sorted(set(old)) if not (staged / path.relative_to(folder)).exists()]


def _is_in_manifest(small_file: Path, folder: Path) -> bool:
    """Returns whether the folder's manifest lists the file as it is now."""
    with contextlib.suppress(SaveError, OSError, KeyError):
        return manifest.read(folder)[small_file]["crc32"] == manifest.digest(small_file)
    return False


def _agrees(new: Path, old: Path) -> bool:
    """Returns whether `old` holds the same values in the other format, and hides no tensor of `new`."""
    if folders.format_of(new) == folders.format_of(old) or not folders.is_weight_file(old):
        return False
    with contextlib.suppress(SaveError):
        ours, theirs = folders.read_weights(new), folders.read_weights(old)
        common = ours.keys() & theirs.keys()
        # safetensors loads first, and has one name for each tie.
        hides = {ours[name] for name in common} != set(ours.values())
        pairs = ((ours[name].read(), theirs[name].read()) for name in common)
        return bool(common) and not hides and all(first.to(second.dtype).equal(second) for first, second in pairs)
    return False


def _covers(new: Path, old: Path) -> bool:
    """Returns whether the new entry point has a tensor for each that the old one has."""
    with contextlib.suppress(SaveError):
        return folders.read_weights(old).keys() <= folders.read_weights(new).keys()
    return False
