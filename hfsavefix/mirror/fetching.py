"""Brings a checkpoint from the mirror to each disk of the job. The nodes that share a disk share the work.

Each disk gets every file: DeepSpeed wants to see those of all ranks, and FSDP may read any. A file appears only once
its checksum is right, and the folder has a marker until all are there. So the next start keeps what has come.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path

from hfsavefix import background
from hfsavefix.checkpoints import interruptions, replacing
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.record import Marker, Run
from hfsavefix.errors import some
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import STATE, Damage, Problem
from hfsavefix.log import logger
from hfsavefix.mirror.copies import Copy
from hfsavefix.mirror.store import FILES_AT_ONCE, Store, within
from hfsavefix.ranks.disks import Disks
from hfsavefix.ranks.session import Session
from hfsavefix.storage import aside, disk, manifest

_STOCKS = "0"  # stands for the id of a write that has none


def fetch(store: Store, copy: Copy, folder: Path, disks: Disks, session: Session) -> Problem | None:
    """Collective. Returns what is wrong with the copy, if its files show something that its listing has not."""
    sharing, is_first, key = disks.sharing_with(session.rank), session.rank in disks.firsts, copy.folder
    if is_first:
        _make_room(copy, folder)
    session.wait(f"marked {key}")
    wanted = [name for name in sorted(copy.files) if sharing and not _has(folder / name, copy.files[name])]
    session.wait(f"listed {key}")
    # With the state there, a checkpoint that has a marker would pass for one that stock has finished.
    own = [name for number, name in enumerate(wanted) if sharing[number % len(sharing)] == session.rank]
    wrong = download(store, copy, [name for name in own if name != STATE], folder)
    wrong = session.step(f"fetched {key}", wrong or None, _all_of)
    if not wrong:
        last = download(store, copy, [STATE], folder) if is_first and STATE in wanted else []
        wrong = session.step(f"fetched the state of {key}", last or None, _all_of)
    if wrong:
        return Problem(f"has a wrong checksum for {some(wrong)}", Damage.TORN)
    if is_first and (wanted or records.read_marker(folder) or (copy.record and copy.record.disks)):
        _finish(copy, folder)
    if wanted and session.rank == 0:
        logger.info(f"fetched {copy.name} from {store}")
    session.wait(f"recorded {key}")
    return None


def download(store: Store, copy: Copy, names: Iterable[str], folder: Path) -> list[str]:
    """Downloads these files, several at once. Returns those that are not right."""
    wrong = []

    def get(name: str) -> None:
        if not store.get(
            within(copy.folder, name), folder / name, copy.sizes[name], functools.partial(is_right, name)
        ):
            wrong.append(name)

    def is_right(name: str, file: Path) -> bool:
        checksum = copy.record.checksums.get(name) if copy.record else None
        if checksum is None or manifest.digest(file) == checksum:
            return True
        is_edited = name.endswith(".json") and store.read(f"{copy.folder}/{name}") is not None
        if is_edited:
            logger.warning(f"{copy.folder}/{name} has been edited in the mirror, and is taken as it is")
        return is_edited

    background.for_each(get, sorted(names, key=lambda name: -copy.sizes[name]), FILES_AT_ONCE)
    return wrong


def _make_room(copy: Copy, folder: Path) -> None:
    """Marks the folder, unless it holds the same write. Whatever else is there is moved aside."""
    nonce = copy.nonce or _STOCKS
    replacing.put_back(folder, replacing.TRAINERS)
    record, marker = records.read(folder), records.read_marker(folder)
    if interruptions.is_interrupted(folder):
        if marker and marker.nonces == [nonce] and marker.fetched:
            return
    elif record and record.nonces[-1:] == [nonce]:
        return
    if folder.is_dir() and any(folder.iterdir()):
        target = aside.free_folder_in(folder.parent) / folder.name
        for file in sorted(filter(Path.is_file, folder.rglob("*")), key=lambda file: file.name != STATE):
            (target / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            disk.move(file, target / file.relative_to(folder))
        logger.warning(f"moved {folder} to {target}: the mirror has another write of that step")
    folder.mkdir(parents=True, exist_ok=True)
    if replacing.can_delete(folder):
        run = copy.record.run if copy.record else Run()
        records.write_marker(folder, Marker(run, [nonce], last=STATE, fetched=True))


def _finish(copy: Copy, folder: Path) -> None:
    """Gives the folder its record, which says that this disk has every file. One that it has may know more."""
    record = records.read(folder) or copy.record
    replacing.finish(folder, record and dataclasses.replace(record, disks={}, checksums={}), replacing.TRAINERS)


def _has(file: Path, size: int) -> bool:
    """A file that is whole stays, even if it has been edited."""
    return file.is_file() and not checkpoints.is_truncated(file, size)


def _all_of(offers: dict[int, list[str]]) -> list[str]:
    return sorted({name for names in offers.values() for name in names})
