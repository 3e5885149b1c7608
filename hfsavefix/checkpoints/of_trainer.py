"""Trainer's checkpoints and resumes."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers import Trainer, TrainerState, TrainingArguments

from hfsavefix import context, hooks, trainers
from hfsavefix.checkpoints import catalogue, choosing, committing, facts, replacing
from hfsavefix.checkpoints.record import Record
from hfsavefix.context import Context, Kind
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.log import logger
from hfsavefix.model import optimizers, overrides
from hfsavefix.ranks.session import Session

_LOADERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler")


@contextlib.contextmanager
def protected(trainer: Trainer, trial: object, timeout: float | None) -> Iterator[None]:
    """Surrounds upstream's `_save_checkpoint`. Its calls to rotate and to push wait for the commit."""
    args, folder = trainer.args, trainers.checkpoint_folder(trainer, trial)
    session = trainers.session_of(trainer, timeout)
    has_a_record = session.size == 1 or _all_ranks_come(trainer, trial, session)
    steps: contextlib.AbstractContextManager[Callable[[], None] | None]
    is_overridden = trainers.has_an_override(trainer) or not overrides.are_trainers(trainer, "save_model")
    if not has_a_record:
        session, steps = Session(), committing.marked(folder) if args.should_save else contextlib.nullcontext()
    else:
        # Without the optimizer and the RNG, only a rank that saves writes to its disk.
        leads = args.should_save or not (args.save_only_model or args.local_process_index)
        run, described = functools.partial(facts.run_of, trainer, folder.parent), functools.partial(_facts, trainer)
        has_nan = functools.partial(facts.has_nan, [trainers.model_of(trainer)])
        checkpoint = committing.Checkpoint(folder, replacing.TRAINERS, leads, run, described, has_nan)
        steps = committing.protected(checkpoint, session, may_wait=is_overridden)
    postponed: list[Callable[[], object]] = []
    with committing.meeting(session, "_save_checkpoint()", folder):
        with (
            steps as mark,
            context.entered(Context(Kind.CHECKPOINT, trainer, folder, postponed)),
            _postponing(trainer, postponed),
            _after_save_model(trainer, folder, mark) if mark and is_overridden else contextlib.nullcontext(),
        ):
            yield
        facts.start_of(trainer).written.extend([folder] * has_a_record)
        with context.entered(Context(Kind.CHECKPOINT, trainer, folder)):
            for call in postponed:
                call()


