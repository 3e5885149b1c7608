"""The wrappers of resume and load-best, and of the saves that those need more from."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState, TrainingArguments

from hfsavefix import trainers
from hfsavefix.checkpoints import prompt_encoders, state_json
from hfsavefix.resume import distributed_state, restore
from hfsavefix.shim import pins, registry


def _restored(trainer: Trainer, model: Any, folder: Path) -> bool:
    if trainers.on_sagemaker() or trainer.is_deepspeed_enabled:
        return False
    if trainer.is_fsdp_enabled:
        from hfsavefix.resume import fsdp_state  # not every build of torch has FSDP

        return registry.is_on("fsdp-resume") and fsdp_state.load_model(trainer, model, folder, pins.holds)
    # Even where upstream saves cleanly, an older checkpoint may have prefixes.
    prefixes = registry.verdict("ddp-unwrap") is not None or registry.is_on("xla-fsdp")
    renames = registry.is_on("load-best") or (registry.is_on("safe-checkpoint") and _is_cut(model))
    return restore.restore(model, folder, prefixes, renames, restore.has_its_own_way(trainer))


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


def save_checkpoint(
    wrapped: Callable, trainer: Trainer, model: object, trial: object, *args: object, **kwargs: object
) -> object:
    result = wrapped(trainer, model, trial, *args, **kwargs)
    if trainers.has_stock_checkpoints(trainer):
        prompt_encoders.save(trainer, trainers.checkpoint_folder(trainer, trial))
    return result


def save_state(wrapped: Callable, state: TrainerState, *args: object, **kwargs: object) -> object:
    return wrapped(state_json.with_plain_values(state), *args, **kwargs)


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
