"""Finds out, during the first training steps, whether hfsavefix is active on every rank. Adds no collective."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
import transformers

from hfsavefix.backends import xla
from hfsavefix.errors import describe, some
from hfsavefix.frontends import backend, meeting_point
from hfsavefix.log import logger
from hfsavefix.ranks.ranks import default_store, sign_in

# XLA's host runs a step ahead of its device. By the first of these steps a store is served; by the second, every rank
# has been through the first.
_XLA_STEPS = (2, 4)


class Attendance(transformers.TrainerCallback):
    """Once a step has ended, every rank is inside `train()`. One that has not signed in has no hfsavefix."""

    def __init__(self, trainer: Any, warns: bool) -> None:
        self.trainer, self.warns = trainer, warns
        self.point: meeting_point.MeetingPoint | None = None
        self.steps = 0

    def start(self) -> None:
        accelerator = self.trainer.accelerator
        self.on_xla = backend.of(self.trainer) is backend.Backend.XLA
        if default_store() is not None:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        else:
            self.rank, self.size = accelerator.process_index, accelerator.num_processes
            self.point = meeting_point.of(self.rank, self.size) if self.on_xla and self.size > 1 else None
            if self.point is None:
                return
        self._sign_in()
        self.trainer.callback_handler.callbacks.append(self)

    def withdraw(self) -> None:
        handler = self.trainer.callback_handler
        if self in handler.callbacks:  # a new list: the handler may be looping over the old one
            handler.callbacks = [callback for callback in handler.callbacks if callback is not self]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.steps += 1
        checks = _XLA_STEPS if self.on_xla else (1,)
        if self.steps not in checks:
            return
        if self.on_xla:
            xla.wait_for_device()
        try:
            active = self._sign_in()
            problem = self._problem(active)
        except RuntimeError as error:
            problem = f"could not check that hfsavefix is active on every rank ({describe(error)})"
        if self.steps == checks[-1]:
            self.withdraw()
            if problem and self.warns:
                logger.warning(problem)

    def _sign_in(self) -> set[int]:
        store = self.point.connect(patience=0.25) if self.point else default_store()
        return set() if store is None else sign_in(store, self.rank)

    def _problem(self, active: set[int]) -> str | None:
        remedy = "Call hfsavefix.apply() on every rank"
        if not active:
            return (
                f"rank {self.rank} gets no answer from {self.point}: hfsavefix is not active on that host, or the "
                f"port is blocked or taken. {remedy}, and keep the port free and open"
            )
        inactive = set(range(self.size)) - active
        if not inactive or self.rank != min(active):
            return None
        unless = f" If you do, open {self.point} to all hosts." if self.point and not self.point.all_can_reach else ""
        return (
            f"hfsavefix is not active on rank {some(inactive, 16)}, so a sharded save would wait in vain. "
            f"{remedy}.{unless}"
        )
