"""Brings a checkpoint from the mirror to each disk of the job. The nodes that share a disk share the work.

Each disk gets every file: DeepSpeed wants to see those of all ranks, and FSDP may read any.
"""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from pathlib import Path

from hfsavefix.checkpoints import interruptions, replacing
from hfsavefix.checkpoints import record as records
from hfsavefix.formats.checkpoints import STATE
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.store import Store
from hfsavefix.ranks import disks as all_disks
from hfsavefix.ranks.disks import Disks
from hfsavefix.ranks.session import Session


def find_disks(scratch: Path, leads: bool, session: Session) -> Disks:
    """Collective. The first rank of each node leaves an empty file as its sign."""
    leaders, name = session.step("place", leads or None, lambda offers: (sorted(offers), records.new_id()))
    place = scratch / name
    if leads:
        place.mkdir(parents=True, exist_ok=True)
        (place / str(session.rank)).touch()
    disks = all_disks.find(session, leaders, lambda rank: (place / str(rank)).exists())
    if session.rank in disks.firsts:
        shutil.rmtree(place, ignore_errors=True)
        with contextlib.suppress(OSError):  # scripts refuse an `output_dir` that is not empty
            scratch.rmdir()
    return disks


def fetch(store: Store, copy: Copy, folder: Path, disks: Disks, session: Session) -> bool:
    """Collective. Of the same write, a disk keeps what it has. Returns whether this rank's disk lacked anything."""
    assert copy.record
    sharing, nonce, files = disks.sharing_with(session.rank), copy.record.nonces[-1], copy.files
    is_first = session.rank in disks.firsts
    own = records.read(folder) if sharing and not interruptions.is_interrupted(folder) else None
    nonces = own.nonces if own and own.nonces[-1:] == [nonce] else []
    names = [name for name in sorted(files) if sharing and not (nonces and _has(folder / name, files[name]))]
    session.wait(f"listed {copy.name}")
    if is_first and not nonces:
        marker = replacing.begin(folder, copy.record.run, replacing.TRAINERS, nonce, copy.record.finite)
        nonces = marker.nonces if marker else [nonce]
    session.wait(f"marked {copy.name}")
    # With the state there, a checkpoint that has a marker would pass for one that stock has finished.
    for number, name in enumerate(names):
        if name != STATE and sharing[number % len(sharing)] == session.rank:
            store.get(f"{copy.folder}/{name}", folder / name, files[name])
    session.wait(f"fetched {copy.name}")
    if is_first and STATE in names:
        store.get(f"{copy.folder}/{STATE}", folder / STATE, files[STATE])
    if is_first and (names or own is None or own.disks):
        replacing.finish(folder, dataclasses.replace(copy.record, nonces=nonces, disks={}), replacing.TRAINERS)
    session.wait(f"recorded {copy.name}")
    return bool(names)


def _has(file: Path, size: int) -> bool:
    return file.is_file() and (file.stat().st_size == size or file.suffix == ".json")
