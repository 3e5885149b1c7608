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
from hfsavefix.formats.checkpoints import MARKER, PREVIOUS, STATE, Lack
from hfsavefix.storage import manifest

# In PREVIOUS: it holds the whole earlier write, and what lies around it is newer. The file may list other code's
# files, which belong to that write for as long as they are unchanged.
ALL_MOVED = ".all-moved"
UNFINISHED = Lack(f"the end of its save ({MARKER} is still there)", True)


class AmbiguousError(SaveError):
    """The folder holds two runs, and nothing shows which is the later."""


@dataclass(frozen=True)
class Entry:
    path: Path
    step: int
    run: Run | None  # None if it has neither a record nor a marker of ours
    is_finished: bool  # no write of it is under way, or the one before can be put back
    is_finite: bool = True

    @property
    def contents(self) -> Path:
        """Where the finished write's files are, until they are put back."""
        is_aside = self.is_finished and (self.path / PREVIOUS / ALL_MOVED).exists() and is_interrupted(self.path)
        return self.path / PREVIOUS if is_aside else self.path


class Judgement(NamedTuple):
    resumable: bool
    checkpoint: Path | None  # the one that a resume would use
    step: int | None
    passed_over: dict[Path, str]  # each with the reason, which completes "it ..."


def is_interrupted(folder: Path) -> bool:
    """Whether its marker counts. A copy may have kept one that the record has since outlived."""
    marker = records.read_marker(folder)
    if marker is None:
        return False
    record = records.read(folder)
    is_outlived = record is not None and set(marker.nonces) <= set(record.nonces)
    return not (is_outlived or _is_stocks_by_now(folder, marker))


def _is_stocks_by_now(folder: Path, marker: Marker) -> bool:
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
    now = records.versions(folder)
    return isinstance(others, dict) and all(now.get(name) == version for name, version in others.items())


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
    """For a run that starts, or goes on from `resumed`, in this folder."""
    held = [*entries(folder), *filter(None, [resumed])]
    runs, own = [each.run for each in held if each.run], resumed and resumed.run
    run_id = own.id if own else records.new_id()
    return Run(
        run_id,
        max((run.start for run in runs), default=0) + 1,
        sorted({each for run in runs for each in (run.id, *run.earlier_runs)} - {run_id}),
        max([-1, *(run.unrecorded_up_to for run in runs), *(each.step for each in held if each.run is None)]),
        own.began_unrecorded if own else resumed is not None,
        model_in(folder),
    )


