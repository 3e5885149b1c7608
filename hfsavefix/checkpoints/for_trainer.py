"""Trainer's checkpoints: one call of `_save_checkpoint`, with the steps of `committing` around it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.checkpoints import committing, facts, lineage, listing, replacing
from hfsavefix.checkpoints.record import Record
from hfsavefix.context import Context, Kind
from hfsavefix.model import optimizers, overrides
from hfsavefix.ranks.session import Session


class TrainerCheckpoint:
    """A checkpoint under way. Trainer's calls to rotate and to push wait until it is committed."""

    def __init__(
        self, trainer: Trainer, trial: object, timeout: float | None, has_ended: Callable[[], bool] | None
    ) -> None:
        """Under `auto_resume`, `has_ended` tells the record whether this is the run's last step."""
        self.trainer, self.folder, self._has_ended = trainer, trainers.checkpoint_folder(trainer, trial), has_ended
        session = trainers.session_of(trainer, timeout)
        self.all_ranks_commit = session.size == 1 or _all_ranks_come(trainer, trial, session)
        self._session = session if self.all_ranks_commit else Session()
        is_overridden = trainers.has_an_override(trainer) or not overrides.are_stock_methods(trainer, "save_model")
        self.may_mark_late = (
            self.all_ranks_commit and is_overridden
        )  # an override may expect to make the folder itself
        self._postponed: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        """Surrounds upstream's `_save_checkpoint`. Collective if `all_ranks_commit`."""
        with committing.meeting(self._session, "_save_checkpoint()", self.folder):
            with self._marked(), context.entered(Context(Kind.CHECKPOINT, self.trainer, self.folder, self._postponed)):
                yield
            with context.entered(Context(Kind.CHECKPOINT, self.trainer, self.folder)):
                for call in self._postponed:
                    call()

    @contextlib.contextmanager
    def _marked(self) -> Iterator[None]:
        trainer, args = self.trainer, self.trainer.args
        if not self.all_ranks_commit:
            with committing.marked(self.folder, replacing.TRAINERS) if args.should_save else contextlib.nullcontext():
                yield
            return
        write = committing.Write(
            self.folder,
            replacing.TRAINERS,
            # Without the optimizer and the RNG, only a rank that saves writes to its disk.
            leads_its_node=args.should_save or not (args.save_only_model or args.local_process_index),
            run=functools.partial(lineage.run_of, trainer, self.folder.parent),
            facts=self._facts,
            has_nan=functools.partial(facts.has_nan, [trainers.model_of(trainer)]),
        )
        with committing.protected(write, self._session, self.may_mark_late) as self._mark_late:
            yield

    def postpone(self, method: Callable, *args: object, **kwargs: object) -> None:
        """Notes a call to rotate or to push. It is a hook on the Trainer, so that an override's own work waits too."""
        self._postponed.append(functools.partial(method, *args, **kwargs))

    def mark_after(
        self, save_model: Callable, output_dir: str | None = None, *args: object, **kwargs: object
    ) -> object:
        """Puts the marker into a new checkpoint once an override has saved the model there."""
        result = save_model(output_dir, *args, **kwargs)
        if Path(output_dir or "").absolute() == self.folder:  # transformers 4.38 writes elsewhere, and renames that
            self._mark_late()
        return result

    def _facts(self) -> Record:
        trainer, args, state = self.trainer, self.trainer.args, self.trainer.state
        has_ended = self._has_ended() if self._has_ended else 0 < state.max_steps <= state.global_step
        return Record(
            step=trainer.state.global_step,
            backend=facts.backend_of(trainer.accelerator, trainer.model),
            ranks=args.world_size,
            batch_size=int(trainer._train_batch_size),
            states_batch_size=int(trainer.state.train_batch_size or 0),
            accumulation=int(args.gradient_accumulation_steps),
            global_batch=facts.global_batch(trainer, trainer._train_batch_size),
            loaders_global_batch=facts.global_batch(trainer, facts.loaders_batch_size(trainer)),
            experiment=lineage.experiment_of(trainer),
            output_dir=os.path.normpath(args.output_dir or ""),
            is_first=lineage.is_first(trainer, trainer.state.global_step),
            ended_at=trainer.state.global_step if has_ended else 0,
            optimizer=optimizers.class_of(trainer.optimizer),
            parameters=facts.parameter_names(trainers.model_of(trainer), trainer.optimizer),
        )


def _all_ranks_come(trainer: Trainer, trial: object, session: Session) -> bool:
    """Returns whether every rank makes this call, as when the loop asks for it or upstream has a collective."""
    is_cut = trainers.is_sharded_by_transformers(trainer.model)
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_cut or trainers.on_xla():
        return True
    stores_flos = trial is None and overrides.are_stock_methods(trainer, "store_flos")
    # Under DDP, a run in which only some ranks have hfsavefix is right as it is.
    return (stores_flos or trainers.is_asked_to_checkpoint(trainer)) and not session.inactive_ranks()


def listing_of(trainer: Trainer, folder: Path, session: Session, label: str = "") -> listing.Listing:
    """Returns the checkpoints in `folder`, as this Trainer's ranks see them."""
    args = trainer.args
    lists = args.local_process_index == 0 or args.should_save  # each node may have its own disk
    loads_in_its_own_way = not overrides.are_stock_methods(
        trainer, "_load_from_checkpoint", "_load_optimizer_and_scheduler"
    )
    return listing.Listing(folder, listing.TRAINERS, session, lists, args.process_index, loads_in_its_own_way, label)
