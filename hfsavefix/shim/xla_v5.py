"""XLA FSDP from transformers 5.3, which never creates the optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers import Trainer

from hfsavefix.model.stand_ins.trainer import copy_of


def prepare_for_training(wrapped: Callable, trainer: Trainer, *args: object, **kwargs: object) -> object:
    if not trainer.is_fsdp_xla_enabled:
        return wrapped(trainer, *args, **kwargs)

    def wrap_and_remember(*args: Any, **kwargs: Any) -> object:
        clone.model_wrapped = type(trainer)._wrap_model(clone, *args, **kwargs)
        return clone.model_wrapped

    def create_optimizer_first(*args: Any, **kwargs: Any) -> object:
        # This late, it escapes accelerator.prepare, whose optimizer would average the gradients of different shards.
        if clone.optimizer is None:
            clone.model = clone.model_wrapped
            clone.create_optimizer()
        return type(trainer).create_scheduler(clone, *args, **kwargs)

    with copy_of(trainer, _wrap_model=wrap_and_remember, create_scheduler=create_optimizer_first) as clone:
        return wrapped(clone, *args, **kwargs)
