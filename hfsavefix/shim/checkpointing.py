"""`safe-checkpoint`: the wrappers around writing, rotating and choosing checkpoints."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.checkpoints import choosing, of_trainer, rotation
from hfsavefix.context import Folder, Kind
from hfsavefix.shim import registry


def train(
    wrapped: Callable, trainer: Trainer, resume_from_checkpoint: object = None, *args: object, **kwargs: object
) -> object:
    if not trainers.has_stock_checkpoints(trainer):
        return wrapped(trainer, resume_from_checkpoint, *args, **kwargs)
    trainers.session_of(trainer, None).sign_in()
    with of_trainer.resuming(trainer, resume_from_checkpoint, registry.options.timeout) as chosen:
        return wrapped(trainer, chosen, *args, **kwargs)


def get_last_checkpoint(wrapped: Callable, folder: Folder) -> str | None:
    if wrapped(folder) is None:
        return None
    chosen = choosing.last(Path(folder))
    return None if chosen is None else os.path.join(folder, chosen.name)


def save_checkpoint(
    wrapped: Callable, trainer: Trainer, model: object, trial: object, *args: object, **kwargs: object
) -> object:
    if not trainers.has_stock_checkpoints(trainer) or context.current().postponed is not None:
        return wrapped(trainer, model, trial, *args, **kwargs)
    with of_trainer.protected(trainer, trial, registry.options.timeout):
        return wrapped(trainer, model, trial, *args, **kwargs)


def postpone(wrapped: Callable, *args: object, **kwargs: object) -> None:
    """transformers 5's rotation, which waits for the commit."""
    postponed, call = context.current().postponed, partial(wrapped, *args, **kwargs)
    call() if postponed is None else postponed.append(call)


def sort(wrapped: Callable, *args: object, **kwargs: object) -> list[str]:
    """The function, or before transformers 5 the method, from which rotation takes its list."""
    now, ordered = context.current(), wrapped(*args, **kwargs)
    return rotation.offered(ordered, now.folder) if now.kind is Kind.CHECKPOINT and now.folder else ordered
