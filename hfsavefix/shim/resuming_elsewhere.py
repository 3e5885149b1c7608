"""`resume-anywhere`: each of Trainer's loads is left to upstream, unless the checkpoint has another shape."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import transformers.trainer
from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.resume import plan
from hfsavefix.shim import registry
from hfsavefix.training import generators


def train(
    wrapped: Callable, trainer: Trainer, resume_from_checkpoint: object = None, *args: object, **kwargs: object
) -> object:
    given = resume_from_checkpoint
    if given is True and os.path.isdir(trainer.args.output_dir or ""):  # `safe-checkpoint` has not chosen one
        given = transformers.trainer.get_last_checkpoint(trainer.args.output_dir)
    if not (given and isinstance(given, (str, os.PathLike)) and trainers.has_stock_checkpoints(trainer)):
        return wrapped(trainer, resume_from_checkpoint, *args, **kwargs)
    with plan.begun(trainer, Path(given), registry.options.timeout):
        return wrapped(trainer, resume_from_checkpoint, *args, **kwargs)


def load_from_checkpoint(
    wrapped: Callable, trainer: Trainer, resume_from_checkpoint: str, *args: object, **kwargs: object
) -> None:
    resume = plan.of(trainer, resume_from_checkpoint)
    if not (resume and resume.load_weights()):
        wrapped(trainer, resume_from_checkpoint, *args, **kwargs)


def deepspeed_load_checkpoint(
    wrapped: Callable, deepspeed_engine: object, checkpoint_path: str, *args: object, **kwargs: object
) -> None:
    resume = plan.of(context.current().trainer, checkpoint_path)
    if not (resume and resume.load_weights()):
        wrapped(deepspeed_engine, checkpoint_path, *args, **kwargs)


def load_optimizer(wrapped: Callable, trainer: Trainer, checkpoint: str | None) -> None:
    resume = checkpoint and plan.of(trainer, checkpoint)
    if not (resume and resume.load_state()):
        wrapped(trainer, checkpoint)


def load_scaler(wrapped: Callable, trainer: Trainer, checkpoint: str | None) -> None:
    resume = checkpoint and plan.of(trainer, checkpoint)
    if not (resume and resume.is_converted):
        wrapped(trainer, checkpoint)


def load_rng_state(wrapped: Callable, trainer: Trainer, checkpoint: str | None) -> None:
    wrapped(trainer, checkpoint)
    resume = checkpoint and plan.of(trainer, checkpoint)
    if resume and resume.shape.ranks != trainer.args.world_size:  # otherwise a missing file was deleted
        generators.seed_unless_saved(trainer, resume.checkpoint)


def load_best_model(wrapped: Callable, trainer: Trainer) -> None:
    resume = plan.of(trainer)
    if not (resume and resume.load_best(Path(trainer.state.best_model_checkpoint or ""))):
        wrapped(trainer)
