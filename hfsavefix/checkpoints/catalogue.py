"""Lists, orders and judges the checkpoints of a folder, for all who choose one. It changes nothing."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.record import Marker, Record, Run
from hfsavefix.errors import SaveError, some
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.formats.checkpoints import MARKER, PREVIOUS, STATE, Damage, Lack
from hfsavefix.storage import manifest

# In PREVIOUS: it holds the whole earlier write, and what lies around it is newer. The file may list other code's
# files, which belong to that write for as long as they are unchanged.
ALL_MOVED = ".all-moved"
UNFINISHED = Lack(f"the end of its save ({MARKER} is still there)", Damage.TORN)


@dataclass(frozen=True)
class Entry:
    path: Path
    step: int
    run: Run | None  # None if it has neither a record nor a marker of ours
    is_finished: bool  # no write of it is under way, or the one before can be put back
    is_finite: bool = True  # no trained weight is NaN

    @property
    def run_id(self) -> str:
        return self.run.id if self.run else ""

    @property
    def start(self) -> int:
        return self.run.start if self.run else 0

    @property
    def contents(self) -> Path:
        """Where the finished write's files are, until they are put back."""
        is_aside = self.is_finished and (self.path / PREVIOUS / ALL_MOVED).exists() and is_interrupted(self.path)
        return self.path / PREVIOUS if is_aside else self.path


class Judgement(NamedTuple):
    resumable: bool
    checkpoint: Path | None  # the one that a resume would use
    step: int | None
    passed_over: dict[Path, str]  # each with the reason, which completes "it ..."; also what `checkpoint` lacks


def is_interrupted(folder: Path) -> bool:
    """Whether its marker counts. A copy may have kept one that the record has since outlived."""
    marker = records.read_marker(folder)
    if marker is None:
        return False
    record = records.read(folder)
    is_outlived = record is not None and set(marker.nonces) <= set(record.nonces)
    return not (is_outlived or _was_rewritten_by_stock(folder, marker))


def _was_rewritten_by_stock(folder: Path, marker: Marker) -> bool:
    """A run without hfsavefix knows nothing of the marker, and may have written the checkpoint to its end since."""
    is_half_moved = (folder / PREVIOUS).is_dir() and not (folder / PREVIOUS / ALL_MOVED).exists()
    if not marker.last or marker.last in marker.kept or "/" in marker.last or is_half_moved:
        return False
    has_another_end = records.tails(folder, [marker.last]) not in ({}, marker.tails)
    return has_another_end and not checkpoints.lacks_by_its_files(folder, None)


def is_overwritten(folder: Path) -> bool:
    """By a run without hfsavefix, so that the files which only hfsavefix writes are left over from another run."""
    return records.is_outdated(folder) or ((folder / MARKER).exists() and records.read(folder) is None)


def can_be_put_back(folder: Path) -> bool:
    """Whether an interrupted write has left all of the one before."""
    try:
        others = json.loads(folders.read_bytes(folder / PREVIOUS / ALL_MOVED) or "{}")
    except FileNotFoundError:
        return (folder / PREVIOUS).is_dir()
    except (SaveError, OSError, ValueError):
        return False
    now = records.files_in(folder)
    return isinstance(others, dict) and all(list(now.get(name, ())) == version for name, version in others.items())


def entry(path: Path) -> Entry:
    marker, is_torn = records.read_marker(path), is_interrupted(path)
    has_previous = is_torn and can_be_put_back(path)
    record = (records.read(path / PREVIOUS) if has_previous else None) or records.read(path)
    step = checkpoints.step_in_name(path)
    step = (checkpoints.step_of(path) or 0) if step is None else step
    if is_torn and not has_previous:
        return Entry(path, step, marker.run if marker and marker.nonces else None, False)
    is_finished = any(path.glob("[!_]*"))  # an empty folder's writer died before it could put the marker in
    return Entry(path, step, record.run if record else None, is_finished, (record or marker or Marker()).finite)


def entries(run: Path, pattern: str = "checkpoint[-_]*") -> list[Entry]:
    return [entry(path) for path in checkpoints.newest_first(run, pattern)]


def model_in(folder: Path) -> str:
    """Tells one save in the folder itself from another."""
    return manifest.digest(folder / manifest.MANIFEST) if (folder / manifest.MANIFEST).is_file() else ""


def next_run(folder: Path, resumed: Entry | None) -> Run:
    """Describes a run that starts, or goes on from `resumed`, in this folder."""
    held = [*entries(folder), *filter(None, [resumed])]
    return Run(
        id=resumed.run_id if resumed else records.new_id(),
        start=max((each.start for each in held), default=0) + 1,
        recorded_up_to=max((each.step for each in held if each.run), default=-1),
        unrecorded_up_to=max((each.step for each in held if not each.run), default=-1),
        earlier_model=model_in(folder),
    )


