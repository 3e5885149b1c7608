"""Which run a Trainer's or an Accelerator's checkpoints belong to. Their records say so, and that orders them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from hfsavefix.checkpoints import checkpoint
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.checkpoint import Checkpoint
from hfsavefix.checkpoints.record import Run


@dataclasses.dataclass
class _Start:
    """One call of `train()`, or a loop since its `load_state`. A script may still checkpoint after `train()`."""

    resumed: Checkpoint | None = None
    named: str = ""
    experiment: dict[str, Any] = dataclasses.field(default_factory=dict)
    mirrored: Sequence[Checkpoint] = ()  # which the start has found too, though they are not on the disk
    first_step: int | None = None  # of its checkpoints
    runs: dict[Path, Run] = dataclasses.field(default_factory=dict)  # by the folder that it writes to


_starts = WeakIdKeyDictionary()  # by Trainer or Accelerator, which may be unhashable


def note_start(owner: object, resumed: Path | None, named: str = "", mirrored: Sequence[Checkpoint] = ()) -> None:
    """`named` is the path that the script passes at every start under `auto_resume`."""
    _starts[owner] = _Start(None if resumed is None else checkpoint.read(resumed), named, mirrored=mirrored)


def note_experiment(owner: object, experiment: dict[str, Any]) -> None:
    _starts[owner].experiment = experiment


def experiment_of(owner: object) -> dict[str, Any]:
    return _starts.setdefault(owner, _Start()).experiment


def is_first(owner: object, step: int) -> bool:
    """Returns whether the checkpoint that is being written is the first of its run."""
    start = _starts.setdefault(owner, _Start())
    if start.first_step is None:
        start.first_step = step
    return start.resumed is None and step == start.first_step


def run_of(owner: object, folder: Path) -> Run:
    """Describes the start. That is worked out at its first checkpoint, when the folder still holds what it held."""
    start = _starts.setdefault(owner, _Start())
    if folder not in start.runs:
        held = [*checkpoint.read_all(folder), *start.mirrored]
        if start.resumed:
            held.append(start.resumed)
        start.runs[folder] = Run(
            id=start.resumed.run_id if start.resumed else records.new_id(),
            start=max((each.start for each in held), default=0) + 1,
            recorded_up_to=max((each.step for each in held if each.run), default=-1),
            unrecorded_up_to=max((each.step for each in held if not each.run), default=-1),
            earlier_model=records.model_in(folder),
            named=start.named,
        )
    return start.runs[folder]
