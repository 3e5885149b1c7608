"""`ddp-unwrap` and `fsdp-compile`: keep Trainer's own invariant, `model` bare and `model_wrapped` wrapped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from hfsavefix.model import wrappers


@dataclass
class _Given:
    model: nn.Module
    is_prepared: bool = False


_given = WeakIdKeyDictionary()  # by Trainer, which may be unhashable


def is_only_replicated_or_compiled(model: Any) -> bool:
    if not isinstance(model, nn.Module):
        return False
    *outer, _ = wrappers.layers(model)
    kinds = ("DistributedDataParallel", "DataParallel", "OptimizedModule")
    return bool(outer) and all(any(wrappers.is_a(layer, "torch", kind) for kind in kinds) for layer in outer)


def init_with_the_bare_model(wrapped: Callable, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Trainer reads label names, loss arguments and columns off the model, so it gets the bare one from the start."""
    wrapped(trainer, wrappers.bare(model), *args, **kwargs)
    trainer.model_wrapped = model
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or getattr(trainer, "is_fsdp_xla_enabled", False):
        trainer.model = model  # these backends wrap `trainer.model` themselves, and their checkpoints match it
    else:
        _given[trainer] = _Given(model)


def wrap_model(wrapped: Callable, trainer: Any, model: Any, training: bool = True, *args: Any, **kwargs: Any) -> Any:
    """Upstream prepares only a model that is `trainer.model`. Without this: no autocast, no loss scaling, no DDP."""
    given = _given.get(trainer)
    if given is None or wrappers.bare(given.model) is not wrappers.bare(model) or not (training or given.is_prepared):
        return wrapped(trainer, model, training, *args, **kwargs)
    if not training:
        return given.model
    if not given.is_prepared:
        model = wrapped(trainer, given.model, training, *args, **kwargs)
        # evaluation_mode is accelerate's way to ask for all but a second DDP.
        given.model = trainer.accelerator.prepare_model(model, evaluation_mode=wrappers.replicates(model))
        given.is_prepared = True
    if trainer.optimizer is not None:
        trainer.optimizer = trainer.accelerator.prepare(trainer.optimizer)
    return given.model


def unwrap_model(wrapped: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    """4.39 takes any attribute called `module` for a wrapper's, and would save that submodule alone."""
    if (
        not args
        and not kwargs
        and wrappers.is_a(model, "transformers", "PreTrainedModel")
        and "module" in model._modules
    ):
        return model
    return wrapped(model, *args, **kwargs)


def extract_model(wrapped: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    """accelerate unwraps a compiled model by reassigning its `_orig_mod`. Let it do that to a copy."""
    inner = {**vars(model), **vars(model).get("_modules", {})}.get("_orig_mod")
    if inner is None:
        return _extract_around_compiled_parts(wrapped, model, *args, **kwargs)
    if wrappers.bare(inner) is inner:
        return wrapped(model, *args, **kwargs)
    copy = object.__new__(type(model))
    vars(copy).update(vars(model), _modules=dict(model._modules))
    return wrapped(copy, *args, **kwargs)


def _extract_around_compiled_parts(wrapped: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    """accelerate 1.12 expects an `_orig_mod` on any model with a compiled part, as in DDP(compile(model))."""
    try:
        return wrapped(model, *args, **kwargs)
    except KeyError as error:
        if error.args != ("_orig_mod",):
            raise
    holder = nn.ModuleList([model])
    vars(holder)["_orig_mod"] = model
    extracted = wrapped(holder, *args, **kwargs)
    return vars(holder)["_orig_mod"] if extracted is holder else extracted
