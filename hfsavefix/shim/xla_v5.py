"""transformers 5 puts off creating the optimizer until XLA FSDP has wrapped the model, and then never creates it."""

from __future__ import annotations

from collections.abc import Callable

from transformers import Trainer

from hfsavefix.frontends import trainers


def prepare_for_training(wrapped: Callable, trainer: Trainer, *args: object, **kwargs: object) -> object:
    if not trainer.is_fsdp_xla_enabled:
        return wrapped(*args, **kwargs)

    def wrap_and_remember(*args: object, **kwargs: object) -> object:
        clone.model_wrapped = trainers.rebound(trainer._wrap_model, clone)(*args, **kwargs)
        return clone.model_wrapped

    def create_optimizer_first(*args: object, **kwargs: object) -> object:
        # This late, it escapes accelerator.prepare, whose optimizer would average the gradients of different shards.
        if clone.optimizer is None:
            clone.model = clone.model_wrapped
            clone.create_optimizer()
        return trainers.rebound(trainer.create_scheduler, clone)(*args, **kwargs)

    with trainers.copy_of(trainer, _wrap_model=wrap_and_remember, create_scheduler=create_optimizer_first) as clone:
        return trainers.rebound(wrapped, clone)(*args, **kwargs)
