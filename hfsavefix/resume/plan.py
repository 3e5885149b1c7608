"""One `train()` that resumes. At each of Trainer's loads, it says whether upstream's is still needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary
from transformers import Trainer

from hfsavefix import bugs, trainers
from hfsavefix.checkpoints import committing, facts, forms
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.forms import Form, Shape
from hfsavefix.formats import checkpoints
from hfsavefix.model import overrides
from hfsavefix.ranks.session import Session
from hfsavefix.reshard.moving import Move
from hfsavefix.resume import global_batch, row_order

_CALL = "train() with resume_from_checkpoint"
_MAKES_BOTH = "create_optimizer_and_scheduler"  # an override of it may never call `create_optimizer`
_OF_THE_OPTIMIZER = ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler")
_under_way = WeakIdKeyDictionary()  # by Trainer, which may be unhashable


class Resume:
    def __init__(self, trainer: Trainer, checkpoint: Path, shape: Shape, session: Session) -> None:
        self.trainer, self.checkpoint, self.shape, self.session = trainer, checkpoint, shape, session
        self.move: Move | None = None  # between the two loads
        self.is_converted = False

    def load_weights(self) -> bool:
        """Collective, if it returns True."""
        trainer = self.trainer
        if forms.is_for_upstream(trainer, self.checkpoint, self.shape):
            return False
        # Without a backend, Trainer makes the optimizer only later. It is needed to refuse before anything is loaded.
        if trainer.optimizer is None and overrides.are_trainers(trainer, _MAKES_BOTH):
            with bugs.theirs():
                trainer.create_optimizer()
        self.move = self._checked(with_state=trainer.optimizer is not None)
        self.move.load_weights()
        return True

    def load_state(self) -> bool:
        """Collective, if it returns True."""
        if self.move is None and self.shape.form is not Form.WEIGHTS_ONLY:
            self.load_weights()  # an override may have loaded them in its own way
        move, self.move = self.move, None
        if move is None and not self._has_another_order():
            return False
        if move is None or move.target.form is Form.PLAIN:  # accelerate has since prepared the optimizer
            move = self._checked(with_state=True)
        move.load_state()
        self.is_converted = True
        return True

    def _checked(self, with_state: bool) -> Move:
        with committing.meeting(self.session, _CALL, self.checkpoint.parent):
            return Move(self.trainer, self.checkpoint, self.shape, self.session, with_state)

    def _has_another_order(self) -> bool:
        """torch loads `optimizer.pt` by position, and the groups may have changed with the release or the script."""
        record = records.read(self.checkpoint) if self.shape.form is Form.PLAIN and not trainers.on_xla() else None
        if record is None or forms.of_run(self.trainer).form is not Form.PLAIN:
            return False
        if not overrides.are_trainers(self.trainer, *_OF_THE_OPTIMIZER):
            return False
        now = facts.parameter_names(trainers.model_of(self.trainer), self.trainer.optimizer)
        own, theirs = ([name for group in groups for name in group] for groups in (now, record.parameters))
        return now != record.parameters and None not in own and set(own) == set(theirs)

    def load_best(self, best: Path) -> bool:
        """Collective, if it returns True. The best checkpoint may be from before the move."""
        shape = forms.of_checkpoint(best, forms.of_run(self.trainer).form)
        if not best.is_dir() or forms.is_for_upstream(self.trainer, best, shape):
            return False
        Move(self.trainer, best, shape, Session(), with_state=False).load_weights()
        return True


def of(trainer: Trainer | None, checkpoint: Any = None) -> Resume | None:
    """None outside a `train()` that resumes, or if that resumes from another checkpoint than this."""
    resume = _under_way.get(trainer) if trainer else None
    return resume if resume and (checkpoint is None or Path(checkpoint) == resume.checkpoint) else None


@contextlib.contextmanager
def begun(trainer: Trainer, checkpoint: Path, timeout: float | None) -> Iterator[None]:
    """Collective. Surrounds `train()`. Rank 0 looks at the checkpoint, since each node may see another part of it."""

    def look(_: object) -> tuple[Shape, global_batch.Saved, bool] | None:
        if not (checkpoint / checkpoints.STATE).is_file():  # upstream says so
            return None
        shape = forms.of_checkpoint(checkpoint, forms.of_run(trainer).form)
        return shape, global_batch.of_checkpoint(checkpoint, trainer), row_order.was_seeded(checkpoint)

    session = trainers.session_of(trainer, timeout)
    with committing.meeting(session, _CALL, Path(trainer.args.output_dir or "")):
        seen = session.step("looked", None, look)
    with contextlib.ExitStack() as entered:
        if seen:
            (form, ranks, backend), batch, was_seeded = seen
            entered.enter_context(global_batch.kept(trainer, checkpoint, global_batch.Saved(*batch)))
            entered.enter_context(row_order.kept(trainer, was_seeded))
            _under_way[trainer] = Resume(trainer, checkpoint, Shape(Form(form), ranks, backend), session)
            entered.callback(_under_way.pop, trainer, None)
        yield
