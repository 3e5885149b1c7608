"""Old files that would shadow or contradict a new save. One that holds anything else is moved aside."""

from __future__ import annotations

import contextlib
import itertools
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats import side_names
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG, MODEL_ENTRIES
from hfsavefix.log import logger
from hfsavefix.storage import disk, manifest

ASIDE = "_replaced-hfsavefix"
_ENTRIES = ADAPTER_ENTRIES + MODEL_ENTRIES


class Stale:
    """Judges the folder as it is before the new files replace any. Its steps keep it loadable between them."""

    def __init__(self, folder: Path, new: list[Path], is_partial: bool, spared: Collection[Path]) -> None:
        """`new` are the save's files. If it `is_partial`, as a head is, the weights that it lacks must stay."""
        self._folder = folder
        self._replaced = folders.present(folder, tuple(p.name for p in new if p.name in _ENTRIES))
        self._new_names = {path.name for path in new} | {path.name for path in spared if path.parent == folder}
        model = [path for path in new if path.name in MODEL_ENTRIES]
        adapter = [path for path in new if path.name in ADAPTER_ENTRIES]
        old_model = self._old(folders.present(folder, MODEL_ENTRIES))
        overwritten = [old for old in folders.present(folder, MODEL_ENTRIES) if old not in spared]
        self.replaces_model = bool(model) and (not is_partial or all(_covers(model, old) for old in overwritten))
        copies = [old for old in old_model if self.replaces_model and _agrees(model[0], old)]
        self._model = [old for old in old_model if self.replaces_model and old not in copies]
        self._adapter = self._old(folders.present(folder, ADAPTER_ENTRIES)) if adapter or self.replaces_model else []
        self._adapter = [old for old in self._adapter if not (adapter and _agrees(adapter[0], old))]
        self._has_adapter = not self._new_names.isdisjoint(ADAPTER_ENTRIES)
        self.detaches_adapter = bool(self._adapter) and not self._has_adapter
        named = self._old(_named_adapters(folder)) if self.detaches_adapter else []
        self._named = [place for place in named if not any(path.parent == place for path in spared)]

        # Stock overwrites a model of the same format, and deletes its shards.
        formats = {folders.format_of(path) for path in model}
        entries = [old for old in self._model if not (folders.is_index(old) and folders.format_of(old) in formats)]
        self._kept = {old for old in entries if not _covers(model, old)}
        formats |= {folders.format_of(old) for old in entries if folders.is_index(old) and old not in self._kept}
        shards = self._old(folders.shards_in(folder)) if self.replaces_model else []
        self._shards = [shard for shard in shards if folders.format_of(shard) not in map(folders.format_of, copies)]
        self._kept |= {shard for shard in self._shards if folders.format_of(shard) not in formats}
        self._kept |= {old for old in self._adapter if not _covers(adapter, old)}
        names = (ASIDE + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
        self._aside = next(folder / name for name in names if not (folder / name).exists())

    def _old(self, paths: list[Path]) -> list[Path]:
        return [path for path in paths if path.name not in self._new_names]

    def withdraw(self) -> None:
        """Before any new file is in place. From the first step on, the folder loads as the old model or not at all."""
        self._keep_configs()
        old = [*self._replaced, *self._model, *self._adapter]
        # An adapter's config without its weights stops the loader. Of each kind, the one that loads goes last.
        for name in (*reversed(ADAPTER_ENTRIES), *reversed(MODEL_ENTRIES)):
            if (path := self._folder / name) in old:
                disk.remove(path) if path in self._replaced else self._remove([path])
        self._remove_adapter_config()
        self.remove_the_rest()

    def remove_entry_points(self) -> None:
        """Once the new ones are in place, and before the new configs are. The one that loads goes last."""
        self._keep_configs()
        self._remove(reversed(self._model))
        if self._has_adapter:
            self._remove(self._adapter)
        self._remove_adapter_config()

    def remove_the_rest(self) -> None:
        self._remove(path for path in self._adapter + self._shards if path.exists() or path.is_symlink())
        for place in self._named:
            self.move_aside(sorted(place.iterdir()), "it belongs with the adapter that the new model replaces")
            place.rmdir()

    def move_aside(self, paths: Iterable[Path], why: str) -> None:
        for path in paths:
            target = self._aside / path.relative_to(self._folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            disk.move(path, target)
            logger.warning(f"moved {path} to {target.parent}: {why}")

    def _keep_configs(self) -> None:
        for config, weights in ((CONFIG, self._model), (ADAPTER_CONFIG, self._adapter)):
            if self._kept.intersection(weights) and self._old(folders.present(self._folder, (config,))):
                self._aside.mkdir(exist_ok=True)
                shutil.copy(self._folder / config, self._aside)

    def _remove_adapter_config(self) -> None:
        if self.replaces_model and not self._has_adapter:  # or the old adapter would be attached to the new weights
            self._remove(self._old(folders.present(self._folder, (ADAPTER_CONFIG,))))

    def _remove(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path in self._kept:
                self.move_aside([path], "it has other tensors than the new save")
            else:
                path.unlink(missing_ok=True)
                logger.info(f"removed {path}, which the new weights replace")


def side_files(folder: Path, staged: Path, outdated: Iterable[str]) -> list[Path]:
    """The files of an earlier tokenizer or processor, which would be read as the new model's."""
    old = side_names.found_in(folder, outdated)
    if (staged / side_names.TOKENIZER_CONFIG).exists():
        with contextlib.suppress(SaveError, OSError):
            ours = manifest.read(folder)  # any other may be the script's own, such as a processor's chat template
            extras = side_names.found_in(folder, side_names.TOKENIZER_EXTRAS)
            old += [path for path in extras if path in ours and manifest.digest(path) == ours[path]["crc32"]]
    return [path for path in sorted(set(old)) if not (staged / path.relative_to(folder)).exists()]


def _named_adapters(folder: Path) -> list[Path]:
    """PEFT puts nothing else in their subfolders. A checkpoint, or a save of its own, has at least a model card."""
    places = (config.parent for config in sorted(folder.glob(f"[!_]*/{ADAPTER_CONFIG}")))
    usual = {ADAPTER_CONFIG, *ADAPTER_ENTRIES}
    return [place for place in places if not place.is_symlink() and {path.name for path in place.iterdir()} <= usual]


def _agrees(new: Path, old: Path) -> bool:
    """Whether `old` has the same values in the other format, as when a script saves both, and hides none of `new`."""
    if folders.format_of(new) == folders.format_of(old):
        return False
    with contextlib.suppress(SaveError):
        ours, theirs = folders.read_weights(new), folders.read_weights(old)
        common = ours.keys() & theirs.keys()
        # safetensors loads first, and has one name for each tie.
        hides = folders.format_of(old) == ".safetensors" and {ours[name] for name in common} != set(ours.values())
        pairs = ((ours[name].read(), theirs[name].read()) for name in common)
        return bool(common) and not hides and all(first.to(second.dtype).equal(second) for first, second in pairs)
    return False


def _covers(entries: list[Path], old: Path) -> bool:
    """Whether the new entry point has a tensor for each that the old one has."""
    with contextlib.suppress(SaveError):
        return bool(entries) and folders.read_weights(old).keys() <= folders.read_weights(entries[0]).keys()
    return False
