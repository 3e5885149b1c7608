"""The checkpoints in a mirror. Each node lists what it uploads in a receipt, and the record comes last of all."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from hfsavefix import background
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.checkpoint import UNFINISHED, Checkpoint
from hfsavefix.checkpoints.record import Record
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import MARKER, RECORD, STATE, Damage, Problem
from hfsavefix.mirror.store import FILES_AT_ONCE, Store, partial_name, within

_FOLDER = re.compile(r"checkpoint-\d+(\.again-[0-9a-f]+)?")
_RECEIPT = re.compile(r"_uploaded-[0-9a-f]+-\d+\.json")


def receipt_name(nonce: str, rank: int) -> str:
    return f"_uploaded-{nonce}-{rank}.json"


@dataclasses.dataclass(frozen=True)
class Copy:
    """One folder of the mirror that is named as a checkpoint. Someone else may have put it there."""

    folder: str  # from the top of the store
    sizes: dict[str, int]  # of all that it holds
    record: Record | None = None
    problems: tuple[Problem, ...] = ()

    @property
    def name(self) -> str:
        """Returns the name of the checkpoint on a disk."""
        return self.folder.rpartition("/")[2].partition(".")[0]

    @property
    def step(self) -> int:
        return int(self.name.partition("-")[2])

    @property
    def is_ours(self) -> bool:
        return any(map(_RECEIPT.fullmatch, self.sizes))

    @property
    def is_finished(self) -> bool:
        return UNFINISHED not in self.problems

    @property
    def nonce(self) -> str:
        """Returns the id of the write that it is a copy of, or nothing without a record."""
        return self.record.nonces[-1] if self.record else ""

    @property
    def files(self) -> dict[str, int]:
        """Returns the sizes of the checkpoint's own files."""
        return {name: size for name, size in self.sizes.items() if is_mirrored(name)}

    def as_checkpoint(self, local_folder: Path) -> Checkpoint:
        """Describes it as if it had been fetched into this folder."""
        run, is_finite = (self.record.run, self.record.finite) if self.record else (None, True)
        return Checkpoint(local_folder / self.name, self.step, run, self.is_finished, is_finite, lambda: self.problems)


def is_mirrored(name: str) -> bool:
    """Returns whether this file of a checkpoint is copied. Hub pushes skip the same. The record travels by itself."""
    parts = PurePosixPath(name).parts
    is_plain = bool(parts) and parts[0] != "/" and ".." not in parts
    return is_plain and name not in (RECORD, MARKER) and not name.startswith("_") and not name.endswith(".part")


def read(store: Store, folder: str) -> Copy:
    copy = Copy(folder, store.sizes(folder))
    if RECORD in copy.sizes:
        content = store.read(f"{folder}/{RECORD}")
        record = None if content is None else records.parsed(content, Path(folder))
        if record is None or not record.nonces:
            return dataclasses.replace(copy, problems=(Problem(f"has an unreadable {RECORD}", Damage.LOST),))
        return dataclasses.replace(copy, record=record, problems=_problems(copy.sizes, record))
    if any((store.read(f"{folder}/{name}") or {}).get("committed") for name in _receipts(copy.sizes)):
        return dataclasses.replace(copy, problems=tuple(checkpoints.missing([RECORD])))
    is_stocks = not copy.is_ours and STATE in copy.sizes and MARKER not in copy.sizes
    return copy if is_stocks else dataclasses.replace(copy, problems=(UNFINISHED,))


def _problems(sizes: dict[str, int], record: Record) -> tuple[Problem, ...]:
    """People edit JSON files, so the size of those does not count."""
    present = record.files.keys() & sizes.keys()
    resized = [n for n in present if sizes[n] != record.files[n] and not (n.endswith(".json") and sizes[n])]
    problems = tuple(checkpoints.missing(record.files.keys() - present))
    return (checkpoints.truncated(resized), *problems) if resized else problems


def read_all(store: Store, prefix: str, folders: Iterable[str]) -> list[Copy]:
    """Reads those of the `folders` below `prefix` that are named as checkpoints."""
    found: list[Copy] = []
    named = [within(prefix, folder) for folder in folders if _FOLDER.fullmatch(folder)]
    background.for_each(lambda folder: found.append(read(store, folder)), named, FILES_AT_ONCE)
    return sorted((copy for copy in found if copy.sizes), key=lambda copy: (copy.step, copy.folder))


def latest_of_each(copies: Iterable[Copy]) -> dict[str, Copy]:
    """Returns, by name, the finished copy of each checkpoint that a resume would take, if a step has several."""

    def order(copy: Copy) -> tuple[object, ...]:
        write = (copy.record.run.start, len(copy.record.nonces)) if copy.record else (0, 0)
        return not copy.problems, write, -len(copy.folder)

    return {copy.name: copy for copy in sorted(copies, key=order) if copy.is_finished}


def delete(store: Store, folder: str, spared: Collection[str] = ()) -> None:
    """Deletes the record and what the receipts list, and so nothing that someone else has put there."""
    sizes = store.sizes(folder)
    receipts = [name for name in _receipts(sizes) if name not in spared]
    listings = {name: (store.read(f"{folder}/{name}") or {}).get("files", []) for name in receipts}
    if receipts and RECORD in sizes:
        for receipt, files in listings.items():  # so that what a kill leaves of it counts as torn, and is cleared away
            store.write(f"{folder}/{receipt}", {"files": files})
        store.remove(f"{folder}/{RECORD}")
    for receipt, files in listings.items():
        listed = set(files) - set(spared)
        present = [each for name in listed for each in (name, partial_name(name)) if each in sizes]
        background.for_each(lambda name: store.remove(f"{folder}/{name}"), present, FILES_AT_ONCE)
        store.remove(f"{folder}/{receipt}")


def _receipts(names: Iterable[str]) -> list[str]:
    return sorted(filter(_RECEIPT.fullmatch, names))
