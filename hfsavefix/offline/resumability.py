"""What `check` says about resuming: the checkpoint that `resume_from_checkpoint=True` would take, and why."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from hfsavefix.checkpoints import checkpoint, choosing, explaining
from hfsavefix.checkpoints.choosing import Purpose, Request
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints


class Resumability(NamedTuple):
    resumable: bool
    checkpoint: Path | None
    step: int | None
    remarks: dict[Path, str]  # why checkpoints are skipped, and what is wrong with the one that is taken


def of(path: Path) -> Resumability | None:
    """Examines a checkpoint, or the folder of a run or of a project. Returns None if `path` is none of these."""
    try:
        is_one = checkpoints.is_checkpoint(path)
        held = [checkpoint.read(path)] if is_one else checkpoint.read_all(checkpoints.run_folder(path))
    except SaveError as error:
        return Resumability(False, None, None, {path: f"cannot be examined: {str(error).rstrip('.')}"})
    if not held:
        return None
    choice = choosing.choose(held, Request(Purpose.RESUME))
    remarks = {each.path: why for each, why in explaining.worth_telling(choice, held).items()}
    if choice.checkpoint and choice.checkpoint.problems:
        remarks[choice.checkpoint.path] = choice.checkpoint.describe_problems()
    if choice.taken is None:
        return Resumability(False, None, None, remarks)
    if not choice.taken.is_finite:
        remarks.setdefault(choice.taken.path, "holds NaN weights")
    return Resumability(True, choice.taken.path, choice.taken.resumed_step, remarks)
