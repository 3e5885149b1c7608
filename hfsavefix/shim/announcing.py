"""Wrappers that change nothing. Each knows something about a call, and tells the wrappers that run inside it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from torch import nn
from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.context import Context, Kind
from hfsavefix.model import wrappers
from hfsavefix.saving import history


def train(wrapped: Callable, trainer: Trainer, *args: object, **kwargs: object) -> object:
    if trainer.model is not None:
        history.note_training(trainer.model, trainer)
    with context.entered(Context(Kind.TRAINING, trainer)):
        return wrapped(trainer, *args, **kwargs)


def checkpoint(
    wrapped: Callable, trainer: Trainer, model: object, trial: object, *args: object, **kwargs: object
) -> object:
    folder, postponed = trainers.checkpoint_folder(trainer, trial), context.current().postponed
    with context.entered(Context(Kind.CHECKPOINT, trainer, folder, postponed=postponed)):
        return wrapped(trainer, model, trial, *args, **kwargs)


def tuning_checkpoint(wrapped: Callable, trainer: Trainer, checkpoint_dir: str) -> object:
    folder = Path(checkpoint_dir, trainers.checkpoint_name(trainer)).absolute()
    with context.entered(Context(Kind.CHECKPOINT, trainer, folder)):
        return wrapped(trainer, checkpoint_dir)


def logger(wrapped: Callable, *args: object, **kwargs: object) -> object:
    with context.entered(Context(Kind.LOGGER)):
        return wrapped(*args, **kwargs)


def new_wrapper(wrapped: Callable, wrapper: nn.Module, /, *args: object, **kwargs: object) -> None:
    wrapped(wrapper, *args, **kwargs)
    wrappers.remember(wrapper)
