"""Trainer's position in the data is the step times the global batch, so a resume must keep that batch."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from transformers import Trainer

from hfsavefix.checkpoints import facts
from hfsavefix.checkpoints import record as records
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.log import logger
from hfsavefix.model import overrides


class SavedBatch(NamedTuple):
    """What a checkpoint shows of its batch. Each number is 0 if it is unknown."""

    by_arguments: int = 0  # the rows of one step, over all ranks
    by_loader: int = 0
    accumulation: int = 0
    per_pass: int = 0  # the rows of one forward pass, over all ranks


def of_checkpoint(checkpoint: Path, state: dict[str, Any], trainer: Trainer) -> SavedBatch:
    """Reads the batch. It is unknown if the state has been corrected by hand: the position is then the user's."""
    record = records.read(checkpoint)
    step, batch = state.get("global_step"), state.get("train_batch_size")
    if record and record.global_batch:
        is_corrected = step != record.step or batch not in (None, record.states_batch_size or record.batch_size)
        return (
            SavedBatch()
            if is_corrected
            else SavedBatch(record.global_batch, record.loaders_global_batch, record.accumulation)
        )
    args = checkpoints.saved_arguments(checkpoint)
    batch = batch or args.batch_size
    # The batch also differs if stock has resumed the run, and it may have used either.
    is_corrected = args.batch_size not in (0, batch) and not args.finds_batch_size
    if is_corrected or checkpoints.step_in_name(checkpoint) not in (None, step):
        return SavedBatch()
    if args.splits_batches:
        replicas = 1
    elif args.ranks == trainer.args.world_size and not facts.splits_batches(trainer):
        replicas = facts.replicas_of(trainer)
    else:
        replicas = 0 if args.shares_batches else args.ranks
    return SavedBatch(batch * replicas * args.accumulation, 0, args.accumulation, batch * replicas)


class BatchCheck:
    """Compares the batches once the loader exists, since a trial or an override may set its batch."""

    def __init__(self, trainer: Trainer, checkpoint: Path, saved: SavedBatch) -> None:
        self.trainer, self.checkpoint, self.saved = trainer, checkpoint, saved
        self.has_own_loader = not overrides.are_stock_methods(trainer, "get_train_dataloader")
        self.has_set_the_batch = False

    def before_the_loader(self) -> None:
        """Up to 4.57 Trainer takes the checkpoint's batch for each rank, even on other ranks (transformers#43708)."""
        trainer, args = self.trainer, self.trainer.args
        wanted = self.saved.by_arguments or self.saved.per_pass * args.gradient_accumulation_steps
        if facts.global_batch(trainer, args.train_batch_size) == wanted and not args.auto_find_batch_size:
            self.has_set_the_batch = trainer._train_batch_size != args.train_batch_size
            trainer._train_batch_size = args.train_batch_size

    def require_the_same(self, run_has_ended: bool) -> None:
        """Raises before the first step if the run would repeat or skip rows."""
        trainer, args, state = self.trainer, self.trainer.args, self.trainer.state
        if self.has_set_the_batch:  # or the old one would pass on to this run's checkpoints
            state.train_batch_size = trainer._train_batch_size
        if args.ignore_data_skip or not 0 < state.global_step < state.max_steps or run_has_ended:
            return
        before, now, is_certain = self._batches()
        if before == now:
            return
        if before and is_certain:
            remedy = "Give the loader the old batch" if self.has_own_loader else _remedy(before, trainer)
            raise SaveError(
                f"{self.checkpoint} was trained with a global batch of {before}, and this run's is {now}, so it would "
                f"repeat or skip rows. {remedy}. To go on all the same, from the start of an epoch, set "
                "ignore_data_skip=True."
            )
        if args.process_index == 0:
            logger.warning(
                f"{self.checkpoint} does not show its global batch. Unless that was {now}, as it is now, rows are "
                "repeated or skipped"
            )

    def _batches(self) -> tuple[int, int, bool]:
        """Returns the checkpoint's global batch, this run's, and whether the position in the data goes by these."""
        trainer, saved = self.trainer, self.saved
        by_arguments = facts.global_batch(trainer, trainer._train_batch_size)
        by_loader = facts.global_batch(trainer, facts.loaders_batch_size(trainer))
        if not (saved.by_loader and by_loader):
            return saved.by_arguments, by_arguments, by_loader in (0, by_arguments) and not self.has_own_loader
        # A script's loader may put all of a step into each batch, so that its size goes with the accumulation.
        has_other_accumulation = saved.accumulation != trainer.args.gradient_accumulation_steps
        may_be_kept = self.has_own_loader and has_other_accumulation and saved.by_arguments == by_arguments
        return saved.by_loader, by_loader, not may_be_kept


def _remedy(saved: int, trainer: Trainer) -> str:
    batch = trainer._train_batch_size
    replicas, devices = facts.replicas_of(trainer), max(trainer.args.n_gpu, 1)
    each, left = divmod(saved, replicas * devices)
    if left:
        return f"No setting keeps it on {replicas * devices} devices: use a number of them that divides {saved}"
    size = max(size for size in range(1, max(batch // devices, 1) + 1) if each % size == 0)
    flags = f"per_device_train_batch_size={size} and gradient_accumulation_steps={each // size}"
    if trainer.args.auto_find_batch_size:
        flags += ", and auto_find_batch_size=False"
    return f"To keep it, set {flags}"
