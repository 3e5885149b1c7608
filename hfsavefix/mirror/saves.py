"""Copies what this process writes in an `output_dir` outside its checkpoints, whoever's code writes it.

Where weights are replaced, their entry point is removed first and uploaded last. So the folder loads as the old model,
as the new one, or not at all.
"""

from __future__ import annotations

import fnmatch
import os
import tempfile
import threading
import time
from concurrent.futures import Future
from pathlib import Path, PurePosixPath

from hfsavefix import background
from hfsavefix.background import Worker
from hfsavefix.errors import describe
from hfsavefix.formats import checkpoints, side_names
from hfsavefix.formats import folder as folders
from hfsavefix.log import logger
from hfsavefix.mirror.outgoing import Outgoing
from hfsavefix.mirror.store import FILES_AT_ONCE, Store, within
from hfsavefix.storage import aside, versions
from hfsavefix.storage.manifest import MANIFEST
from hfsavefix.storage.versions import Versions

_LEFT_OUT = (".*", "*.log", "*.log.*", "*.out", "*.err", "wandb", "__pycache__", "tmp-checkpoint-*")
_OURS = ("_*hfsavefix*", "_rescue-step-*", "_part-of-*")
# The loader reads these with a model, so an earlier save's must not stay beside a new one.
_LOADED_WITH_A_MODEL = (
    *(folders.CONFIG, folders.ADAPTER_CONFIG, "generation_config.json", "modules.json", MANIFEST),
    *side_names.TOKENIZER,
    *side_names.PROCESSOR,
)


class Saves:
    """Those of one `output_dir`. The uploads run in order, on a thread of their own."""

    def __init__(self, store: Store, output_dir: Path, prefix: str, since: float) -> None:
        """The files that were there before the time `since` are someone else's, until they change."""
        self.store, self.output_dir, self.prefix = store, output_dir, prefix
        self._worker = Worker()
        self._latest: Future[None] | None = None
        self._lock = threading.RLock()  # a signal handler may save
        self._seen: Versions = {}
        self._submitted: Versions = {}
        self._uploaded: set[str] = set()
        self._known = self._older_than(since)  # each file that needs no upload as it is

    def _older_than(self, since: float) -> Versions:
        """Goes by the disk's own clock. `output_dir` was not known when the process began, so nothing looked then."""
        if not self.output_dir.is_dir():
            return {}
        with tempfile.TemporaryFile(dir=self.output_dir) as probe:
            began = os.fstat(probe.fileno()).st_ctime - (time.time() - since)
        found = self._files()
        return {name: found[name] for name in found if _changed_at(self.output_dir / name) < began}

    def _files(self) -> Versions:
        paths: list[Path] = []
        for parent, children, names in os.walk(self.output_dir):
            children[:] = [n for n in children if _is_mirrored(n) and not is_a_checkpoint(Path(parent, n))]
            paths += (Path(parent, name) for name in names if _is_mirrored(name))
        return versions.of(self.output_dir, paths)

    def send(self, only_if_settled: bool = False) -> None:
        """Begins to upload all that has changed, which includes what an earlier call has failed to.

        With `only_if_settled`, it does so only for a change that it has seen at the last look too, and only once.
        """
        with self._lock:
            before, self._seen = self._seen, self._files()
            if only_if_settled and (self._seen != before or self._seen == self._submitted):
                return
            self._submitted = self._seen
            if names := self._to_send(self._seen):
                outgoing = Outgoing(self.output_dir, names, self.output_dir)
                self._latest = self._worker.submit(self._upload, self._seen, outgoing)

    def wait(self) -> str | None:
        """Waits for the latest upload, and returns why it has failed, if it has."""
        latest, self._latest = self._latest, None
        error = latest.exception() if latest else None
        return None if error is None else describe(error)

    def _to_send(self, now: Versions) -> set[str]:
        changed = set(versions.changed(self._known, now))
        replaced = _folders_with_weights(changed)
        # The mirror must get the whole of a new model, also the files that the save has left as they were.
        rest = {name for name in now if _folder_of(name) in replaced and _is_part_of_a_model(name)}
        return changed | {name for name in rest if name not in self._uploaded or _is_an_entry_point(name)}

    def _upload(self, now: Versions, outgoing: Outgoing) -> None:
        started = time.perf_counter()
        try:
            names = self._to_send(now) & outgoing.files.keys()  # an earlier upload may have ended since
            size = sum(outgoing.files[name].stat().st_size for name in names)
            for folder in _folders_with_weights(names):
                self._withdraw(folder, now, outgoing)
            entries = sorted(filter(_is_an_entry_point, names), key=lambda name: (-name.count("/"), _preference(name)))
            manifests = [name for name in names if PurePosixPath(name).name == MANIFEST]

            def put(name: str) -> None:
                self.store.put(outgoing.files[name], within(self.prefix, name))

            background.for_each(put, outgoing.largest_first(names - {*entries, *manifests}), FILES_AT_ONCE)
            for name in (*entries, *manifests):
                put(name)
        except Exception as error:
            logger.warning(f"could not copy the files of {self.output_dir} to {self.store} ({describe(error)})")
            raise
        finally:
            outgoing.release()
        self._uploaded = self._uploaded | names
        self._known = {**self._known, **{name: now[name] for name in names}}
        if names:
            seconds = time.perf_counter() - started
            what = f"{len(names)} files of {self.output_dir}"
            logger.info(f"uploaded {what} to {self.store}: {size} bytes, {seconds:.1f} s")

    def _withdraw(self, folder: str, now: Versions, outgoing: Outgoing) -> None:
        """Removes the entry points of the mirror's model in this folder, and what the disk no longer has."""
        place = within(self.prefix, folder)
        there = self.store.contents(place)
        sizes = dict(there.sizes)
        for child in set(there.folders) & {"additional_chat_templates"}:
            sizes.update({f"{child}/{name}": size for name, size in self.store.sizes(within(place, child)).items()})
        listed = (self.store.read(within(place, MANIFEST)) or {}).get("files", ()) if MANIFEST in sizes else ()
        ours = {MANIFEST, *listed, *(name for name in sizes if within(folder, name) in self._uploaded)}
        gone = [n for n in sizes if within(folder, n) not in now and (n in ours or _is_part_of_a_model(n))]
        if not any(within(folder, name) in now for name in folders.MODEL_ENTRIES):  # it may be the new adapter's base
            gone = [name for name in gone if not _is_of_a_full_model(name)]
        replaced = [name for name in sizes if name in gone or within(folder, name) in now]
        entries = sorted(filter(_is_an_entry_point, replaced), key=_preference, reverse=True)
        for name in dict.fromkeys([*entries, *sorted(gone, key=lambda name: name == MANIFEST)]):
            if name in gone and name not in ours:
                self._copy_aside(place, name, sizes[name], outgoing.links / "aside")
            self.store.remove(within(place, name))

    def _copy_aside(self, place: str, name: str, size: int, scratch: Path) -> None:
        """Goes through the disk, since not every driver waits for a copy within its store to end."""
        self.store.get(within(place, name), scratch, size)
        self.store.put(scratch, within(place, f"{aside.NAME}/{name}"))
        logger.warning(
            f"moved {name} to {within(place, aside.NAME)} in the mirror: it would be loaded with the new model"
        )


