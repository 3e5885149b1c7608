"""transformers' `enable_jit_checkpoint`. Several ranks act on SIGTERM only at the end of a step, where they agree."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerControl, TrainerState

from hfsavefix import context, trainers
from hfsavefix.context import Context, Kind

_terminated_at: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def _shares_the_decision(callback: Any) -> bool:
    trainer = callback.jit_manager and callback.jit_manager.trainer
    return bool(trainer) and trainers.has_stock_checkpoints(trainer) and trainer.args.world_size > 1


def within_a_step(wrapped: Callable, callback: Any, *args: object, **kwargs: object) -> object:
    return None if _shares_the_decision(callback) else wrapped(callback, *args, **kwargs)


def at_step_end(wrapped: Callable, callback: Any, *args: object, **kwargs: object) -> object:
    if not _shares_the_decision(callback):
        return wrapped(callback, *args, **kwargs)
    manager, trainer = callback.jit_manager, callback.jit_manager.trainer
    wishes = torch.tensor(float(manager.is_checkpoint_requested), device=trainer.accelerator.device)
    if not trainer.accelerator.reduce(wishes, "sum").item():
        return None
    manager.is_checkpoint_requested = True
    _terminated_at[callback] = trainer.state.global_step
    with context.entered(Context(Kind.CHECKPOINT, trainer, trainers.checkpoint_folder(trainer, None))):
        return wrapped(callback, *args, **kwargs)


def at_epoch_end(
    wrapped: Callable, callback: Any, args: object, state: TrainerState, control: TrainerControl, **kwargs: object
) -> object:
    if not _shares_the_decision(callback):
        return wrapped(callback, args, state, control, **kwargs)
    if _terminated_at.get(callback) == state.global_step:
        control.should_save = False  # stopping ends the epoch, whose save would tear the checkpoint just written
    return None
