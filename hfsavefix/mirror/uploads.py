"""What goes to the mirror: one node's share of a checkpoint, or a save. Each can be run again after a failure."""

from __future__ import annotations

import shutil
import threading
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from hfsavefix.checkpoints import record as records
from hfsavefix.formats import folder as folders
from hfsavefix.formats import shadows
from hfsavefix.formats.checkpoints import RECORD
from hfsavefix.log import logger
from hfsavefix.mirror import copies, rotation
from hfsavefix.mirror.rotation import Rotation
from hfsavefix.mirror.store import Store
from hfsavefix.storage import aside, disk
from hfsavefix.storage.manifest import MANIFEST

_POLL_SECONDS = 0.5
_ENTRIES = (*folders.MODEL_ENTRIES, *folders.ADAPTER_ENTRIES)


class CancelledError(Exception):
    """A newer upload has taken this one's place."""


class Target(NamedTuple):
    store: Store
    folder: str  # in the store
    scratch: Path  # for hard links, on the disk of the files


class Upload:
    """Hard links keep its files from rotation, and from the next save. Without links it reads them in place."""

    def __init__(self, source: Path, names: list[str], target: Target) -> None:
        self.source, self.store, self.folder = source, target.store, target.folder
        self.cancelled, self._sent, self._links = threading.Event(), set[str](), target.scratch / records.new_id()
        self._links.mkdir(parents=True)
        self.files: dict[str, Path] = {}
        for number, name in enumerate(names):
            link = self._links / str(number)
            self.files[name] = link if disk.link((source / name).resolve(), link) else source / name

    def run(self) -> None:
        raise NotImplementedError

    def _at(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name

    def _send(self, names: list[str]) -> None:
        for name in (name for name in names if name not in self._sent):
            if self.cancelled.is_set():
                raise CancelledError
            self.store.put(self.files[name], self._at(name))
            self._sent.add(name)

    def release(self) -> None:
        shutil.rmtree(self._links, ignore_errors=True)


class Commit(NamedTuple):
    """Rank 0's part of a checkpoint's upload."""

    record: dict[str, Any]
    uploaders: list[int]
    rotation: Rotation | None


class CheckpointUpload(Upload):
    def __init__(
        self, source: Path, names: list[str], target: Target, nonce: str, rank: int, commit: Commit | None
    ) -> None:
        super().__init__(source, names, target)
        self.nonce, self.rank, self.commit, self._is_there = nonce, rank, commit, False

    def run(self) -> None:
        if not self._is_there:
            receipt = self._at(copies.receipt_name(self.nonce, self.rank))
            if self.files.keys() - self._sent:
                self.store.remove(self._at(RECORD))  # of an earlier write, whose files are about to change
                self.store.write(receipt, {"files": list(self.files), "done": False})
                self._send(list(self.files))
            self.store.write(receipt, {"files": list(self.files), "done": True})
            if self.commit:
                self._commit(self.commit)
            self._is_there = True
        if self.commit and self.commit.rotation:
            rotation.rotate(self.store, self.commit.rotation, self.nonce)

    def _commit(self, commit: Commit) -> None:
        wanted = [copies.receipt_name(self.nonce, rank) for rank in commit.uploaders]
        while True:
            copy = copies.read(self.store, self.folder)
            receipts = [self.store.read(self._at(name)) if name in copy.sizes else {} for name in wanted]
            if all(receipt.get("done") for receipt in receipts):
                break
            if self.cancelled.wait(_POLL_SECONDS):
                raise CancelledError
        files = frozenset(name for receipt in receipts for name in receipt["files"])
        copies.delete(self.store, copy, sorted(set(copy.receipts) - set(wanted)), spared=files)
        self.store.write(self._at(RECORD), commit.record)


class SaveUpload(Upload):
    """The files that one save has written. Until its entry point is there, no mix of old and new weights loads."""

    def run(self) -> None:
        entries = [name for name in self.files if PurePosixPath(name).name in _ENTRIES]
        manifests = [name for name in self.files if PurePosixPath(name).name == MANIFEST]
        held = self.store.sizes(self.folder) if entries else {}
        for index in (name for name in entries if folders.is_index(Path(name)) and name not in self._sent):
            self.store.remove(self._at(index))
        self._send([*(name for name in self.files if name not in (*entries, *manifests)), *entries])
        ours = set(self.store.read(self._at(MANIFEST)).get("files", ())) if MANIFEST in held else set()
        replaced = {*shadows.preferred_to(self.files), *(name for name in ours if folders.is_weight_file(Path(name)))}
        for name in sorted(replaced & held.keys() - self.files.keys()):
            if (self.source / name).exists():  # the save has left it
                continue
            if name not in ours:
                self.store.copy(self._at(name), self._at(f"{aside.NAME}/{name}"))
                logger.warning(f"moved {name} to {aside.NAME} in the mirror: it would have loaded instead")
            self.store.remove(self._at(name))
        self._send(manifests)
