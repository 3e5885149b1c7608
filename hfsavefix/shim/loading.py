"""The wrappers of Trainer's loads, for a resume and for load-best.

Each offers the load to the run's `Resharding` first, then to our loader for the backend, and last to upstream.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from transformers import Trainer

from hfsavefix import context
from hfsavefix.checkpoints import outside_parameters
from hfsavefix.resume import optimizer_state, weight_files, weights
from hfsavefix.resume.resharding import Resharding
from hfsavefix.shim import registry
from hfsavefix.training import generators
from hfsavefix.training import run as runs


def _resharding(trainer: Trainer | None, checkpoint: str | None) -> Resharding | None:
    run = runs.of(trainer)
    return run.resharding_of(checkpoint) if run else None


def load_from_checkpoint(
    wrapped: Callable, trainer: Trainer, resume_from_checkpoint: str, model: object = None, **newer: object
) -> None:
    resharding = _resharding(trainer, resume_from_checkpoint)
    if resharding and resharding.load_weights():
        return
    target = trainer.model if model is None else model
    if not weights.load(trainer, target, Path(resume_from_checkpoint), registry.active_fixes()):
        wrapped(trainer, resume_from_checkpoint, model, **newer)


def deepspeed_load_checkpoint(
    wrapped: Callable, deepspeed_engine: object, checkpoint_path: str, *args: object, **kwargs: object
) -> None:
    resharding = _resharding(context.current().trainer, checkpoint_path)
    if not (resharding and resharding.load_weights()):
        wrapped(deepspeed_engine, checkpoint_path, *args, **kwargs)


def load_best_model(wrapped: Callable, trainer: Trainer) -> None:
    run, best = runs.of(trainer), Path(trainer.state.best_model_checkpoint or "")
    if run and run.resharding and run.resharding.load_best(best):
        return
    if not weights.load(trainer, trainer.model, best, registry.active_fixes()):
        if registry.is_on("load-best"):
            weight_files.require_weights(trainer, best)
        wrapped(trainer)


def load_optimizer(wrapped: Callable, trainer: Trainer, checkpoint: str | None) -> None:
    upstream, resharding = functools.partial(wrapped, trainer, checkpoint), _resharding(trainer, checkpoint)
    if checkpoint is None:
        return upstream()
    if registry.is_on("safe-checkpoint"):
        outside_parameters.load(trainer, Path(checkpoint))
    if not (resharding and resharding.load_state()):
        optimizer_state.load(upstream, trainer, Path(checkpoint), registry.active_fixes())
    return None


def load_scaler(wrapped: Callable, trainer: Trainer, checkpoint: str | None) -> None:
    resharding = _resharding(trainer, checkpoint)
    if not (resharding and resharding.has_loaded_the_state):
        wrapped(trainer, checkpoint)


def load_rng_state(wrapped: Callable, trainer: Trainer, checkpoint: str | None) -> None:
    wrapped(trainer, checkpoint)
    resharding = _resharding(trainer, checkpoint)
    if resharding and resharding.saved.ranks != trainer.args.world_size:  # otherwise a missing file was deleted
        generators.seed_unless_saved(trainer, resharding.checkpoint)
