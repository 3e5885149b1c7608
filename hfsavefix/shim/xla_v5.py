"""transformers 5 puts off creating the optimizer until XLA FSDP has wrapped the model, and then never creates it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hfsavefix.frontends.swapping import swapped


def prepare_for_training(wrapped: Callable, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not trainer.is_fsdp_xla_enabled:
        return wrapped(*args, **kwargs)
    wrap_model, create_scheduler = trainer._wrap_model, trainer.create_scheduler

    def wrap_and_remember(*args: Any, **kwargs: Any) -> Any:
        trainer.model_wrapped = wrap_model(*args, **kwargs)
        return trainer.model_wrapped

    def create_optimizer_first(*args: Any, **kwargs: Any) -> Any:
        # This late, it escapes accelerator.prepare, whose optimizer would average the gradients of different shards.
        if trainer.optimizer is None:
            trainer.model = trainer.model_wrapped
            trainer.create_optimizer()
        return create_scheduler(*args, **kwargs)

    with swapped(trainer, _wrap_model=wrap_and_remember, create_scheduler=create_optimizer_first):
        return wrapped(*args, **kwargs)
