"""The wrappers of resume and load-best."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import Trainer, TrainingArguments

from hfsavefix import trainers
from hfsavefix.resume import distributed_state, restore
from hfsavefix.shim import pins, registry

if TYPE_CHECKING:
    import torch
    from accelerate import Accelerator
    from accelerate.utils import FullyShardedDataParallelPlugin as Plugin


def _restored(trainer: Trainer, model: Any, folder: Path) -> bool:
    if trainers.on_sagemaker() or trainer.is_deepspeed_enabled:
        return False
    if trainer.is_fsdp_enabled:
        from hfsavefix.resume import fsdp_state  # not every build of torch has FSDP

        return registry.is_on("fsdp-resume") and fsdp_state.load_model(trainer, model, folder, pins.holds)
    # Even where upstream saves cleanly, an older checkpoint may have prefixes.
    prefixes = registry.verdict("ddp-unwrap") is not None or registry.is_on("xla-fsdp")
    renames = registry.is_on("load-best") or (registry.is_on("safe-checkpoint") and _is_cut(model))
    return restore.restore(model, folder, prefixes, renames)


def load_from_checkpoint(
    wrapped: Callable, trainer: Trainer, resume_from_checkpoint: str, model: object = None, **newer: object
) -> None:
    if not _restored(trainer, trainer.model if model is None else model, Path(resume_from_checkpoint)):
        wrapped(trainer, resume_from_checkpoint, model, **newer)


def load_best_model(wrapped: Callable, trainer: Trainer) -> None:
    best = Path(trainer.state.best_model_checkpoint or "")
    if not _restored(trainer, trainer.model, best):
        if registry.is_on("load-best"):
            restore.require_weights(trainer, best)
        wrapped(trainer)


def load_fsdp_optimizer(
    wrapped: Callable,
    plugin: Plugin,
    accelerator: Accelerator,
    optimizer: torch.optim.Optimizer,
    model: torch.nn.Module,
    folder: str,
    **newer: object,
) -> None:
    from hfsavefix.resume import fsdp_state

    if not fsdp_state.load_optimizer(plugin, optimizer, model, Path(folder), pins.holds):
        wrapped(plugin, accelerator, optimizer, model, folder, **newer)


def _is_cut(model: object) -> bool:
    """By `DistributedConfig`, so that its checkpoints are ours to write and read."""
    return trainers.is_cut_by_transformers(model) and distributed_state.can_be_checkpointed()


def init(wrapped: Callable, trainer: Trainer, model: object = None, *args: object, **kwargs: object) -> None:
    settings = args[0] if args else kwargs.get("args")
    if not (isinstance(settings, TrainingArguments) and _is_cut(model)) or settings.fsdp or settings.deepspeed:
        return wrapped(trainer, model, *args, **kwargs)
    with distributed_state.accepted(settings):
        return wrapped(trainer, model, *args, **kwargs)


def save_optimizer(wrapped: Callable, trainer: Trainer, output_dir: str) -> None:
    if _is_cut(trainer.model):
        return distributed_state.save(trainer, Path(output_dir))
    return wrapped(trainer, output_dir)


def load_optimizer(wrapped: Callable, trainer: Trainer, checkpoint: str | None) -> None:
    if checkpoint is None or not (_is_cut(trainer.model) and distributed_state.load(trainer, Path(checkpoint))):
        wrapped(trainer, checkpoint)


def skip_first_batches(wrapped: Callable, dataloader: object, *args: object, **kwargs: object) -> object:
    """Older releases of accelerate forget the epoch here, so a resume in a later epoch reads the first one's order."""
    rest = wrapped(dataloader, *args, **kwargs)
    if hasattr(rest, "iteration") and hasattr(dataloader, "iteration"):
        rest.iteration = dataloader.iteration
    return rest
