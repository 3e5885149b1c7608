"""Finds out, during the first training steps, whether hfsavefix is active on every rank. Adds no collective."""

from __future__ import annotations

import transformers

from hfsavefix import trainers
from hfsavefix.backends import xla
from hfsavefix.errors import some
from hfsavefix.log import logger
from hfsavefix.ranks.store import StoreRanks

_KEY = "hfsavefix/active"


class InactiveRanks(transformers.TrainerCallback):
    """Once a step has ended, every rank is inside `train()`. One that has not signed in has no hfsavefix."""

    def __init__(self, trainer: transformers.Trainer, warns: bool) -> None:
        self.trainer, self.warns = trainer, warns
        self.steps_left = 2 if trainers.on_xla() else 1  # XLA's host runs a step ahead of its device

    def start(self) -> None:
        ranks = trainers.all_ranks(self.trainer, None)
        if isinstance(ranks, StoreRanks):
            self.ranks = ranks
            ranks.append(_KEY, f"{ranks.rank} ")
            self.trainer.callback_handler.callbacks.append(self)

    def withdraw(self) -> None:
        handler = self.trainer.callback_handler
        if self in handler.callbacks:  # a new list: the handler may be looping over the old one
            handler.callbacks = [callback for callback in handler.callbacks if callback is not self]

    def on_step_end(self, *_: object, **__: object) -> None:
        self.steps_left -= 1
        if self.steps_left:
            return
        self.withdraw()
        if trainers.on_xla():
            xla.wait_for_device()
        try:
            active = set(map(int, self.ranks.store.get(_KEY).split()))
        except RuntimeError:  # the rank that serves the store has gone, which training will report
            return
        inactive = set(range(self.ranks.size)) - active
        if inactive and self.warns and self.ranks.rank == min(active):
            logger.warning(
                f"hfsavefix is not active on rank {some(inactive, 16)}, so a sharded save would wait in vain. "
                "Call hfsavefix.apply() on every rank."
            )
