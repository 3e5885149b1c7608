"""The marker of a checkpoint under way, and the record of a finished one. See docs/file-formats.md."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import sys
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats.checkpoints import MARKER, RECORD
from hfsavefix.storage import disk, manifest, versions
from hfsavefix.storage.versions import Versions

FORMAT_VERSION = 1
_NOTICE = "This checkpoint is being written, or its run died. Do not resume from it.\n"
_TAIL_BYTES = 2**16
T = TypeVar("T")


def new_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Run:
    """One start of a run, and what its folder held then. That orders checkpoints without file times."""

    id: str = ""  # a resume inherits it, and a checkpoint without a record has the empty one
    start: int = 0  # higher than that of every checkpoint that the folder held
    recorded_up_to: int = sys.maxsize  # the highest step among those of them with a record
    unrecorded_up_to: int = -1  # and among those without
    earlier_model: str = ""  # the CRC-32 of the manifest of the model that was saved in the folder
    named: str = ""  # under `auto_resume`: the checkpoint that the script passed to `train()`


@dataclass(frozen=True)
class Record:
    run: Run = field(default_factory=Run)
    nonces: list[str] = field(default_factory=list)  # of each marker that this folder has had, the latest last
    step: int = 0
    backend: str = ""
    ranks: int = 1
    batch_size: int = 0  # on each rank; 0 if unknown
    states_batch_size: int = 0  # as in trainer_state.json, where a resume keeps the old one; 0 if unknown
    accumulation: int = 1
    global_batch: int = 0  # the rows of one step, over all ranks, by the arguments; 0 if unknown
    loaders_global_batch: int = 0  # the same by the data loader, which a script may have made itself
    optimizer: str = ""  # the name of its class
    parameters: list[list[str | None]] = field(default_factory=list)  # the optimizer's, by group and position
    finite: bool = True  # no trained weight is NaN
    experiment: dict[str, Any] = field(default_factory=dict)  # see `experiment.py`; empty if unknown
    output_dir: str = ""  # as the script has spelled it
    is_first: bool = False  # of its run, which has trained nothing that an earlier checkpoint holds
    outcome: dict[str, Any] = field(default_factory=dict)  # what `train()` returned after it; see `outcome.py`
    ended_at: int = 0  # the step at which the run finished or, under `auto_resume`, stopped early
    files: dict[str, int] = field(default_factory=dict)  # the size of each that a resume needs
    tails: dict[str, str] = field(default_factory=dict)  # of the largest, and of the state. See `is_outdated`
    checksums: dict[str, str] = field(default_factory=dict)  # in a mirror: the CRC-32 of each file
    spare_files: list[str] = field(default_factory=list)  # the other weights and configs that upstream wrote
    disks: dict[str, list[str]] = field(default_factory=dict)  # if there are several: by first rank, the files on each

    def files_of(self, rank: int | None, ranks: int = 0) -> list[list[str]]:
        """Returns the sets of files of which a folder must hold one, to serve this rank or else any."""
        if not self.disks or rank is None:
            return list(self.disks.values()) or [list(self.files)]
        if ranks not in (0, self.ranks):  # any node may then need any file, but for a rank's random numbers
            return [[name for name in self.files if "rng_" not in name]]
        return [self.disks[max((first for first in self.disks if int(first) <= rank), key=int)]]


@dataclass(frozen=True)
class Marker:
    """What the marker file says. transformers' own, and that of release 0.2, say none of this."""

    run: Run = field(default_factory=Run)
    nonces: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # files that were there already, and are not upstream's
    last: str = ""  # the file that upstream writes last
    tails: dict[str, str] = field(default_factory=dict)  # of that file, once upstream has written it
    finite: bool = True  # a kill just after upstream's last write leaves no record to say so
    fetched: bool = False  # it is coming from a mirror, so each file that is there is whole


def model_in(folder: Path) -> str:
    """Returns a checksum that tells one save in the run's own folder from another."""
    return manifest.digest(folder / manifest.MANIFEST) if (folder / manifest.MANIFEST).is_file() else ""


