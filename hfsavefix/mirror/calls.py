"""Surrounds a call that saves a model, and sends the mirror all that has been written by its end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import torch.distributed as dist
from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.backends import claiming
from hfsavefix.checkpoints import committing
from hfsavefix.context import Kind
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.log import warn_once
from hfsavefix.mirror import saves
from hfsavefix.mirror.mirror import Mirror
from hfsavefix.ranks.session import Session

_is_inside = ContextVar("hfsavefix-mirrored", default=False)  # one save may call several others


@contextlib.contextmanager
def save(mirror: Mirror, folder: Path, trainer: Trainer | None, meets: bool, timeout: float | None) -> Iterator[None]:
    """Rank 0 uploads. The call waits for that only where no other rank can be left waiting in a collective.

    That is so in one process, and if it `meets` for a sharded model. Otherwise the end of the process waits.
    """
    now = context.current()
    is_a_checkpoints = any(checkpoints.step_in_name(path) is not None for path in (folder, folder.parent))
    if _is_inside.get() or now.kind not in (Kind.SCRIPT, Kind.TRAINING) or (now.trainer and is_a_checkpoints):
        yield
        return
    token, mirror.is_saving = _is_inside.set(True), True
    try:
        yield
    finally:
        _is_inside.reset(token)
        mirror.is_saving = False
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if trainer:
        rank, size = trainer.args.process_index, trainer.args.world_size
    is_collective = meets and trainer is not None and claiming.claim(trainers.model_of(trainer)).is_split
    waits = now.kind is Kind.SCRIPT and (size == 1 or is_collective)
    session = trainers.session_of(trainer, timeout) if trainer and waits else Session(rank)
    with committing.meeting(session, "save_model()", folder):
        failure = session.tell("mirrored", _send(mirror, folder, trainer, waits) if rank == 0 else None, 0)
    if failure:
        mirror.has_raised = True
        raise SaveError(
            f"Could not copy {folder} to the mirror {mirror}: {failure.rstrip('.')}. The local folder is complete. "
            "Copy it from there, or save again once the store works."
        )


def _send(mirror: Mirror, folder: Path, trainer: Trainer | None, waits: bool) -> str | None:
    try:
        why_not = trainer and mirror.serve_without_training(trainer.args.output_dir or "")
    except SaveError as error:
        return str(error)
    if why_not:
        warn_once(f"{folder} is not mirrored, since {why_not}")
    elif trainer and not mirror.holds(folder):
        warn_once(f"{folder} is outside output_dir, so it is not mirrored")
    elif mirror.holds(folder) and saves.is_a_checkpoint(folder):
        warn_once(f"{folder} is a checkpoint, so what is saved into it afterwards is not mirrored")
    mirror.send()
    failure = mirror.wait() if waits and mirror.holds(folder) else None
    if context.current().kind is Kind.SCRIPT:
        mirror.send_what_follows()
    return failure
