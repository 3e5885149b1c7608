"""Trainer's position in the data is the step times the global batch, so a resume must keep that batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers import Trainer, TrainerState

from hfsavefix import hooks
from hfsavefix.checkpoints import facts
from hfsavefix.checkpoints import record as records
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.log import logger
from hfsavefix.model import overrides


class Saved(NamedTuple):
    """What a checkpoint shows of its batch. Each number is 0 if it is unknown."""

    by_arguments: int = 0  # the rows of one step, over all ranks
    by_loader: int = 0
    accumulation: int = 0
    per_pass: int = 0  # the rows of one forward pass, over all ranks


def of_checkpoint(checkpoint: Path, trainer: Trainer) -> Saved:
    """Shows nothing if the state has been corrected by hand: the position in the data is then the user's."""
    state, record = folders.read_json(checkpoint / checkpoints.STATE), records.read(checkpoint)
    step, batch = state.get("global_step"), state.get("train_batch_size")
    if record and record.global_batch:
        is_corrected = step != record.step or batch not in (None, record.states_batch_size or record.batch_size)
        return (
            Saved() if is_corrected else Saved(record.global_batch, record.loaders_global_batch, record.accumulation)
        )
    args = checkpoints.saved_arguments(checkpoint)
    batch = batch or args.batch_size
    # The batch also differs if stock has resumed the run, and it may have used either.
    is_corrected = args.batch_size not in (0, batch) and not args.finds_batch_size
    if is_corrected or checkpoints.step_in_name(checkpoint) not in (None, step):
        return Saved()
    if args.splits_batches:
        replicas = 1
    elif args.ranks == trainer.args.world_size and not facts.splits_batches(trainer):
        replicas = facts.replicas_of(trainer)
    else:
        replicas = 0 if args.shares_batches else args.ranks
    return Saved(batch * replicas * args.accumulation, 0, args.accumulation, batch * replicas)


@contextlib.contextmanager
def kept(trainer: Trainer, checkpoint: Path, saved: Saved) -> Iterator[None]:
    """Surrounds `train()`, which raises before its first step if it would repeat or skip rows."""
    check = _Check(trainer, checkpoint, saved)
    with hooks.wrapping(trainer, get_train_dataloader=check.loader), hooks.calling_first(trainer, check):
        yield


class _Check(hooks.Callback):
    """Compares the batches once the loader exists, since a trial or an override may set its batch."""

    def __init__(self, trainer: Trainer, checkpoint: Path, saved: Saved) -> None:
        self.trainer, self.checkpoint, self.saved = trainer, checkpoint, saved
        self.has_own_loader = not overrides.are_trainers(trainer, "get_train_dataloader")
        self.has_set_the_batch = False

    def loader(self, get_train_dataloader: Callable[[], object]) -> object:
        """Up to 4.57 Trainer takes the checkpoint's batch for each rank, even on other ranks (transformers#43708)."""
        trainer, args = self.trainer, self.trainer.args
        wanted = self.saved.by_arguments or self.saved.per_pass * args.gradient_accumulation_steps
        if facts.global_batch(trainer, args.train_batch_size) == wanted and not args.auto_find_batch_size:
            self.has_set_the_batch = trainer._train_batch_size != args.train_batch_size
            trainer._train_batch_size = args.train_batch_size
        return get_train_dataloader()

    def on_train_begin(self, args: Any, state: TrainerState, control: object, **_: object) -> None:
        trainer = self.trainer
        if self.has_set_the_batch:  # or the old one would pass on to this run's checkpoints
            state.train_batch_size = trainer._train_batch_size
        if args.ignore_data_skip or not 0 < state.global_step < state.max_steps or facts.start_of(trainer).is_over:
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
