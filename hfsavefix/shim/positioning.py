"""The wrappers that bring a resumed run to its position in the data."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.training import position as positions


def train(
    wrapped: Callable, trainer: Trainer, resume_from_checkpoint: object = None, *args: object, **kwargs: object
) -> object:
    if not trainers.has_stock_checkpoints(trainer):
        return wrapped(trainer, resume_from_checkpoint, *args, **kwargs)
    checkpoint = Path(resume_from_checkpoint) if isinstance(resume_from_checkpoint, (str, os.PathLike)) else None
    with positions.followed(trainer, checkpoint):
        return wrapped(trainer, resume_from_checkpoint, *args, **kwargs)


def save_optimizer(wrapped: Callable, trainer: Trainer, output_dir: str) -> None:
    """Every rank comes here just before it saves its RNG state."""
    wrapped(trainer, output_dir)
    if position := positions.of(trainer):
        position.save(Path(output_dir))


def skip_first_batches(wrapped: Callable, dataloader: object, num_batches: int = 0, **newer: object) -> object:
    position = positions.of(context.current().trainer)
    if position and position.is_resuming(dataloader):
        if position.is_finished:
            return []
        if position.is_in_a_stream:
            position.skip_in_the_stream(num_batches)
            return dataloader
        position.rewind()
        dataloader = getattr(dataloader, "__wrapped__", dataloader)  # accelerate cannot tell its class through ours
    rest = wrapped(dataloader, num_batches, **newer)
    # Older releases of accelerate forget the epoch, so a resume in a later one reads the first one's order.
    if hasattr(rest, "iteration") and hasattr(dataloader, "iteration"):
        rest.iteration = dataloader.iteration
    return rest
