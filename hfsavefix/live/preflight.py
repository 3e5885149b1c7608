"""Warns, when training starts, about what would spoil the save at its end. Never raises, and waits for nobody."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

from hfsavefix.errors import describe, some
from hfsavefix.live import backend, routes, side_files
from hfsavefix.log import logger
from hfsavefix.options import Options

_ACTIVE_RANKS = "hfsavefix/active"


@contextlib.contextmanager
def checks(trainer: Any, options: Options, enabled: bool) -> Iterator[None]:
    """Surrounds `train()`."""
    roll_call = _RollCall(trainer)
    try:
        if dist.is_available() and dist.is_initialized():
            _store().append(_ACTIVE_RANKS, f"{dist.get_rank()} ")
            if enabled:
                trainer.callback_handler.callbacks.append(roll_call)
        for problem in _problems(trainer, options) if enabled else ():
            logger.warning(f"before training: {problem}")
    except Exception as error:
        logger.warning(f"before training: could not check that the final save will work ({describe(error)})")
    try:
        yield
    finally:
        roll_call.withdraw()


def _problems(trainer: Any, options: Options) -> Iterator[str]:
    unsupported = backend.unsupported_because(trainer)
    if unsupported:
        if trainer.args.should_save:
            yield f"hfsavefix does not handle {unsupported}; saves are left to transformers, unchecked"
        return
    if not trainer.args.should_save:
        return
    folder = Path(trainer.args.output_dir).absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        with tempfile.TemporaryDirectory(dir=existing, prefix="_"):
            pass
    except OSError as error:
        yield f"{folder} is not writable ({describe(error)}). Change output_dir or its permissions"
    source = backend.source_of(trainer, options.dtype)
    only_trainable = routes.has_adapter(source.hollow)
    sizes = {
        source.weights[n]: s.nbytes
        for n, s in source.specs.items()
        if source.stand_ins[n].requires_grad or not only_trainable
    }
    needed, free = sum(sizes.values()), shutil.disk_usage(existing).free
    if free < needed:
        yield f"too little free space in {folder}: the model needs {needed:,} bytes and {free:,} are free"
    for obstacle in side_files.obstacles(trainer, None):
        yield f"{obstacle.problem}. At each save: {obstacle.consequence}"


class _RollCall(transformers.TrainerCallback):
    """Once a step has ended, every rank is inside `train()`. One that has not announced itself has no hfsavefix."""

    def __init__(self, trainer: Any) -> None:
        self.handler = trainer.callback_handler

    def withdraw(self) -> None:
        if self in self.handler.callbacks:  # a new list: the handler may be looping over the old one
            self.handler.callbacks = [callback for callback in self.handler.callbacks if callback is not self]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.withdraw()
        active = {int(rank) for rank in _store().get(_ACTIVE_RANKS).split()}
        inactive = set(range(dist.get_world_size())) - active
        if inactive and dist.get_rank() == min(active):
            logger.warning(
                f"hfsavefix is not active on rank {some(inactive, 16)}, so a sharded save would wait in vain. "
                "Call hfsavefix.apply() on every rank"
            )


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()
