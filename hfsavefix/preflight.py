"""Warns, when training starts, about what would spoil the save at its end. Never raises, and waits for nobody."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from transformers import Trainer, TrainerCallback

from hfsavefix import side_files, trainers
from hfsavefix.backends import claiming, xla
from hfsavefix.errors import describe, some
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.options import Options
from hfsavefix.plan import planning
from hfsavefix.storage import disk


@contextlib.contextmanager
def checks(trainer: Trainer, options: Options, enabled: bool) -> Iterator[None]:
    """Surrounds `train()`."""
    roll_call = _RollCall(trainer)
    try:
        if enabled:
            roll_call.start()
            for problem in _problems(trainer, options):
                logger.warning(f"before training: {problem}")
    except Exception as error:
        logger.warning(f"before training: could not check that the final save will work ({describe(error)})")
    try:
        yield
    finally:
        roll_call.withdraw()


class _RollCall(TrainerCallback):
    """Once a step has ended, every rank is inside `train()`. One that has not signed in has no hfsavefix."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.steps_left = 2 if trainers.on_xla() else 1  # XLA's host runs a step ahead of its device

    def start(self) -> None:
        self.session = trainers.session_of(self.trainer, None)
        self.session.sign_in()
        if self.session.size > 1:
            self.trainer.callback_handler.callbacks.append(self)

    def withdraw(self) -> None:
        handler = self.trainer.callback_handler
        if self in handler.callbacks:  # a new list: the handler may be looping over the old one
            handler.callbacks = [callback for callback in handler.callbacks if callback is not self]

    def on_step_end(self, *_: object, **__: object) -> None:
        self.steps_left -= 1
        if self.steps_left:
            return
        self.withdraw()
        if trainers.on_xla():
            xla.wait_for_device()
        with contextlib.suppress(RuntimeError):  # the rank that serves the store has gone, which training will report
            inactive = self.session.inactive_ranks()
            if inactive and inactive.issuperset(range(self.session.rank)):
                logger.warning(
                    f"hfsavefix is not active on rank {some(inactive, 16)}, so a sharded save or a resume would wait "
                    "in vain. Call hfsavefix.apply() on every rank."
                )


def _problems(trainer: Trainer, options: Options) -> Iterator[str]:
    if not trainer.args.should_save:
        return
    if trainers.on_sagemaker():
        yield "hfsavefix does not handle SageMaker model parallelism; saves are left to transformers, unchecked"
        return
    model = trainers.model_of(trainer)
    claim = claiming.claim(model)
    if claim.unclaimed:
        yield f"hfsavefix does not handle {claim.unclaimed.way}; transformers will save, and the result is checked"
    folder = Path(trainer.args.output_dir or "").absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        if not disk.can_rename(existing):
            yield f"{folder} {disk.NOT_ATOMIC}"
    except OSError as error:
        yield f"{folder} is not writable ({describe(error)}). Change output_dir or its permissions"
    inventory = claim.inventory(model)
    specs, keeps_frozen = planning.cast(inventory, options.dtype), not wrappers.has_adapter(inventory.twin)
    saved = [
        name for name in inventory.first_names.values() if keeps_frozen or inventory.stand_ins[name].requires_grad
    ]
    with contextlib.suppress(OSError):  # some mounts cannot tell
        needed, free = sum(specs[name].nbytes for name in saved), shutil.disk_usage(existing).free
        if free < needed:
            yield f"too little free space in {folder}: the model needs {needed:,} bytes and {free:,} are free"
    for obstacle in side_files.obstacles(trainer, inventory.twin, None):
        yield f"{obstacle.problem}. At each save: {obstacle.consequence}"