def last_first(held: Iterable[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Returns the checkpoints that a resume may take, the last first, and those of runs that another has replaced.

    A later start comes before the checkpoints that it found in the folder. It says nothing of one with a higher step
    than any that it found, which stock has written since, or which was copied in. There the step decides, as on stock.
    """
    held = sorted(held, key=lambda each: each.step, reverse=True)
    runs = {each.run for each in held if each.run}
    newest, earlier = list[Entry](), list[Entry]()
    for each in held:
        (earlier if any(_was_found_by(run, each) for run in runs) else newest).append(each)
    ids = {each.run_id for each in newest}
    earlier.sort(key=lambda each: each.start, reverse=True)
    fallbacks = [each for each in earlier if each.run_id in ids]
    return newest + fallbacks, [each for each in earlier if each.run_id not in ids]


def _was_found_by(run: Run, checkpoint: Entry) -> bool:
    highest = run.recorded_up_to if checkpoint.run else run.unrecorded_up_to
    return checkpoint.start < run.start and checkpoint.step <= highest


def of_the_latest_run(held: Iterable[Entry]) -> tuple[list[Entry], list[Entry]]:
    """As `last_first`, but checkpoints with NaN weights come after all others."""
    own, others = last_first(held)
    return sorted(own, key=lambda each: not each.is_finite), others


def lacks(checkpoint: Path, rank: int | None = None, ranks: int = 0) -> list[Lack]:
    """Empty if it can resume exactly. Given a `rank` of so many `ranks`, only what that one reads is asked for."""
    if not checkpoint.is_dir():
        return [Lack("its folder", Damage.UNLOADABLE)]
    try:
        found = entry(checkpoint)
        if not found.is_finished:
            return [UNFINISHED]
        if (record := records.read(found.contents)) is None or not record.files:
            return checkpoints.lacks_by_its_files(found.contents, rank)
        each_disk = ([*_lacks(found.contents, record, names)] for names in record.files_of(rank, ranks))
        return min(each_disk, key=len)
    except OSError as error:
        return [Lack(f"files that can be read ({error})", Damage.LOST)]


def _lacks(folder: Path, record: Record, names: list[str]) -> Iterator[Lack]:
    present = {name for name in names if (folder / name).is_file()}
    if cut := [name for name in present if checkpoints.is_cut_short(folder / name, record.files[name])]:
        yield Lack(f"the end of {some(cut)}", Damage.TORN)
    absent = set(names) - present
    # The weights may have been split into shards, or converted to the other format.
    if absent and folders.entry_point(folder) and not any(checkpoints.absent_weights(folder)):
        absent = {name for name in absent if "/" in name or not folders.is_any_weight_file(Path(name))}
    yield from checkpoints.missing(absent)


def describe(found: list[Lack]) -> str:
    return f"lacks {'; '.join(lack.what for lack in found[:4])}"


def reasons(
    chosen: Entry | None, own: list[Entry], others: list[Entry], lacking: dict[Path, list[Lack]]
) -> dict[Path, str]:
    """Why each checkpoint that stock might have taken in place of `chosen` was passed over."""
    rivals = [each for each in own + others if chosen is None or each.step > chosen.step or lacking.get(each.path)]

    def why(each: Entry) -> str:
        if lacking.get(each.path):
            return describe(lacking[each.path])
        if each in others:
            return "is from an earlier run"
        return "is from before the run was last resumed" if each.is_finite else "holds NaN weights"

    return {each.path: why(each) for each in rivals}


def judge(path: Path) -> Judgement | None:
    """Of a checkpoint, or of every checkpoint in a run's or a project's folder. None if `path` is none of these."""
    try:
        held = [entry(path)] if checkpoints.is_checkpoint(path) else entries(checkpoints.run_folder(path))
    except SaveError as error:
        return Judgement(False, None, None, {path: f"cannot be judged: {str(error).rstrip('.')}"})
    if not held:
        return None
    own, others = last_first(held)
    lacking: dict[Path, list[Lack]] = {}
    chosen = None
    for each in own:
        lacking[each.path] = lacks(each.path)
        if checkpoints.worst(lacking[each.path]) <= Damage.LOST:
            chosen = each
            break
    passed_over = reasons(chosen, own, others, lacking)
    if chosen is None or checkpoints.worst(lacking[chosen.path]) == Damage.LOST:
        return Judgement(False, None, None, passed_over)
    if not chosen.is_finite:
        passed_over.setdefault(chosen.path, "holds NaN weights")
    return Judgement(True, chosen.path, checkpoints.step_of(chosen.contents) or chosen.step, passed_over)


def best_of(checkpoint: Path) -> str | None:
    """The name of the best checkpoint of its run so far. The path that Trainer recorded is stale after a move."""
    with contextlib.suppress(SaveError, OSError):
        best = folders.read_json(entry(checkpoint).contents / STATE).get("best_model_checkpoint")
        return Path(best).name if isinstance(best, str) else None
    return None
