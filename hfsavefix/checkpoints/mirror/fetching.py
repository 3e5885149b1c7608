"""Brings a checkpoint from the mirror to each disk of the job. The nodes that share a disk share the work."""

from __future__ import annotations

import dataclasses
import re
import shutil
from pathlib import Path

from hfsavefix.checkpoints import catalogue, replacing
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.mirror.copies import Copy
from hfsavefix.checkpoints.mirror.store import Store
from hfsavefix.checkpoints.record import Record
from hfsavefix.formats.checkpoints import STATE
from hfsavefix.ranks.session import Session

_OF_ONE_RANK = re.compile(r"zero_pp_rank_(\d+)_mp_rank_00_optim_states")  # the bulk, which only that rank reads


@dataclasses.dataclass(frozen=True)
class Disks:
    """Who shares which. A leader is the first rank of a node."""

    leaders: list[list[int]]  # by disk
    size: int

    def sharing_with(self, rank: int) -> list[int]:
        """Empty unless this rank is a leader."""
        return next((leaders for leaders in self.leaders if rank in leaders), [])

    def ranks_on(self, disk: list[int]) -> set[int]:
        starts = sorted(leader for leaders in self.leaders for leader in leaders)
        nodes = dict(zip(starts, [*starts[1:], self.size]))
        return {rank for leader in disk for rank in range(leader, nodes[leader])}


def find_disks(scratch: Path, leads: bool, session: Session) -> Disks:
    """Collective. Each leader leaves a file, and says whose it sees."""
    place = scratch / session.tell("place", records.new_id(), 0)
    if leads:
        place.mkdir(parents=True, exist_ok=True)
        (place / str(session.rank)).touch()
    session.wait("signed")
    first_seen = min(int(path.name) for path in place.iterdir()) if leads else None

    def grouped(firsts: dict[int, int]) -> list[list[int]]:
        return [[rank for rank in firsts if firsts[rank] == first] for first in sorted(set(firsts.values()))]

    disks = Disks(session.step("seen", first_seen, grouped), session.size)
    if disks.sharing_with(session.rank)[:1] == [session.rank]:
        shutil.rmtree(place, ignore_errors=True)
    return disks


def fetch(store: Store, copy: Copy, folder: Path, disks: Disks, backend: str, session: Session) -> bool:
    """Collective. Of the same write, a disk keeps what it has. Returns whether this rank has fetched anything."""
    assert copy.record
    sharing, nonce = disks.sharing_with(session.rank), copy.record.nonces[-1]
    is_first, is_same_shape = (
        sharing[:1] == [session.rank],
        (copy.record.ranks, copy.record.backend) == (session.size, backend),
    )
    needed = {disk[0]: _needed(copy, disks.ranks_on(disk) if is_same_shape else None) for disk in disks.leaders}
    own = records.read(folder) if sharing and not catalogue.is_interrupted(folder) else None
    nonces = own.nonces if own and own.nonces[-1:] == [nonce] else None
    names = [n for n in needed[sharing[0]] if not (nonces and _has(folder / n, copy.files[n]))] if sharing else []
    session.wait(f"listed {copy.name}")
    if is_first and nonces is None:
        marker = replacing.begin(folder, copy.record.run, replacing.TRAINERS, nonce)
        nonces = marker.nonces if marker else [nonce]
    session.wait(f"marked {copy.name}")
    # With the state there, a checkpoint that has a marker would pass for one that stock has finished.
    for name in (
        [name for name in names if name != STATE][sharing.index(session.rank) :: len(sharing)] if names else ()
    ):
        store.get(f"{copy.folder}/{name}", folder / name, copy.files[name])
    session.wait(f"fetched {copy.name}")
    if is_first and STATE in names:
        store.get(f"{copy.folder}/{STATE}", folder / STATE, copy.files[STATE])
    if is_first and names:
        replacing.finish(folder, _as_it_lies(copy.record, nonces or [], needed, disks), replacing.TRAINERS)
    session.wait(f"recorded {copy.name}")
    return bool(names)


def _needed(copy: Copy, ranks: set[int] | None) -> list[str]:
    owners = {name: _OF_ONE_RANK.search(name) for name in sorted(copy.files)}
    return [name for name, owner in owners.items() if ranks is None or owner is None or int(owner[1]) in ranks]


def _has(file: Path, size: int) -> bool:
    return file.is_file() and (file.stat().st_size == size or file.suffix == ".json")


def _as_it_lies(record: Record, nonces: list[str], needed: dict[int, list[str]], disks: Disks) -> Record:
    parts = {str(rank): sorted(record.files.keys() & set(needed[disk[0]])) for disk in disks.leaders for rank in disk}
    is_partial = any(len(names) < len(record.files) for names in parts.values())
    return dataclasses.replace(record, nonces=nonces, disks=parts if is_partial else {})
