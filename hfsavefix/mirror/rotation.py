"""Deletes a mirror's old checkpoints, once a newer one is complete. A new machine's disk cannot say which to keep."""

from __future__ import annotations

from typing import NamedTuple

from hfsavefix.formats.checkpoints import RECORD
from hfsavefix.mirror import copies
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.store import Store


class Rotation(NamedTuple):
    prefix: str  # of the run's folder in the mirror
    limit: int | None  # `save_total_limit`
    best: str | None


def rotate(store: Store, rotation: Rotation, nonce: str) -> None:
    """`nonce` is that of the checkpoint that has just been uploaded."""
    held = copies.listed(store, rotation.prefix)
    complete = copies.complete(held)
    newest = next((copy for copy in complete.values() if copy.record and copy.record.nonces[-1] == nonce), None)
    if newest is None:
        return
    kept = [complete[name] for name in {newest.name, *_kept(list(complete.values())[::-1], rotation)}]
    for copy in held:
        # A torn one of a later step may be under way on another node.
        if copy.receipts and copy not in kept and (copy.is_complete or copy.step < newest.step):
            _delete(store, copy)
    for copy in kept:
        if copy.receipts and copy.folder != rotation.prefix + copy.name:
            _rename(store, copy, rotation.prefix + copy.name)


def _kept(latest_first: list[Copy], rotation: Rotation) -> set[str]:
    """As Trainer has it: the limit counts the best one, but that is never the only one."""
    finite = [copy for copy in latest_first if copy.record and copy.record.finite]
    kept = {
        copy.name for copy in latest_first if copy in (*latest_first[:1], *finite[:1]) or copy.name == rotation.best
    }
    others = [copy.name for copy in latest_first if copy.name not in kept]
    limit = rotation.limit or 0
    return kept.union(others[: max(limit - len(kept), 0)] if limit > 0 else others)


def _delete(store: Store, copy: Copy) -> None:
    store.remove(f"{copy.folder}/{RECORD}")
    copies.delete(store, copy, copy.receipts)


def _rename(store: Store, copy: Copy, folder: str) -> None:
    """A second write takes the plain name, within the store."""
    store.remove(f"{folder}/{RECORD}")
    for name in (*copy.receipts, *copy.files, RECORD):
        store.copy(f"{copy.folder}/{name}", f"{folder}/{name}")
    _delete(store, copy)
