"""`safe-checkpoint`: the wrappers around writing, rotating and choosing checkpoints."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

from hfsavefix import trainers
from hfsavefix.checkpoints import choosing, committing
from hfsavefix.plan import planning
from hfsavefix.ranks.store import StoreRanks
from hfsavefix.shim import fixes, registry, saving
from hfsavefix.trainers import Folder

if TYPE_CHECKING:
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback

# How long a rank waits for others that may never come, before it goes on alone.
CHECKPOINT_GRACE_SECONDS = 3.0
RESUME_GRACE_SECONDS = 60.0
_SIGNED_IN = "hfsavefix/checkpointing"


class _Writing(NamedTuple):
    trainer: Trainer
    folder: Path
    commit: Callable[[], None]  # collective; does nothing the second time


_writing: ContextVar[_Writing | None] = ContextVar("writing", default=None)
_terminated_at: weakref.WeakKeyDictionary[JITCheckpointCallback, int] = weakref.WeakKeyDictionary()


def _is_ours(trainer: Trainer) -> bool:
    return registry.is_on("safe-checkpoint") and not (trainers.is_neuron(trainer) or trainers.on_sagemaker())


def train(
    wrapped: Callable, trainer: Trainer, resume_from_checkpoint: object = None, *args: object, **kwargs: object
) -> object:
    if _is_ours(trainer):
        ranks = trainers.all_ranks(trainer, None)
        if isinstance(ranks, StoreRanks):
            ranks.append(_SIGNED_IN, f"{ranks.rank} ")
        resume_from_checkpoint = _chosen(trainer, resume_from_checkpoint)
    if registry.is_on(*fixes.SAVING):
        return saving.train(wrapped, trainer, resume_from_checkpoint, *args, **kwargs)
    return wrapped(resume_from_checkpoint, *args, **kwargs)


def _chosen(trainer: Trainer, given: object) -> object:
    if given is not True and not (given and isinstance(given, (str, os.PathLike))):
        return given
    asked, args = None if given is True else Path(given), trainer.args
    # Alone, a rank can judge a shared disk as the others do. That keeps a job going that has hfsavefix on some ranks.
    grace = None if _needs_all_ranks(trainer) or args.save_on_each_node else RESUME_GRACE_SECONDS
    with committing.meeting(trainer, "resume", registry.options.timeout, grace) as ranks:
        lists = ranks.size == 1 or committing.keeps_a_disk(trainer)
        chosen = choosing.choose(asked, Path(args.output_dir or ""), ranks, args.process_index, lists)
    return given if chosen in (None, asked) else str(chosen)


def get_last_checkpoint(wrapped: Callable, folder: Folder) -> str | None:
    if wrapped(folder) is None:
        return None
    chosen = choosing.last(Path(folder))
    return None if chosen is None else os.path.join(folder, chosen.name)


def save_checkpoint(
    wrapped: Callable, trainer: Trainer, model: object, trial: object, *args: object, **kwargs: object
) -> object:
    if not _is_ours(trainer) or _writing.get():
        return wrapped(model, trial, *args, **kwargs)
    folder = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
    grace = None if _all_ranks_will_come(trainer, trial) else CHECKPOINT_GRACE_SECONDS
    with contextlib.ExitStack() as unfinished:
        ranks = unfinished.enter_context(committing.meeting(trainer, "checkpoint", registry.options.timeout, grace))
        unfinished.enter_context(committing.marked(trainer, folder, ranks))
        token = _writing.set(_Writing(trainer, folder, unfinished.close))
        try:
            return wrapped(model, trial, *args, **kwargs)
        finally:
            _writing.reset(token)


def _needs_all_ranks(trainer: Trainer) -> bool:
    is_cut = getattr(trainer, "is_distributed_loading_by_transformers", False)
    return trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_cut or trainers.on_xla()


def _all_ranks_will_come(trainer: Trainer, trial: object) -> bool:
    """Under DDP, rank 0 can write a checkpoint alone wherever upstream skips `store_flos`, its one collective."""
    ranks = trainers.all_ranks(trainer, None)
    if _needs_all_ranks(trainer) or not isinstance(ranks, StoreRanks):
        return True
    stores_flos = trial is None and planning.is_code_of(trainer, "store_flos", "transformers.trainer")
    signed_in = set(ranks.store.compare_set(_SIGNED_IN, "?", "?").split())  # reads; get() would wait for the key
    return (stores_flos or trainer.hp_search_backend is not None) and len(signed_in) == ranks.size


def push_from_checkpoint(wrapped: Callable, trainer: Trainer, *args: object, **kwargs: object) -> object:
    if writing := _writing.get():
        writing.commit()
    return wrapped(*args, **kwargs)


def rotate(wrapped: Callable, *args: object, **kwargs: object) -> None:
    """transformers 5's function."""
    if writing := _writing.get():
        writing.commit()
        trainer = writing.trainer
        committing.remove_torn(writing.folder, trainer.args.save_total_limit, trainer.state.best_model_checkpoint)
    wrapped(*args, **kwargs)


def rotate_method(wrapped: Callable, trainer: Trainer, *args: object, **kwargs: object) -> None:
    rotate(wrapped, *args, **kwargs)


def sort(wrapped: Callable, *args: object, **kwargs: object) -> list[str]:
    """transformers 5's function, from which rotation takes its list."""
    ordered, writing = wrapped(*args, **kwargs), _writing.get()
    if writing is None:
        return committing.counted(ordered, None, kwargs.get("best_model_checkpoint"))  # type: ignore[arg-type]
    return committing.counted(ordered, writing.folder, writing.trainer.state.best_model_checkpoint)


def sort_method(wrapped: Callable, trainer: Trainer, *args: object, **kwargs: object) -> list[str]:
    ordered, writing = wrapped(*args, **kwargs), _writing.get()
    return committing.counted(ordered, writing.folder if writing else None, trainer.state.best_model_checkpoint)


def jit_within_a_step(wrapped: Callable, callback: JITCheckpointCallback, *args: object, **kwargs: object) -> object:
    """Several ranks act on SIGTERM only at the end of a step, where they can agree."""
    return None if _shares_the_decision(callback) else wrapped(*args, **kwargs)


def jit_at_step_end(wrapped: Callable, callback: JITCheckpointCallback, *args: object, **kwargs: object) -> object:
    if _shares_the_decision(callback):
        manager = callback.jit_manager
        assert manager is not None
        accelerator = manager.trainer.accelerator
        wishes = torch.tensor(float(manager.is_checkpoint_requested), device=accelerator.device)
        if not accelerator.reduce(wishes, "sum").item():
            return None
        manager.is_checkpoint_requested = True
        _terminated_at[callback] = manager.trainer.state.global_step
    return wrapped(*args, **kwargs)


def jit_at_epoch_end(
    wrapped: Callable,
    callback: JITCheckpointCallback,
    args: TrainingArguments,
    state: TrainerState,
    control: TrainerControl,
    **kwargs: object,
) -> object:
    if not _shares_the_decision(callback):
        return wrapped(args, state, control, **kwargs)
    if _terminated_at.get(callback) == state.global_step:
        control.should_save = False  # stopping ends the epoch, whose save would tear the checkpoint just written
    return None


def _shares_the_decision(callback: JITCheckpointCallback) -> bool:
    manager = callback.jit_manager
    return manager is not None and _is_ours(manager.trainer) and manager.trainer.args.world_size > 1
