"""Finds which nodes share a disk. No shared disk is assumed, and only a file that another node sees proves one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from hfsavefix.ranks.session import Session


@dataclasses.dataclass(frozen=True)
class Disks:
    """For each disk, the ranks that stand for the nodes which have it, lowest first."""

    groups: Sequence[Sequence[int]]

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def firsts(self) -> list[int]:
        """Returns one rank for each disk."""
        return [group[0] for group in self.groups]

    def sharing_with(self, rank: int) -> Sequence[int]:
        """Returns the group of this rank's disk. It is empty if the rank does not stand for its node."""
        return next((group for group in self.groups if rank in group), [])


def find(session: Session, candidates: Sequence[int], sees_sign_of: Callable[[int], bool]) -> Disks:
    """Collective. Each of the `candidates` has left a sign on its disk, and now looks for those of the others."""
    if len(candidates) < 2:
        return Disks([[rank] for rank in candidates])
    session.wait("signs left")
    first_seen = None
    if session.rank in candidates:
        first_seen = next(rank for rank in sorted(candidates) if rank == session.rank or sees_sign_of(rank))
    return Disks(session.step("signs seen", first_seen, _grouped))


def _grouped(first_seen: dict[int, int]) -> list[list[int]]:
    groups: dict[int, list[int]] = {}
    for rank, first in sorted(first_seen.items()):
        groups.setdefault(first, []).append(rank)
    return list(groups.values())
