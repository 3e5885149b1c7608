"""The wrappers of resume and load-best."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hfsavefix.frontends import backend, restore
from hfsavefix.shim import registry


def _restored(trainer: Any, folder: Any) -> bool:
    if backend.unsupported_because(trainer):
        return False
    # Even where upstream saves cleanly, an older checkpoint may have prefixes.
    prefixes = registry.verdict("ddp-unwrap") is not None or registry.is_on("xla-fsdp")
    return restore.restore(trainer, Path(folder), prefixes, renames=registry.is_on("load-best"))


def load_from_checkpoint(
    wrapped: Callable, trainer: Any, resume_from_checkpoint: Any, *args: Any, **kwargs: Any
) -> None:
    if not _restored(trainer, resume_from_checkpoint):
        wrapped(resume_from_checkpoint, *args, **kwargs)


def load_best_model(wrapped: Callable, trainer: Any) -> None:
    if not _restored(trainer, trainer.state.best_model_checkpoint):
        wrapped()
