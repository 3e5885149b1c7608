"""The wrappers around writing, rotating and finding Trainer's checkpoints."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from transformers import Trainer, TrainerState

from hfsavefix import context, trainers
from hfsavefix.checkpoints import listing, outside_parameters, prompt_encoders, rotation, state_json
from hfsavefix.checkpoints.for_trainer import TrainerCheckpoint
from hfsavefix.context import Context, Folder, Kind
from hfsavefix.resume import optimizer_state
from hfsavefix.shim import hooks, registry
from hfsavefix.shim.table import During
from hfsavefix.training import run as runs


def save_checkpoint(
    wrapped: Callable, trainer: Trainer, model: object, trial: object, *args: object, **kwargs: object
) -> object:
    is_protected = registry.is_on("safe-checkpoint") and trainers.has_stock_checkpoints(trainer)
    folder, postponed = trainers.checkpoint_folder(trainer, trial), context.current().postponed

    def write() -> object:
        result = wrapped(trainer, model, trial, *args, **kwargs)
        if is_protected:
            prompt_encoders.save(trainer, folder)
        return result

    if not is_protected or postponed is not None:  # then it is inside another checkpoint, which is protected
        with context.entered(Context(Kind.CHECKPOINT, trainer, folder, postponed)):
            return write()
    run = runs.of(trainer)
    has_ended = run.auto_resume.has_ended if run and run.auto_resume else None
    checkpoint = TrainerCheckpoint(trainer, trial, registry.options.timeout, has_ended)
    with checkpoint.protected(), hooks.installed(During.CHECKPOINT, checkpoint):
        result = write()
    if run and checkpoint.all_ranks_commit:
        run.note_checkpoint(folder)
    return result


def save_tuning_checkpoint(wrapped: Callable, trainer: Trainer, checkpoint_dir: str) -> object:
    """Only tells the wrappers inside it that Ray Tune's save is a checkpoint."""
    folder = Path(checkpoint_dir, trainers.checkpoint_name(trainer)).absolute()
    with context.entered(Context(Kind.CHECKPOINT, trainer, folder)):
        return wrapped(trainer, checkpoint_dir)


def save_optimizer(wrapped: Callable, trainer: Trainer, output_dir: str) -> None:
    """Also saves what else each rank has: every rank comes here just before it saves its RNG state."""
    optimizer_state.save(partial(wrapped, trainer, output_dir), trainer, Path(output_dir), registry.active_fixes())
    if registry.is_on("safe-checkpoint"):
        outside_parameters.save(trainer, Path(output_dir))
    if (run := runs.of(trainer)) and run.position:
        run.position.save(Path(output_dir))


def save_trainer_state(wrapped: Callable, state: TrainerState, *args: object, **kwargs: object) -> object:
    return wrapped(state_json.with_plain_values(state), *args, **kwargs)


def rotate_checkpoints(wrapped: Callable, *args: object, **kwargs: object) -> None:
    """Makes transformers 5's rotation wait for the commit."""
    postponed = context.current().postponed
    if postponed is None:
        wrapped(*args, **kwargs)
    else:
        postponed.append(partial(wrapped, *args, **kwargs))


def sort_checkpoints(wrapped: Callable, *args: object, **kwargs: object) -> list[str]:
    """Edits the list from which rotation deletes. It is a method before transformers 5, and a function since."""
    now, ordered = context.current(), wrapped(*args, **kwargs)
    if now.kind is Kind.CHECKPOINT and now.folder:
        return rotation.offered(ordered, now.folder)
    run = runs.of(now.trainer)
    return run.auto_resume.spare_the_last(ordered) if run and run.auto_resume and not now.is_checkpoint else ordered


def get_last_checkpoint(wrapped: Callable, folder: Folder) -> str | None:
    if wrapped(folder) is None:
        return None
    last = listing.look_up_the_last(Path(folder))
    return None if last is None else os.path.join(folder, last.name)