def files_in(folder: Path) -> Versions:
    """Returns the versions of a checkpoint's files and of those one level down, but for the marker and the record."""
    paths = (*folder.glob("[!_]*"), *folder.glob("[!_]*/*"))
    return versions.of(folder, (path for path in paths if path.name not in (MARKER, RECORD)))


def tails(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Returns a checksum of the end of each file. The end of a torch file lists checksums of all the rest."""
    found = {}
    for name in names:
        with contextlib.suppress(OSError), open(folder / name, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, 0))
            found[name] = f"{zlib.crc32(file.read(_TAIL_BYTES)):08x}"
    return found


def from_json(kind: type[T], values: object) -> T:
    """An absent field gets its default. Raises ValueError if a field has another type than its default."""
    defaults = kind()
    if not isinstance(values, dict):
        raise ValueError(f"{kind.__name__} is not an object")
    known = {each.name: values[each.name] for each in fields(defaults) if each.name in values}  # type: ignore[arg-type]
    if "run" in known:
        known["run"] = from_json(Run, known["run"])
    if values.get("began_unrecorded"):  # how earlier releases stored the empty id
        known["id"] = ""
    if wrong := [name for name, value in known.items() if type(value) is not type(getattr(defaults, name))]:
        raise ValueError(f"{wrong[0]} has another type")
    return kind(**known)


def read(folder: Path) -> Record | None:
    """Returns None if the record is absent, unreadable or outdated. The checkpoint's files then have to tell."""
    record = _read(folder)
    return None if record is None or _is_outdated(folder, record) else record


def is_outdated(folder: Path) -> bool:
    """Returns whether stock has written the checkpoint again. An edit by hand changes only one file."""
    record = _read(folder)
    return record is not None and _is_outdated(folder, record)


def _is_outdated(folder: Path, record: Record) -> bool:
    now = tails(folder, record.tails)
    return len(now) > 1 and all(tail != record.tails[name] for name, tail in now.items())


def _read(folder: Path) -> Record | None:
    try:
        values = folders.read_json(folder / RECORD)
    except (SaveError, OSError):
        return None
    return parsed(values, folder)


def parsed(values: dict, folder: Path) -> Record | None:
    """Returns None for a damaged record, and raises for one of a later version."""
    version = values.get("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise SaveError(
            f"{folder / RECORD} has format version {version}, and this hfsavefix reads up to {FORMAT_VERSION}. "
            "Upgrade hfsavefix, or delete that file to have the checkpoint judged by its other files."
        )
    with contextlib.suppress(SaveError, LookupError, ValueError, TypeError):
        record = from_json(Record, values)
        for name in (*record.files, *record.spare_files, *record.tails):
            folders.inside(folder, name, folder / RECORD)
        is_consistent = all(
            int(rank) >= 0 and set(names) <= record.files.keys() for rank, names in record.disks.items()
        )
        if is_consistent and (not record.disks or "0" in record.disks):
            return record
    return None


def as_json(record: Record) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **asdict(record)}


def write(folder: Path, record: Record) -> None:
    _replace(folder / RECORD, folders.json_bytes(as_json(record)))


def read_marker(folder: Path) -> Marker | None:
    if not (folder / MARKER).exists():
        return None
    with contextlib.suppress(SaveError, OSError, LookupError, ValueError):
        return from_json(Marker, json.loads(folders.read_bytes(folder / MARKER).partition(b"\n")[2]))
    return Marker()


def write_marker(folder: Path, marker: Marker) -> None:
    _replace(folder / MARKER, (_NOTICE + json.dumps(asdict(marker)) + "\n").encode())


def _replace(path: Path, content: bytes) -> None:
    temporary = path.with_name(f"_{path.name}-{os.getpid()}-{new_id()}")
    disk.write_synced(temporary, content)
    disk.move(temporary, path)
    disk.sync(path.parent)