def of_the_latest_run(held: Iterable[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Its checkpoints, the best to go on from first; and those of earlier runs."""
    held = sorted(held, key=lambda each: each.step, reverse=True)
    recorded = [(each, each.run) for each in held if each.run]
    if not recorded:
        return held, []
    last, run = max(recorded, key=lambda pair: pair[1].start)
    strangers = [each for each, its in recorded if its.id not in (run.id, *run.earlier_runs)]
    later = [each for each in held if _is_later_and_stocks(each, run)]  # of this run, or of another
    strangers += [each for each in later[:1] if each.step < last.step and not _share_a_history(each, last)]
    if strangers:
        raise AmbiguousError(
            f"{last.path} and {strangers[0].path} are from two runs, and nothing shows which is the later. Name the "
            "one that you want, or move the other run's checkpoints away."
        )
    return of_the_run(run, held)


def of_the_run(run: Run | None, held: Iterable[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Its checkpoints, the best to go on from first; and the others."""
    run, own, others = run or Run(), list[Entry](), list[Entry]()
    for each in held:
        is_own = each.run.id == run.id if each.run else run.began_unrecorded or _is_later_and_stocks(each, run)
        (own if is_own else others).append(each)

    def start(each: Entry) -> int:
        return each.run.start if each.run else run.start * _is_later_and_stocks(each, run)

    return sorted(own, key=lambda each: (each.is_finite, start(each), each.step), reverse=True), others


def worth_resuming(own: list[Entry]) -> list[Entry]:
    """Of one run's checkpoints. If it has had finite weights, it has diverged in the others."""
    was_finite = any(each.run and each.is_finished and each.is_finite for each in own)
    return [each for each in own if each.is_finite or not was_finite]


def _is_later_and_stocks(checkpoint: Entry, run: Run) -> bool:
    return checkpoint.run is None and checkpoint.step > run.unrecorded_up_to


def _share_a_history(earlier: Entry, later: Entry) -> bool:
    """True, too, if their logs cannot tell."""
    with contextlib.suppress(SaveError, OSError, LookupError, TypeError):
        logs = (folders.read_json(each.contents / STATE)["log_history"] for each in (earlier, later))
        first, second = ({line["step"]: line["loss"] for line in log if "loss" in line} for log in logs)
        return all(repr(second.get(step, loss)) == repr(loss) for step, loss in first.items())
    return True


def lacks(checkpoint: Path, rank: int | None = None, ranks: int = 0) -> list[Lack]:
    """Empty if it can resume exactly. Given a `rank` of so many `ranks`, only what that one reads is asked for."""
    if not checkpoint.is_dir():
        return [Lack("its folder", True)]
    try:
        found = entry(checkpoint)
        if not found.is_finished:
            return [UNFINISHED]
        if (record := records.read(found.contents)) is None:
            return checkpoints.lacks_by_its_files(found.contents, rank)
        each_disk = ([*_lacks(found.contents, record, names)] for names in record.files_of(rank, ranks))
        return min(each_disk, key=len)
    except OSError as error:
        return [Lack(f"files that can be read ({error})", True)]


def _lacks(folder: Path, record: Record, names: list[str]) -> Iterator[Lack]:
    absent = [name for name in names if not (folder / name).is_file()]
    present = set(names) - set(absent)
    if _has_other_weights(folder, record):
        absent = [name for name in absent if not folders.is_any_weight_file(Path(name))]
    if cut := [name for name in present if checkpoints.is_cut_short(folder / name, record.files[name])]:
        yield Lack(f"the end of {some(cut)}", True)
    if absent:
        # Upstream goes on without an optimizer, a scheduler or an RNG state, but not with a part of a set of files.
        begun = {name.partition("/")[0] for name in present if "/" in name}
        is_fatal = any(n == STATE or n.partition("/")[0] in begun or "-of-" in n for n in absent)
        yield Lack(some(absent), is_fatal)


def _has_other_weights(folder: Path, record: Record) -> bool:
    """As when they have been cut into shards, or converted to the other format."""
    entry = folders.entry_point(folder)
    kind = next((kind for kind in (folders.MODEL_ENTRIES, folders.ADAPTER_ENTRIES) if record.files.keys() & kind), ())
    is_new = entry is not None and entry.name in kind and entry.name not in record.files
    return is_new and not checkpoints.lacks_by_its_files(folder, 0)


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
        return "is from before the run was last resumed" if each.is_finite else "holds NaN or infinite weights"

    return {each.path: why(each) for each in rivals}


def judge(path: Path) -> Judgement | None:
    """Of a checkpoint, or of every checkpoint in a run's or a project's folder. None if `path` is none of these."""
    held = [entry(path)] if checkpoints.is_checkpoint(path) else entries(checkpoints.run_folder(path))
    if not held:
        return None
    try:
        own, others = of_the_latest_run(held)
    except AmbiguousError as error:
        return Judgement(False, None, None, {path: f"is ambiguous: {str(error).rstrip('.')}"})
    lacking = {each.path: lacks(each.path) for each in own}
    chosen = next((each for each in worth_resuming(own) if not lacking[each.path]), None)
    passed_over = reasons(chosen, own, others, lacking)
    if chosen is None:
        return Judgement(False, None, None, passed_over)
    return Judgement(True, chosen.path, checkpoints.step_of(chosen.contents) or chosen.step, passed_over)


def best_of(checkpoint: Path) -> str | None:
    """The name of the best checkpoint of its run so far. The path that Trainer recorded is stale after a move."""
    with contextlib.suppress(SaveError, OSError):
        best = folders.read_json(entry(checkpoint).contents / STATE).get("best_model_checkpoint")
        return Path(best).name if isinstance(best, str) else None
    return None
