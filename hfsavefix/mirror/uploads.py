"""One node's part in the upload of a checkpoint. It runs in a thread, and the nodes' threads never talk.

1. (each node) Remove the record of an earlier write. Write a receipt, so that a torn upload can be cleared away.
2. (each node) Upload its share. Write the receipt again, with each file's size and checksum.
3. (rank 0) Wait for all receipts. Write the record, with the checksums. Note in its receipt that it has.
"""

from __future__ import annotations

import threading
import time
from typing import Any, NamedTuple

from hfsavefix import background
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.checkpoint import UNFINISHED
from hfsavefix.checkpoints.record import Record
from hfsavefix.formats.checkpoints import RECORD
from hfsavefix.log import logger
from hfsavefix.mirror import copies
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.outgoing import Outgoing
from hfsavefix.mirror.shares import Shares
from hfsavefix.mirror.store import FILES_AT_ONCE, Store, StoreError
from hfsavefix.storage import manifest

PAUSE_SECONDS = 10.0  # between two attempts at a store that keeps failing
_POLL_SECONDS = 0.5


class CancelledError(Exception):
    """Another upload has taken this one's place."""


class Destination(NamedTuple):
    folder: str  # in the store
    attempt: str  # tells this upload's receipts from those of an earlier one


class Upload:
    def __init__(self, store: Store, destination: Destination, shares: Shares, rank: int, outgoing: Outgoing) -> None:
        self.store, self.destination, self.shares, self.rank, self.outgoing = (
            store,
            destination,
            shares,
            rank,
            outgoing,
        )
        self.failure: str | None = None  # of the last attempt
        self._sent: dict[str, tuple[int, str]] = {}  # each file's size and checksum
        self._copy = self.as_begun()
        self._has_begun = self._is_cancelled = self._is_awaited = False
        self._wake = threading.Event()

    def as_begun(self) -> Copy:
        """Describes the folder as it is until the commit."""
        return Copy(self.destination.folder, {self._receipt_of(0): 0}, problems=(UNFINISHED,))

    def cancel(self) -> None:
        self._is_cancelled = True
        self._wake.set()
        self.outgoing.release()

    def hurry(self) -> None:
        """Makes the next attempt begin now, and be the last."""
        self._is_awaited = True
        self._wake.set()

    def run(self) -> Copy:
        """Tries until it succeeds, and returns what rank 0 has committed. Raises if cancelled, or awaited in vain."""
        started = time.perf_counter()
        try:
            while not self._attempt(is_last=self._is_awaited):
                self._wake.wait(PAUSE_SECONDS)
        finally:
            self.outgoing.release()
        if self.rank == 0:
            size, seconds = sum(self._copy.sizes.values()), time.perf_counter() - started
            logger.info(f"uploaded {self.destination.folder} to {self.store}: {size} bytes, {seconds:.1f} s")
        return self._copy

    def _attempt(self, is_last: bool) -> bool:
        try:
            self._send_the_share()
            if self.rank == 0:
                self._commit()
        except StoreError as error:
            self._require_wanted()
            if is_last:
                raise
            if self.failure is None:
                logger.warning(
                    f"could not copy {self.destination.folder} to {self.store} ({error}). It will be tried again"
                )
            self.failure = str(error)
            return False
        self.failure = None
        return True

    def _require_wanted(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    def _at(self, name: str) -> str:
        return f"{self.destination.folder}/{name}"

    def _receipt_of(self, rank: int) -> str:
        return copies.receipt_name(self.shares.record["nonces"][-1], rank)

    def _write_receipt(self, **progress: object) -> None:
        content = {"files": list(self.outgoing.files), "attempt": self.destination.attempt, **progress}
        self.store.write(self._at(self._receipt_of(self.rank)), content)

    def _send_the_share(self) -> None:
        self._require_wanted()
        if not self._has_begun:
            self._write_receipt()
            self.store.remove(self._at(RECORD))
            self._has_begun = True
        left = self.outgoing.largest_first(self.outgoing.files.keys() - self._sent.keys())
        background.for_each(self._send, left, FILES_AT_ONCE)
        if self.rank != 0:
            self._write_receipt(sent=self._sent)

    def _send(self, name: str) -> None:
        self._require_wanted()
        file = self.outgoing.files[name]
        before, checksum = file.stat(), manifest.digest(file)
        self.store.put(file, self._at(name))
        is_unchanged = file.stat().st_mtime_ns == before.st_mtime_ns  # a callback may still be writing its own
        self._sent[name] = before.st_size, checksum if is_unchanged else ""

    def _commit(self) -> None:
        sent: dict[str, Any] = dict(self._sent)
        for rank in self.shares.by_rank.keys() - {0}:
            sent.update(self._sent_by(rank))
        if missing := self.shares.record["files"].keys() - sent.keys():
            raise FileNotFoundError(f"{min(missing)} was deleted before it could be uploaded")
        copies.delete(self.store, self.destination.folder, spared={*sent, *map(self._receipt_of, self.shares.by_rank)})
        self._require_wanted()
        record = {
            **self.shares.record,
            "files": {name: sent[name][0] for name in self.shares.record["files"]},
            "checksums": {name: checksum for name, (_, checksum) in sent.items() if checksum},
        }
        self.store.write(self._at(RECORD), record)
        self._write_receipt(committed=True)  # so that a record which goes missing is not taken for a torn upload
        sizes = {self._receipt_of(0): 0, **{name: size for name, (size, _) in sent.items()}}
        self._copy = Copy(self.destination.folder, sizes, records.from_json(Record, record))

    def _sent_by(self, rank: int) -> dict[str, Any]:
        name = self._receipt_of(rank)
        while True:
            is_there = name in self.store.contents(self.destination.folder).sizes
            receipt = (self.store.read(self._at(name)) if is_there else None) or {}
            if receipt.get("attempt") == self.destination.attempt and "sent" in receipt:
                return receipt["sent"]
            time.sleep(_POLL_SECONDS)
            self._require_wanted()