def is_a_checkpoint(folder: Path) -> bool:
    """Returns False for a model that a script has saved under such a name."""
    signs = (checkpoints.RECORD, checkpoints.MARKER, checkpoints.STATE, "scheduler.pt", "random_states_0.pkl")
    return checkpoints.step_in_name(folder) is not None and any((folder / name).exists() for name in signs)


def _changed_at(file: Path) -> float:
    """Returns the time of its last change here, which a copy cannot set back."""
    try:
        return file.lstat().st_ctime
    except FileNotFoundError:
        return 0


def _is_mirrored(name: str) -> bool:
    return not any(fnmatch.fnmatchcase(name, pattern) for pattern in (*_LEFT_OUT, *_OURS))


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def _folders_with_weights(names: set[str]) -> set[str]:
    return {_folder_of(name) for name in names if folders.is_weight_file(Path(name))}


def _is_an_entry_point(name: str) -> bool:
    return PurePosixPath(name).name in (*folders.MODEL_ENTRIES, *folders.ADAPTER_ENTRIES)


def _is_part_of_a_model(name: str) -> bool:
    return folders.is_weight_file(Path(name)) or any(map(PurePosixPath(name).match, _LOADED_WITH_A_MODEL))


def _is_of_a_full_model(name: str) -> bool:
    return name == folders.CONFIG or (folders.is_weight_file(Path(name)) and name not in folders.ADAPTER_ENTRIES)


def _preference(entry_point: str) -> int:
    """Returns 0 for the one that loads. It is the last to go and the first to come, so no other ever loads instead."""
    return (*folders.ADAPTER_ENTRIES, *folders.MODEL_ENTRIES).index(PurePosixPath(entry_point).name)
