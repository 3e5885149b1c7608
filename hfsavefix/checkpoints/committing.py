"""The steps of a checkpoint, Trainer's or accelerate's.

1. (one rank on each disk) Put the marker, and move an earlier write of this folder aside.
2. (all ranks) Upstream writes.
3. (each node) Sync its own files. All meet.
4. (one rank on each disk) Write the record. Remove the marker, and what was moved aside.

Only then may the caller rotate or push.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from hfsavefix import bugs
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints import replacing
from hfsavefix.checkpoints.record import Marker, Record, Run
from hfsavefix.checkpoints.replacing import FileSet
from hfsavefix.errors import SaveError, describe
from hfsavefix.formats import checkpoints
from hfsavefix.ranks import disks
from hfsavefix.ranks.session import RanksMissingError, Session
from hfsavefix.storage import disk
from hfsavefix.storage.versions import Versions

_RANK_IN_NAME = re.compile(r"(?:rng_state_|_rng_|random_states_|__|rank_?)(\d+)")


@dataclasses.dataclass(frozen=True)
class Write:
    """One checkpoint that is about to be written."""

    folder: Path
    file_set: FileSet
    leads_its_node: bool  # each node may have its own disk
    run: Callable[[], Run]  # called on rank 0, before anything is written; it caches its answer
    facts: Callable[[], Record]  # called on rank 0 afterwards: all of the record but its run and its files
    has_nan: Callable[[], bool]  # in this rank's part of the weights


@contextlib.contextmanager
def meeting(session: Session, call: str, folder: Path) -> Iterator[None]:
    """Holds a meeting in which a rank that fails raises its own error, as on stock. The others raise `SaveError`."""
    own_failure = None
    try:
        with session.meeting(call, folder):
            try:
                yield
            except Exception as error:
                own_failure = error
                raise SaveError(describe(error)) from error  # even a failed save_model is news to the other ranks
    except SaveError as error:
        failure = own_failure or error
    else:
        return
    raise SaveError(f"{folder}: {failure}.") if isinstance(failure, RanksMissingError) else failure


@contextlib.contextmanager
def protected(write: Write, session: Session, may_mark_late: bool = False) -> Iterator[Callable[[], None]]:
    """Collective, inside a meeting. Surrounds upstream's write. If that fails on any rank, the marker stays.

    An override may expect to make the folder itself. With `may_mark_late`, a new one is therefore marked only when the
    yielded function is called, on all ranks. Until then it has no state, which shows that it is not finished.
    """
    begun: list[_Begun] = []

    def begin(is_new: bool) -> None:
        with _or_as_on_stock(write.folder):
            begun.append(_begin(write, session, is_new))

    def is_new_everywhere(exists: Collection[int]) -> bool:
        write.run()  # which looks at what the run's folder holds, so before this one is there
        return not exists

    waits = may_mark_late and session.step("new", write.folder.exists() or None, is_new_everywhere)
    if not waits:
        begin(is_new=False)

    def mark_late() -> None:
        if waits and not begun:
            begin(is_new=True)

    yield mark_late
    for each in begun:
        with _or_as_on_stock(write.folder):
            _commit(write, session, each)


@contextlib.contextmanager
def _or_as_on_stock(folder: Path) -> Iterator[None]:
    """After a bug of ours, the checkpoint has no marker and no record, and so is judged by its files."""
    with bugs.survived():
        try:
            yield
        except Exception as error:
            if bugs.is_survivable(error):
                (folder / checkpoints.MARKER).unlink(missing_ok=True)
                (folder / checkpoints.RECORD).unlink(missing_ok=True)
            raise


class _Begun(NamedTuple):
    run: Run
    is_finite: bool
    leaders: list[int]  # the first rank of each node
    markers: list[Marker]  # the one that this rank has put, if any
    before: Versions  # the files that were there, if it has


def _begin(write: Write, session: Session, is_new: bool) -> _Begun:
    folder, file_set, markers = write.folder, write.file_set, list[Marker]()
    is_finite = session.step("finite", write.has_nan() or None, lambda failed: not failed)

    def begin(run: Run, nonce: str) -> None:
        if marker := replacing.begin(folder, run, file_set, nonce, is_finite, is_new):
            markers.append(marker)

    def begin_on_rank_0(leaders: Collection[int]) -> tuple[list[int], dict, str]:
        run, nonce = write.run(), records.new_id()
        begin(run, nonce)
        return sorted(leaders), dataclasses.asdict(run), nonce

    leaders, run, nonce = session.step("begun", write.leads_its_node or None, begin_on_rank_0)

    def sees_marker_of(rank: int) -> bool:
        return rank == 0 and nonce in (records.read_marker(folder) or Marker()).nonces

    if session.rank in disks.find(session, leaders, sees_marker_of).firsts[1:]:
        begin(Run(**run), nonce)
    before = records.files_in(folder) if markers and not is_new else {}
    session.wait("marked")
    return _Begun(Run(**run), is_finite, leaders, markers, before)


def _commit(write: Write, session: Session, begun: _Begun) -> None:
    folder, file_set, (run, is_finite, leaders, markers, before) = write.folder, write.file_set, begun
    for marker in markers:
        replacing.note_the_end(folder, marker)
    session.wait("written")
    if session.rank in leaders:
        end = next((rank for rank in leaders if rank > session.rank), session.size)
        _sync(folder, None if markers or session.rank == 0 else range(session.rank, end))

    made: list[Record] = []

    def describe_on_rank_0(disks: dict[int, tuple[dict[str, int], list[str]]]) -> dict | None:
        files = {name: size for sizes, _ in disks.values() for name, size in sizes.items()}
        spare = sorted({name for _, names in disks.values() for name in names})
        parts = {str(rank): sorted(sizes) for rank, (sizes, _) in disks.items()} if len(disks) > 1 else {}
        facts = dataclasses.replace(write.facts(), run=run, finite=is_finite)
        own = disks[0][0] if 0 in disks else {}
        tails = records.tails(
            folder, [*filter(checkpoints.is_written_last, own), *sorted(own, key=own.__getitem__)[-1:]]
        )
        made.append(dataclasses.replace(facts, files=files, tails=tails, spare_files=spare, disks=parts))
        return dataclasses.asdict(made[0]) if parts else None  # on a shared disk no other rank needs it

    if len(leaders) > 1:
        session.wait("synced")  # a shared disk may show a file's size only then
    told = session.step("listed", replacing.written(folder, before, file_set) if markers else None, describe_on_rank_0)
    for marker in markers:
        record = dataclasses.replace(made[0] if made else records.from_json(Record, told), nonces=marker.nonces)
        # An override may have written somewhere else.
        replacing.finish(folder, record if any(map(checkpoints.is_written_last, record.files)) else None, file_set)
    if told:
        session.wait("recorded")


@contextlib.contextmanager
def marked(folder: Path, file_set: FileSet) -> Iterator[None]:
    """Surrounds the write of a rank that cannot know whether others write too. It leaves no record."""
    folder.mkdir(parents=True, exist_ok=True)
    before = None if (folder / checkpoints.MARKER).exists() else records.files_in(folder)
    if can_mark := replacing.can_delete(folder):
        records.write_marker(folder, Marker(last=file_set.last, tails=records.tails(folder, [file_set.last])))
        (folder / checkpoints.RECORD).unlink(missing_ok=True)
    try:
        yield
    except Exception:
        if can_mark and before and records.files_in(folder) == before:  # as when a hook refuses to save
            (folder / checkpoints.MARKER).unlink(missing_ok=True)
        raise
    _sync(folder, None)
    if can_mark:
        replacing.finish(folder, None, file_set)


def _sync(folder: Path, ranks: range | None) -> None:
    """Syncs all of it, or the files that are named after these ranks: each host can flush only its own writes."""
    for path in (*folder.rglob("*"), folder, folder.parent):
        rank = _RANK_IN_NAME.search(path.name)
        is_own = ranks is None or (rank is not None and int(rank[1]) in ranks)
        if is_own and checkpoints.PREVIOUS not in path.parts and (path.is_file() or path.is_dir()):
            with contextlib.suppress(FileNotFoundError):
                disk.sync(path)
