"""Warns, when training starts, about what would spoil the save at its end. Never raises, and waits for nobody."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.backends import claiming
from hfsavefix.errors import describe
from hfsavefix.frontends import side_files
from hfsavefix.frontends.inactive_ranks import InactiveRanks
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.options import Options
from hfsavefix.plan import planning
from hfsavefix.storage import disk


@contextlib.contextmanager
def checks(trainer: Trainer, options: Options, enabled: bool) -> Iterator[None]:
    """Surrounds `train()`."""
    inactive_ranks = InactiveRanks(trainer, warns=enabled)
    try:
        inactive_ranks.start()
        for problem in _problems(trainer, options) if enabled else ():
            logger.warning(f"before training: {problem}")
    except Exception as error:
        logger.warning(f"before training: could not check that the final save will work ({describe(error)})")
    try:
        yield
    finally:
        inactive_ranks.withdraw()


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
