"""Warns, when training starts, about what would spoil the save at its end. Never raises, and waits for nobody."""

from __future__ import annotations

import contextlib
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

from transformers import Trainer

from hfsavefix import bugs, trainers
from hfsavefix.backends import claiming, xla_runtime
from hfsavefix.errors import describe, some
from hfsavefix.formats import checkpoints
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.options import Options
from hfsavefix.ranks.session import Session
from hfsavefix.saving import side_files
from hfsavefix.saving.plan import dtypes
from hfsavefix.storage import disk


def warn_of_problems(trainer: Trainer, options: Options) -> None:
    with bugs.optional("check before training that the final save will work"):
        for problem in _problems(trainer, options):
            logger.warning(f"before training: {problem}")


class RollCall:
    """Warns of ranks without hfsavefix. Once a step has ended, every other rank has marked itself active."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.steps_left = 2 if trainers.on_xla() else 1  # XLA's host runs a step ahead of its device

    def count_a_step(self) -> None:
        self.steps_left -= 1
        if self.steps_left:
            return
        if trainers.on_xla():
            xla_runtime.wait_for_device()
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
    specs, keeps_frozen = dtypes.cast(inventory, options.dtype), not wrappers.has_adapter(inventory.twin)
    saved = [
        name for name in inventory.first_names.values() if keeps_frozen or inventory.stand_ins[name].requires_grad
    ]
    with contextlib.suppress(OSError):  # some mounts cannot tell
        weights, free = sum(specs[name].nbytes for name in saved), shutil.disk_usage(existing).free
        trained = sum(specs[name].numel for name in saved if inventory.stand_ins[name].requires_grad)
        count, each = _checkpoints_to_come(trainer, folder), weights + trained * _optimizer_bytes(trainer)
        if free < weights + count * each:
            more = f", {count} checkpoints need about {each:,} each," if count else ""
            yield f"too little free space in {folder}: the model needs {weights:,} bytes{more} and {free:,} are free"
    for obstacle in side_files.obstacles(trainer, inventory.twin, None):
        yield f"{obstacle.problem}. At each save: {obstacle.consequence}"


def _checkpoints_to_come(trainer: Trainer, folder: Path) -> int:
    """Returns how many more the folder will hold at once, as far as the arguments tell."""
    args = trainer.args
    strategy, planned = getattr(args.save_strategy, "value", args.save_strategy), None
    if strategy == "no":
        return 0
    if strategy == "steps" and (args.save_steps < 1 or args.max_steps > 0):
        planned = math.ceil((1 if args.save_steps < 1 else args.max_steps) / args.save_steps)
    elif strategy == "epoch" and args.max_steps <= 0:
        planned = math.ceil(args.num_train_epochs)
    limit = args.save_total_limit or 0
    if limit <= 0:
        return planned or 1
    # The new one is written before the oldest is deleted, and the best is kept beside the last.
    most = max(limit, 2 if args.load_best_model_at_end else 1) + 1 - len(checkpoints.newest_first(folder))
    return max(min(most, planned or most), 1)


def _optimizer_bytes(trainer: Trainer) -> int:
    """Returns what a checkpoint needs for each trained element: Adam's two moments, and DeepSpeed's float32 copy."""
    name = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if trainer.args.save_only_model:
        return 0
    moments = 0 if name in ("sgd", "adafactor") else 2 if "8bit" in name else 8
    return moments + (4 if trainer.is_deepspeed_enabled else 0)
