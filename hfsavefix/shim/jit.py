"""The wrappers of transformers' `enable_jit_checkpoint`, which would checkpoint within a step, each rank by itself.

Its own handler notes SIGTERM. These let its callback act on that only at the end of a step, once the ranks agree.
"""

from __future__ import annotations

import signal
import weakref
from collections.abc import Callable
from typing import Any

from transformers import TrainerControl, TrainerState

from hfsavefix import context, trainers
from hfsavefix.context import Context, Kind
from hfsavefix.training import signals

_stopped_at: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()  # by callback


def _is_served(callback: Any) -> bool:
    trainer = callback.jit_manager and callback.jit_manager.trainer
    return bool(trainer) and trainers.has_stock_checkpoints(trainer)


def within_a_step(wrapped: Callable, callback: Any, *args: object, **kwargs: object) -> object:
    return None if _is_served(callback) else wrapped(callback, *args, **kwargs)


def at_step_end(wrapped: Callable, callback: Any, *args: object, **kwargs: object) -> object:
    if not _is_served(callback):
        return wrapped(callback, *args, **kwargs)
    manager, trainer = callback.jit_manager, callback.jit_manager.trainer
    if not signals.agreed(signal.SIGTERM if manager.is_checkpoint_requested else None, trainer):
        return None
    manager.is_checkpoint_requested, _stopped_at[callback] = True, trainer.state.global_step
    with context.entered(Context(Kind.CHECKPOINT, trainer, trainers.checkpoint_folder(trainer, None))):
        return wrapped(callback, *args, **kwargs)


def at_epoch_end(
    wrapped: Callable, callback: Any, args: object, state: TrainerState, control: TrainerControl, **kwargs: object
) -> object:
    if not _is_served(callback):
        return wrapped(callback, args, state, control, **kwargs)
    if _stopped_at.get(callback) == state.global_step:
        control.should_save = False  # stopping ends the epoch, whose save would tear the checkpoint just written
        return None
    # A step has ended here too. Several ranks have not agreed, and go on to the next.
    is_alone = callback.jit_manager.trainer.args.world_size == 1
    return wrapped(callback, args, state, control, **kwargs) if is_alone else None
