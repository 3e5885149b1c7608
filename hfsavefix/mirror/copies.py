"""The checkpoints in a mirror. Each node lists what it uploads in a receipt, and the record comes last of all."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path, PurePosixPath

from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.checkpoint import Checkpoint
from hfsavefix.checkpoints.record import Record
from hfsavefix.formats.checkpoints import MARKER, RECORD
from hfsavefix.mirror.store import Store, partial_name

_FOLDER = re.compile(r"(checkpoint-\d+)(\.again-[0-9a-f]+)?")
_RECEIPT = re.compile(r"_uploaded-[0-9a-f]+-\d+\.json")


def receipt_name(nonce: str, rank: int) -> str:
    return f"_uploaded-{nonce}-{rank}.json"


def name_for_a_second_write(name: str, nonce: str) -> str:
    """The first may be the only complete checkpoint there, so it stays until this one is."""
    return f"{name}.again-{nonce}"


@dataclasses.dataclass(frozen=True)
class Copy:
    folder: str  # relative to the mirror
    name: str  # of the checkpoint
    sizes: dict[str, int]  # of all that the folder holds
    record: Record | None

    @property
    def step(self) -> int:
        return int(self.name.partition("-")[2])

    @property
    def receipts(self) -> list[str]:
        return sorted(filter(_RECEIPT.fullmatch, self.sizes))

    @property
    def files(self) -> dict[str, int]:
        """The checkpoint's own."""
        return {name: size for name, size in self.sizes.items() if is_mirrored(name)}

    @property
    def is_complete(self) -> bool:
        """People edit JSON files, so their size does not count."""
        return self.record is not None and all(
            self.sizes.get(name) == size or (name.endswith(".json") and self.sizes.get(name))
            for name, size in self.record.files.items()
        )

    @property
    def order(self) -> tuple[int, ...]:
        assert self.record
        return self.record.run.start, self.record.step, len(self.record.nonces), len(self.folder)

    def checkpoint(self, local_folder: Path) -> Checkpoint:
        assert self.record
        return Checkpoint(local_folder / self.name, self.record.step, self.record.run, True, self.record.finite)


def is_mirrored(name: str) -> bool:
    """Of a file in a checkpoint. Hub pushes skip the same. The record travels by itself."""
    parts = PurePosixPath(name).parts
    is_plain = bool(parts) and parts[0] != "/" and ".." not in parts
    return is_plain and name not in (RECORD, MARKER) and not name.startswith("_") and not name.endswith(".part")


def read(store: Store, folder: str, sizes: dict[str, int] | None = None) -> Copy:
    sizes = store.sizes(folder) if sizes is None else sizes
    record = records.parsed(store.read(f"{folder}/{RECORD}"), Path(folder)) if RECORD in sizes else None
    name = folder.rpartition("/")[2].partition(".")[0]
    return Copy(folder, name, sizes, record if record and record.nonces else None)


def listed(store: Store, prefix: str) -> list[Copy]:
    """`prefix` is empty, or ends with a slash."""
    by_folder: dict[str, dict[str, int]] = {}
    for path, size in store.sizes(prefix.rstrip("/")).items():
        folder, _, name = path.partition("/")
        if name and _FOLDER.fullmatch(folder):
            by_folder.setdefault(prefix + folder, {})[name] = size
    return [read(store, folder, sizes) for folder, sizes in by_folder.items()]


def complete(copies: list[Copy]) -> dict[str, Copy]:
    """By the checkpoint's name, the latest last."""
    ordered = sorted((copy for copy in copies if copy.is_complete), key=lambda copy: copy.order)
    return dict(sorted({copy.name: copy for copy in ordered}.items(), key=lambda item: item[1].order))


def delete(store: Store, copy: Copy, receipts: list[str], spared: frozenset[str] = frozenset()) -> None:
    """What these receipts list, and so nothing that someone else has put there."""
    for receipt in receipts:
        for name in set(store.read(f"{copy.folder}/{receipt}").get("files", ())) - spared:
            for each in filter(copy.sizes.__contains__, (name, partial_name(name))):
                store.remove(f"{copy.folder}/{each}")
        store.remove(f"{copy.folder}/{receipt}")
