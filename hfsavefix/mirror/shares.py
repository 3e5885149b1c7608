"""Which disk uploads which file of a checkpoint: the first that has it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from hfsavefix.checkpoints import interruptions
from hfsavefix.checkpoints import record as records
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.mirror import copies
from hfsavefix.ranks.session import Session


class Shares(NamedTuple):
    record: dict[str, Any]
    by_rank: dict[int, list[str]]  # rank 0 is always there, since it commits


def of(checkpoint: Path, is_first_on_its_disk: bool, session: Session) -> Shares | None:
    """Collective. None unless it has a record, and the disks together have all that this lists."""
    offer = _on_this_disk(checkpoint) if is_first_on_its_disk else None
    decided = session.step(f"shares of {checkpoint.name}", offer, _shared_out)
    return None if decided is None else Shares(decided[0], dict(decided[1]))


def _on_this_disk(checkpoint: Path) -> tuple[dict[str, Any], list[str]] | None:
    record = None if interruptions.is_interrupted(checkpoint) else records.read(checkpoint)
    if record is None:
        return None
    names = (path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*") if path.is_file())
    whole = [
        name
        for name in sorted(filter(copies.is_mirrored, names))
        if name not in record.files or not checkpoints.is_truncated(checkpoint / name, record.files[name])
    ]
    return folders.read_json(checkpoint / checkpoints.RECORD), whole


def _shared_out(offers: dict[int, Any]) -> tuple[dict[str, Any], list[tuple[int, list[str]]]] | None:
    if not offers:
        return None
    record, given, by_rank = offers[min(offers)][0], set[str](), {0: list[str]()}
    for rank, (its_record, names) in sorted(offers.items()):
        if its_record["nonces"][-1:] == record["nonces"][-1:]:  # else that disk has another write
            by_rank[rank] = [name for name in names if name not in given]
            given.update(names)
    return (record, list(by_rank.items())) if given >= record["files"].keys() else None