def _after_save_model(
    trainer: Trainer, folder: Path, action: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    def save_model(wrapped: Callable, output_dir: str | None = None, *args: object, **kwargs: object) -> object:
        result = wrapped(output_dir, *args, **kwargs)
        if Path(output_dir or "").absolute() == folder:  # transformers 4.38 writes elsewhere, and renames that
            action()
        return result

    return hooks.wrapping(trainer, save_model=save_model)


def _facts(trainer: Trainer) -> Record:
    args, is_cut = trainer.args, trainers.is_cut_by_transformers(trainer.model)
    return Record(
        step=trainer.state.global_step,
        backend="distributed" if is_cut else facts.backend_of(trainer.accelerator),
        ranks=args.world_size,
        batch_size=int(trainer._train_batch_size),
        states_batch_size=int(trainer.state.train_batch_size or 0),
        accumulation=int(args.gradient_accumulation_steps),
        global_batch=facts.global_batch(trainer, trainer._train_batch_size),
        loaders_global_batch=facts.global_batch(trainer, facts.loaders_batch_size(trainer)),
        ended_at=trainer.state.global_step if facts.start_of(trainer).has_ended() else 0,
        optimizer=optimizers.class_of(trainer.optimizer),
        parameters=facts.parameter_names(trainers.model_of(trainer), trainer.optimizer),
    )


def _postponing(trainer: Trainer, postponed: list[Callable[[], object]]) -> contextlib.AbstractContextManager[None]:
    """Notes the calls to rotate and to push. On the instance, so that an override's own work waits too."""

    def note(method: Callable, *args: object, **kwargs: object) -> None:
        postponed.append(functools.partial(method, *args, **kwargs))

    names = [name for name in ("_rotate_checkpoints", "_push_from_checkpoint") if hasattr(trainer, name)]
    return hooks.wrapping(trainer, **dict.fromkeys(names, note))


def _all_ranks_come(trainer: Trainer, trial: object, session: Session) -> bool:
    """They do if the training loop asks, or if upstream's checkpoint has a collective."""
    is_cut = trainers.is_cut_by_transformers(trainer.model)
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_cut or trainers.on_xla():
        return True
    stores_flos = trial is None and overrides.are_trainers(trainer, "store_flos")
    # Under DDP, a run in which only some ranks have hfsavefix is right as it is.
    return (stores_flos or trainers.is_asked_to_checkpoint(trainer)) and not session.inactive_ranks()


@contextlib.contextmanager
def resuming(trainer: Trainer, given: object, timeout: float | None) -> Iterator[object]:
    """Collective. Surrounds `train`, and yields what that gets in place of `resume_from_checkpoint`."""
    is_named = bool(given) and isinstance(given, (str, os.PathLike))
    asked = Path(given) if is_named else None  # type: ignore[arg-type]
    chosen = _chosen(trainer, asked, timeout) if is_named or given is True else None
    facts.note_start(trainer, chosen)
    with hooks.calling_first(trainer, _FindsTheBest(chosen)) if chosen else contextlib.nullcontext():
        yield given if chosen in (None, asked) else str(chosen)


def chooser_for(trainer: Trainer, folder: Path, session: Session) -> choosing.Chooser:
    args = trainer.args
    lists = args.local_process_index == 0 or args.should_save  # each node may have its own disk
    has_own_loader = not overrides.are_trainers(trainer, *_LOADERS)
    return choosing.Chooser(folder, choosing.TRAINERS, session, lists, args.process_index, has_own_loader)


def _chosen(trainer: Trainer, asked: Path | None, timeout: float | None) -> Path | None:
    session, output_dir = trainers.session_of(trainer, timeout), Path(trainer.args.output_dir or "")
    chooser = chooser_for(trainer, output_dir if asked is None else asked.parent, session)
    with committing.meeting(session, "train() with resume_from_checkpoint", output_dir):
        chosen = chooser.choose(asked)
        if chosen is None:
            return None
        # Rank 0 first, since another node may share its disk.
        for turn, is_mine in (("rank 0", session.rank == 0), ("each node", chooser.lists)):
            if is_mine:
                replacing.put_back(chosen, replacing.TRAINERS)
            session.wait(f"put back by {turn}")
    if session.rank == 0 and not chooser.has_own_loader and not checkpoints.has_optimizer_state(chosen):
        logger.warning(f"{chosen} lacks the state of the optimizer or of the schedule, so neither is restored")
    return chosen


class _FindsTheBest(hooks.Callback):
    """Finds the best checkpoint beside the resumed one, if its recorded path is gone because the folder has moved."""

    def __init__(self, resumed: Path) -> None:
        self.resumed = resumed

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: object, **_: object) -> None:
        name = catalogue.best_of(self.resumed)
        if not name or os.path.isdir(folders.read_json(self.resumed / checkpoints.STATE)["best_model_checkpoint"]):
            return
        beside, run_id = self.resumed.with_name(name), catalogue.entry(self.resumed).run_id
        is_there = beside.is_dir() and run_id in ("", catalogue.entry(beside).run_id)
        if is_there:
            state.best_model_checkpoint = str(beside)
        elif args.load_best_model_at_end or args.save_total_limit == 1:  # Trainer would look for it at the end
            state.best_model_checkpoint = None
        if not is_there and state.is_world_process_zero:
            logger.warning(f"the best checkpoint, {name}, is gone, so only a better one can be loaded at the end")
