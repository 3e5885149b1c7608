"""Surrounds a save, whoever makes it, and gives what it has written to the mirror."""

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
from hfsavefix.mirror import mirror as mirrors
from hfsavefix.mirror.mirror import Mirror
from hfsavefix.ranks.session import Session
from hfsavefix.storage import versions

_is_inside = ContextVar("hfsavefix-mirrored", default=False)  # one save may call several others


@contextlib.contextmanager
def save(mirror: Mirror, folder: Path, trainer: Trainer | None, meets: bool, timeout: float | None) -> Iterator[None]:
    """Rank 0 copies. If `meets`, and the model is sharded, all ranks wait for that, and return or raise together."""
    now = context.current()
    is_a_checkpoints = any(checkpoints.step_in_name(path) is not None for path in (folder, folder.parent))
    if _is_inside.get() or now.kind not in (Kind.SCRIPT, Kind.TRAINING) or (now.trainer and is_a_checkpoints):
        yield
        return
    if trainer:
        mirror.prefix_of(Path(trainer.args.output_dir or ""))
    copies = trainer.is_world_process_zero() if trainer else not dist.is_initialized() or dist.get_rank() == 0
    before, token = mirrors.files_of_saves(folder) if copies else {}, _is_inside.set(True)
    try:
        yield
    finally:
        _is_inside.reset(token)
    written = list(versions.changed(before, mirrors.files_of_saves(folder))) if copies else []
    is_served = mirror.add(folder, written)
    if trainer and copies and not is_served:
        warn_once(f"{folder} is outside output_dir, so it is not mirrored")
    if now.kind is Kind.TRAINING or not is_served:
        return
    is_collective = meets and trainer and claiming.claim(trainers.model_of(trainer)).is_split
    session = trainers.session_of(trainer, timeout) if trainer and is_collective else Session()
    with committing.meeting(session, "save_model()", folder):
        failure = session.tell("mirrored", mirror.wait() if written else None, 0)
    if failure:
        raise SaveError(
            f"Could not copy {folder} to the mirror {mirror}: {failure.rstrip('.')}. The local folder is complete. "
            "Copy it from there, or save again once the store works."
        )
