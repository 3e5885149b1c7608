"""The wrappers of resume and load-best."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import Trainer, TrainingArguments

from hfsavefix import trainers
from hfsavefix.resume import distributed_state, restore
from hfsavefix.shim import registry, unwrapping, xla_before_4_45

if TYPE_CHECKING:
    import torch
    from accelerate import Accelerator
    from accelerate.utils import FullyShardedDataParallelPlugin as Plugin


def _restored(trainer: Trainer, folder: Path) -> bool:
    if trainers.on_sagemaker() or trainer.is_deepspeed_enabled:
        return False
    if trainer.is_fsdp_enabled:
        from hfsavefix.resume import fsdp_state  # not every build of torch has FSDP

        return registry.is_on("fsdp-resume") and fsdp_state.load_model(trainer, folder)
    # Even where upstream saves cleanly, an older checkpoint may have prefixes.
    prefixes = registry.verdict("ddp-unwrap") is not None or registry.is_on("xla-fsdp")
    renames = registry.is_on("load-best") or _is_cut(trainer.model)
    return restore.restore(trainer, folder, prefixes, renames)


def load_from_checkpoint(
    wrapped: Callable, trainer: Trainer, resume_from_checkpoint: str, *args: object, **kwargs: object
) -> None:
    if not _restored(trainer, Path(resume_from_checkpoint)):
        wrapped(resume_from_checkpoint, *args, **kwargs)


def load_best_model(wrapped: Callable, trainer: Trainer) -> None:
    best = Path(trainer.state.best_model_checkpoint or "")
    if not _restored(trainer, best):
        if registry.is_on("load-best"):
            restore.require_weights(trainer, best)
        wrapped()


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

    if not fsdp_state.load_optimizer(plugin, optimizer, model, Path(folder)):
        wrapped(plugin, accelerator, optimizer, model, folder, **newer)


def _is_cut(model: object) -> bool:
    """By `DistributedConfig`, and its checkpoints are ours to write and read."""
    is_on = registry.is_on("safe-checkpoint")
    return is_on and distributed_state.is_cut(model) and distributed_state.can_be_checkpointed()


# A method takes one wrapper, so each of these passes on to the other fix that needs the same method.


def init(wrapped: Callable, trainer: Trainer, model: object = None, *args: object, **kwargs: object) -> None:
    def build() -> None:
        if registry.is_on("ddp-unwrap"):
            return unwrapping.init(wrapped, trainer, model, *args, **kwargs)
        return wrapped(model, *args, **kwargs)

    settings = args[0] if args else kwargs.get("args")
    if not (isinstance(settings, TrainingArguments) and _is_cut(model)) or settings.fsdp or settings.deepspeed:
        return build()
    with distributed_state.accepted(settings):
        return build()


def save_optimizer(wrapped: Callable, trainer: Trainer, output_dir: str) -> None:
    if _is_cut(trainer.model):
        return distributed_state.save(trainer, Path(output_dir))
    if registry.is_on("xla-fsdp"):
        return xla_before_4_45.save_optimizer(wrapped, trainer, output_dir)
    return wrapped(output_dir)


def load_optimizer(wrapped: Callable, trainer: Trainer, checkpoint: str | None) -> None:
    if checkpoint is not None and _is_cut(trainer.model) and distributed_state.load(trainer, Path(checkpoint)):
        return None
    if registry.is_on("xla-fsdp"):
        return xla_before_4_45.load_optimizer(wrapped, trainer, checkpoint)
    return wrapped(checkpoint)


def skip_first_batches(wrapped: Callable, dataloader: object, *args: object, **kwargs: object) -> object:
    """Older releases of accelerate forget the epoch here, so a resume in a later epoch reads the first one's order."""
    if registry.is_on("xla-fsdp"):
        rest = xla_before_4_45.skip_first_batches(wrapped, dataloader, *args, **kwargs)
    else:
        rest = wrapped(dataloader, *args, **kwargs)
    if registry.is_on("safe-checkpoint") and hasattr(rest, "iteration") and hasattr(dataloader, "iteration"):
        rest.iteration = dataloader.iteration
    return rest
