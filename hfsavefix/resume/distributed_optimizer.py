"""The optimizer of a model that transformers' `DistributedConfig` has sharded. Upstream refuses to checkpoint it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments

from hfsavefix import trainers
from hfsavefix.backends import shards
from hfsavefix.errors import SaveError
from hfsavefix.model import attributes, optimizers
from hfsavefix.resume import optimizer_slots

_OPTIMIZER, _SCHEDULER = "optimizer_0", "scheduler.pt"  # as under FSDP


def is_needed(model: object) -> bool:
    """Returns whether this model's checkpoints are ours to write and to read."""
    if not trainers.is_sharded_by_transformers(model):
        return False
    try:
        from transformers.distributed import checkpoint
    except ImportError:
        return False
    return hasattr(checkpoint, "save_optimizer_distributed")


def accepted(model: object, args: object) -> contextlib.AbstractContextManager[None]:
    """Surrounds `Trainer.__init__`, which raises for such a model unless `save_only_model` is set."""
    if isinstance(args, TrainingArguments) and is_needed(model) and not (args.fsdp or args.deepspeed):
        return attributes.replaced(args, save_only_model=True)
    return contextlib.nullcontext()


def save(trainer: Trainer, folder: Path) -> None:
    from transformers.distributed.checkpoint import save_optimizer_distributed

    assert trainer.lr_scheduler is not None
    model, optimizer = _model_and_optimizer(trainer)
    with _as_save_error(folder), optimizer_slots.at_step_zero(model, optimizer):
        save_optimizer_distributed(model, optimizer, str(folder / _OPTIMIZER))
    if trainer.args.should_save:
        torch.save(trainer.lr_scheduler.state_dict(), folder / _SCHEDULER)


def load(upstream: Callable[[], object], trainer: Trainer, folder: Path) -> None:
    if not (folder / _OPTIMIZER).is_dir():  # as with `save_only_model`
        upstream()
        return
    from transformers.distributed.checkpoint import load_optimizer_distributed

    assert trainer.lr_scheduler is not None
    model, optimizer = _model_and_optimizer(trainer)
    with _as_save_error(folder), optimizer_slots.only_for(_names_with_state(folder / _OPTIMIZER), model, optimizer):
        load_optimizer_distributed(model, optimizer, str(folder / _OPTIMIZER))
    trainer.lr_scheduler.load_state_dict(torch.load(folder / _SCHEDULER, weights_only=True))


def _names_with_state(shards: Path) -> set[str]:
    from torch.distributed.checkpoint import FileSystemReader

    keys, prefix = FileSystemReader(shards).read_metadata().state_dict_metadata, "optimizer.state."
    return {key.removeprefix(prefix).rpartition(".")[0] for key in keys if key.startswith(prefix)}


def _model_and_optimizer(trainer: Trainer) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    assert trainer.model is not None
    shards.free_gathered(trainer.model)  # state is named by the parameters, and an evaluation leaves gathered copies
    return trainer.model, optimizers.inner(trainer.optimizer)


@contextlib.contextmanager
def _as_save_error(folder: Path) -> Iterator[None]:
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as error:  # raised on all ranks, and not an Exception
        cause = str(error).strip().splitlines()[-1]
        raise SaveError(f"{folder / _OPTIMIZER}: {cause}. Every rank must be able to write and read it.") from error
