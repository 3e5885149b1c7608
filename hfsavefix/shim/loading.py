"""The wrappers of resume and load-best."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from transformers import Trainer

from hfsavefix.frontends import restore, trainers
from hfsavefix.shim import registry


def _restored(trainer: Trainer, folder: str | None) -> bool:
    if trainers.on_sagemaker():
        return False
    # Even where upstream saves cleanly, an older checkpoint may have prefixes.
    prefixes = registry.verdict("ddp-unwrap") is not None or registry.is_on("xla-fsdp")
    return restore.restore(trainer, Path(folder or ""), prefixes, renames=registry.is_on("load-best"))


def load_from_checkpoint(
    wrapped: Callable, trainer: Trainer, resume_from_checkpoint: str, *args: object, **kwargs: object
) -> None:
    if not _restored(trainer, resume_from_checkpoint):
        wrapped(resume_from_checkpoint, *args, **kwargs)


def load_best_model(wrapped: Callable, trainer: Trainer) -> None:
    if not _restored(trainer, trainer.state.best_model_checkpoint):
        wrapped()
