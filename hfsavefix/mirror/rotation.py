"""Deletes from the mirror what this run has uploaded and rotated away locally, once a newer checkpoint is there."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from hfsavefix.checkpoints import choosing
from hfsavefix.checkpoints.checkpoint import Checkpoint
from hfsavefix.mirror import copies
from hfsavefix.mirror.copies import Copy


class Rotation(NamedTuple):
    """What the run's own rotation has done by now."""

    run_id: str
    on_disk: Collection[str]  # the names of the local checkpoints
    never_on_disk: Collection[
        str
    ]  # those that an earlier start has left in the mirror, if an override decides on them
    limit: int | None  # `save_total_limit`
    best: str | None


def to_delete(held: Collection[Copy], rotation: Rotation) -> list[Copy]:
    latest = copies.latest_of_each(held)
    complete = {name: copy for name, copy in latest.items() if not copy.problems}
    in_order = choosing.last_first(copy.as_checkpoint(Path()) for copy in complete.values())[0]
    if not in_order:
        return []
    kept = {*rotation.on_disk, *rotation.never_on_disk, *_within_the_limit(in_order, rotation)}

    def is_obsolete(copy: Copy) -> bool:
        if not copy.is_finished:  # one of a later step may be another job's, and still under way
            return copy.step <= in_order[0].step
        if copy.record is None or copy.record.run.id != rotation.run_id:
            return False
        is_replaced = copy.name in complete and complete[copy.name] is not copy
        return is_replaced or (bool(rotation.limit) and copy.name not in kept)

    return [copy for copy in held if copy.is_ours and is_obsolete(copy)]


def _within_the_limit(last_first: list[Checkpoint], rotation: Rotation) -> set[str]:
    """Counts as Trainer does, since a new machine's disk has not got the earlier ones. The best is never alone."""
    finite = [each for each in last_first if each.is_finite]
    kept = {
        each.path.name
        for each in last_first
        if each in (last_first[0], *finite[:1]) or each.path.name == rotation.best
    }
    others = [each.path.name for each in last_first if each.path.name not in kept]
    return kept.union(others[: max((rotation.limit or 0) - len(kept), 0)])
