"""Which node uploads which file of a checkpoint. The nodes that share a disk share its files."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any, NamedTuple

from hfsavefix.checkpoints import interruptions
from hfsavefix.checkpoints import record as records
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.mirror import copies
from hfsavefix.ranks.disks import Disks
from hfsavefix.ranks.session import Session
from hfsavefix.storage import versions


class Shares(NamedTuple):
    record: dict[str, Any]
    by_rank: dict[int, list[str]]  # rank 0 is always there, since it commits


def of(checkpoint: Path, disks: Disks, session: Session) -> Shares | None:
    """Collective. Returns None unless it has a record, and the disks together have all that this lists."""
    offer = _on_this_disk(checkpoint) if session.rank in disks.firsts else None
    decided = session.step(f"shares of {checkpoint.name}", offer, lambda offers: _shared_out(offers, disks))
    return None if decided is None else Shares(decided[0], dict(decided[1]))


def _on_this_disk(checkpoint: Path) -> tuple[dict[str, Any], dict[str, int]] | None:
    record = None if interruptions.is_interrupted(checkpoint) else records.read(checkpoint)
    if record is None:
        return None
    whole = {
        name: version.size
        for name, version in versions.of(checkpoint, checkpoint.rglob("*")).items()
        if copies.is_mirrored(name)
        and not (name in record.files and checkpoints.is_truncated(checkpoint / name, record.files[name]))
    }
    return folders.read_json(checkpoint / checkpoints.RECORD), whole


def _shared_out(offers: dict[int, Any], disks: Disks) -> tuple[dict[str, Any], list[tuple[int, list[str]]]] | None:
    if not offers:
        return None
    record, given = offers[min(offers)][0], set[str]()
    by_rank: dict[int, list[str]] = {0: []}
    loads: collections.Counter[int] = collections.Counter()
    for first, (its_record, sizes) in sorted(offers.items()):
        if its_record["nonces"][-1:] != record["nonces"][-1:]:  # that disk has another write
            continue
        for name in sorted(sizes.keys() - given, key=lambda name: (-sizes[name], name)):
            rank = min(disks.sharing_with(first), key=loads.__getitem__)
            by_rank.setdefault(rank, []).append(name)
            loads[rank] += sizes[name]
        given.update(sizes)
    return (record, list(by_rank.items())) if given >= record["files"].keys() else None
