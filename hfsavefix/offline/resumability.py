"""What `check` says about a run: the state of each checkpoint, the one that a resume would take, and why."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hfsavefix.checkpoints import checkpoint, choosing, explaining
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.checkpoint import Checkpoint
from hfsavefix.checkpoints.choosing import Choice, Purpose, Request
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.formats.checkpoints import Damage
from hfsavefix.mirror import copies
from hfsavefix.offline.choosing import best_among
from hfsavefix.offline.report import Report, Row
from hfsavefix.storage import versions

_ONE_NODES = "has only this node's part on this disk"


class Resumability(NamedTuple):
    resumable: bool
    checkpoint: Path | None
    step: int | None
    remarks: dict[Path, str]  # why checkpoints are skipped, and what is wrong with the one that is taken


def of(path: Path) -> Resumability | None:
    """Examines a checkpoint, or the folder of a run or of a project. Returns None if `path` is none of these."""
    try:
        held = _held_in(path)
    except SaveError as error:
        return Resumability(False, None, None, {path: unexamined(error)})
    if not held:
        return None
    choice = choosing.choose(held, Request(Purpose.RESUME))
    taken, remarks = choice.taken, remarks_on(choice, held)
    if taken is None:
        return Resumability(False, None, None, remarks)
    if _needs_other_disks(taken):
        remarks[taken.path] = f"{_ONE_NODES}. A resume also needs the other nodes' disks, or the mirror"
        return Resumability(False, None, None, remarks)
    return Resumability(True, taken.path, taken.resumed_step, remarks)


def _held_in(path: Path) -> list[Checkpoint]:
    is_one = checkpoints.is_checkpoint(path)
    return [checkpoint.read(path)] if is_one else checkpoint.read_all(checkpoints.run_folder(path))


def unexamined(error: SaveError) -> str:
    return f"cannot be examined: {str(error).rstrip('.')}"


def remarks_on(choice: Choice, held: Sequence[Checkpoint]) -> dict[Path, str]:
    remarks = {each.path: why for each, why in explaining.worth_telling(choice, held).items()}
    if choice.checkpoint and choice.checkpoint.problems:
        remarks[choice.checkpoint.path] = choice.checkpoint.describe_problems()
    if choice.taken and not choice.taken.is_finite:
        remarks.setdefault(choice.taken.path, "holds NaN weights")
    return remarks


def _needs_other_disks(found: Checkpoint) -> bool:
    """Returns whether its node's part is all here, but other nodes have more of it than their random states."""
    record = records.read(found.contents)
    if record is None or not record.disks or found.has(Damage.LOST):
        return False
    # A job of another size asks each disk for every file.
    return any(each.damage >= Damage.LOST for each in checkpoint.problems_of(found.path, 0, record.ranks + 1))


def state_of(found: Checkpoint, choice: Choice) -> str:
    if found.problems:
        return found.describe_problems()
    why = choice.skipped.get(found) if found.is_finite else "holds NaN weights"
    return f"complete, but {why}" if why else "complete"


def in_words(taken: tuple[int | None, object] | None, remarks: dict[Path, str]) -> str:
    """Words the verdict, given the step and the place of the checkpoint that is taken."""
    verdict = f"can resume from step {taken[0]}, in {taken[1]}" if taken else "cannot resume from here"
    return "\n  ".join([f"Training {verdict}.", *(f"{place.name} {why}." for place, why in remarks.items())])


def describe(folder: Path, report: Report) -> None:
    """Adds the table of a local run's checkpoints, and the one that a resume takes."""
    judgement = of(folder)
    if judgement is None:
        return
    report.resumable = judgement.resumable
    report.resume = in_words(
        (judgement.step, judgement.checkpoint) if judgement.resumable else None, judgement.remarks
    )
    with contextlib.suppress(SaveError):  # the verdict has it
        held = _held_in(folder)
        choice, best = choosing.choose(held, Request(Purpose.RESUME)), best_among(choosing.last_first(held)[0])
        report.checkpoints = [_row(each, choice, best, judgement.checkpoint) for each in held]


def _row(found: Checkpoint, choice: Choice, best: str | None, taken: Path | None) -> Row:
    path, record, is_a_part = found.path, records.read(found.contents), _needs_other_disks(found)
    return Row(
        name=path.name,
        step=found.step,
        state=_ONE_NODES if is_a_part else state_of(found, choice),
        complete=not (found.problems or is_a_part),
        size=sum(each.size for name, each in versions.of(path, path.rglob("*")).items() if copies.is_mirrored(name)),
        backend=(record.backend or None) if record else None,
        ranks=record.ranks if record else None,
        best=path.name == best,
        resumes=path == taken,
    )
