"""Trainer's position in the data is the step times the global batch, so a resume must keep that batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from hfsavefix import trainers
from hfsavefix.checkpoints import facts
from hfsavefix.checkpoints import record as records
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.log import logger


def of_checkpoint(checkpoint: Path, trainer: Trainer) -> int | None:
    """The rows of one step, over all ranks. None if the checkpoint does not show it."""
    if (record := records.read(checkpoint)) and record.global_batch:
        return record.global_batch
    args = checkpoints.saved_arguments(checkpoint)
    if not args.keys() >= {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        return None
    by_flags = args["per_device_train_batch_size"] * max(args.get("_n_gpu", 1), 1)
    batch = folders.read_json(checkpoint / checkpoints.STATE).get("train_batch_size") or by_flags
    if batch != by_flags and not args.get("auto_find_batch_size"):  # stock has resumed it, and used one of the two
        return None
    ranks = checkpoints.ranks_of(checkpoint)
    if args.get("split_batches"):
        replicas = 1
    elif ranks == trainer.args.world_size and not facts.splits_batches(trainer):
        replicas = facts.replicas_of(trainer)
    elif any(args.get(f"{way}_size", 1) > 1 for way in ("tp", "cp", "sp")):
        return None
    else:
        replicas = ranks
    return batch * args["gradient_accumulation_steps"] * replicas


def batch_that_keeps(saved: int | None, checkpoint: Path, state: dict[str, Any], trainer: Trainer) -> int:
    """The batch for each rank, as this run's flags give it. Raises if those would repeat or skip rows."""
    args, rest = trainer.args, trainer.args.gradient_accumulation_steps * facts.replicas_of(trainer)
    # transformers 5 does not see a change to the arguments once the Trainer is made.
    batches = [args.train_batch_size, trainer._train_batch_size]
    if args.auto_find_batch_size:
        batches = [state["train_batch_size"] or batches[0]]
    if args.ignore_data_skip or not state["global_step"] or 0 < args.max_steps <= state["global_step"]:
        return batches[0]
    if saved is None:
        if args.process_index == 0:
            logger.warning(
                f"{checkpoint} does not show its global batch. Unless that was {batches[0] * rest}, as it is now, "
                "rows are repeated or skipped"
            )
        return batches[0]
    if fitting := [batch for batch in batches if batch * rest == saved]:
        return fitting[0]
    raise SaveError(
        f"{checkpoint} was trained with a global batch of {saved}, and this run's is {batches[0] * rest}, so it would "
        f"repeat or skip rows. {_remedy(saved, batches[0], trainer)}. To go on all the same, from the start of an "
        "epoch, set ignore_data_skip=True."
    )


def _remedy(saved: int, batch: int, trainer: Trainer) -> str:
    replicas, devices = facts.replicas_of(trainer), max(trainer.args.n_gpu, 1)
    each, left = divmod(saved, replicas * devices)
    if left:
        return f"No setting keeps it on {replicas * devices} devices: use a number of them that divides {saved}"
    size = max(size for size in range(1, max(batch // devices, 1) + 1) if each % size == 0)
    flags = f"per_device_train_batch_size={size} and gradient_accumulation_steps={each // size}"
    return f"To keep it, set {flags}" + ", and auto_find_batch_size=False" * trainer.args.auto_find_batch_size


@contextlib.contextmanager
def held(trainer: Trainer, batch: int) -> Iterator[None]:
    """Surrounds `train()`. Up to 4.57 it takes the checkpoint's batch for each rank (transformers#43708)."""
    loader = partial(_loader, trainer, batch, trainer.get_train_dataloader)
    with trainers.replacing(trainer, get_train_dataloader=loader), trainers.calling_first(trainer, _Notes(trainer)):
        yield


def _loader(trainer: Trainer, batch: int, get_train_dataloader: Callable[[], object]) -> object:
    if not trainer.args.auto_find_batch_size:
        trainer._train_batch_size = batch
    return get_train_dataloader()


class _Notes(TrainerCallback):
    """The state is the checkpoint's, and would pass the old batch on to this run's checkpoints."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        state.train_batch_size = self.trainer._train_batch_size
