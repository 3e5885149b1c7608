"""`resume-anywhere`: decides, at each of Trainer's loads, between the backend's own loader and `reshard`.

That cannot be settled with the plan: DeepSpeed's engine and the optimizer exist only by the time of the load.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from transformers import Trainer

from hfsavefix import bugs, trainers
from hfsavefix.checkpoints import committing, facts, sharding
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.sharding import Format, Sharding
from hfsavefix.model import overrides
from hfsavefix.ranks.session import Session

if TYPE_CHECKING:
    from hfsavefix.reshard.resharder import Resharder


class Resharding:
    """Each load returns False if it leaves the work to upstream. Otherwise it has been collective."""

    def __init__(self, trainer: Trainer, checkpoint: Path, saved: Sharding, timeout: float | None) -> None:
        self.trainer, self.checkpoint, self.saved = trainer, checkpoint, saved
        self.has_loaded_the_state = False
        self._session = trainers.session_of(trainer, timeout)
        self._begun: Resharder | None = None  # between the two loads

    def load_weights(self) -> bool:
        trainer = self.trainer
        if sharding.is_for_upstream(trainer, self.checkpoint, self.saved):
            return False
        # Without a backend, Trainer makes the optimizer only later. It is needed to refuse before anything is loaded.
        if trainer.optimizer is None and overrides.are_stock_methods(trainer, "create_optimizer_and_scheduler"):
            with bugs.theirs():
                trainer.create_optimizer()
        self._begun = self._checked_by_all(with_state=trainer.optimizer is not None)
        self._begun.load_weights()
        return True

    def load_state(self) -> bool:
        """Loads the optimizer, the schedule and the loss scale."""
        if self._begun is None and self.saved.format is not Format.WEIGHTS_ONLY:
            self.load_weights()  # an override may have loaded them in its own way
        resharder, self._begun = self._begun, None
        if resharder is None and not self._has_another_order():
            return False
        if resharder is None or resharder.target.format is Format.PLAIN:  # accelerate has since prepared the optimizer
            resharder = self._checked_by_all(with_state=True)
        resharder.load_state()
        self.has_loaded_the_state = True
        return True

    def load_best(self, best: Path) -> bool:
        """Loads the best checkpoint, which may be from before the run was resharded."""
        saved = sharding.of_checkpoint(best, sharding.of_run(self.trainer).format)
        if not best.is_dir() or sharding.is_for_upstream(self.trainer, best, saved):
            return False
        self._resharder(best, saved, Session(), with_state=False).load_weights()
        return True

    def _checked_by_all(self, with_state: bool) -> Resharder:
        with committing.meeting(self._session, "train() with resume_from_checkpoint", self.checkpoint.parent):
            return self._resharder(self.checkpoint, self.saved, self._session, with_state)

    def _resharder(self, checkpoint: Path, saved: Sharding, session: Session, with_state: bool) -> Resharder:
        from hfsavefix.reshard.resharder import Resharder

        return Resharder(self.trainer, checkpoint, saved, session, with_state)

    def _has_another_order(self) -> bool:
        """torch loads `optimizer.pt` by position, and the groups may have changed with the release or the script."""
        trainer = self.trainer
        record = records.read(self.checkpoint) if self.saved.format is Format.PLAIN and not trainers.on_xla() else None
        if record is None or sharding.of_run(trainer).format is not Format.PLAIN:
            return False
        if not overrides.are_stock_methods(trainer, "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"):
            return False
        now = facts.parameter_names(trainers.model_of(trainer), trainer.optimizer)
        own, theirs = ([name for group in groups for name in group] for groups in (now, record.parameters))
        return now != record.parameters and None not in own and set(own) == set(theirs)
