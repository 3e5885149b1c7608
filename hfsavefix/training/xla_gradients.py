"""The gradients of XLA FSDP v1. Each rank holds a different shard of them, and accelerate takes these for copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from accelerate.state import GradientState
from torch import Tensor, nn

from hfsavefix.model import wrappers


class _AlreadyReduced(GradientState):
    """accelerate's shared state, except that it never asks for gradients to be averaged over the ranks."""

    @property
    def is_xla_gradients_synced(self) -> bool:
        return True

    @is_xla_gradients_synced.setter
    def is_xla_gradients_synced(self, value: bool) -> None:
        self._is_xla_gradients_synced = value  # shared with other optimizers, so a step must still clear it


class XlaGradients:
    """Holds the hooks on two methods of a Trainer's accelerator."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def prepare_optimizer(self, wrapped: Callable, *args: object, **kwargs: object) -> object:
        """Leaves the gradients as FSDP reduced them, both in the optimizer's step and in accelerate's clipping."""
        optimizer = wrapped(*args, **kwargs)
        # From transformers 5.3, `trainer.model` is not yet the wrapper here. v1 marks the shards that it makes.
        if any(getattr(each, "_is_sharded", False) for group in optimizer.param_groups for each in group["params"]):
            optimizer.gradient_state = _AlreadyReduced()
        return optimizer

    def clip_grad_norm(
        self, wrapped: Callable, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
    ) -> object:
        """Clips by the norm over the shards of all ranks, and returns that norm."""
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        fsdp = _fsdp_around(self.trainer.model)
        # FSDP can only clip all of its parameters together.
        if fsdp is None or {each for each in given if each.grad is not None} != set(fsdp.params_with_grad):
            return wrapped(given, max_norm, norm_type)
        self.trainer.accelerator.unscale_gradients()
        return fsdp.clip_grad_norm_(max_norm, norm_type, fsdp.sharding_groups)


def of(trainer: Any) -> XlaGradients | None:
    is_sharded = getattr(trainer, "is_fsdp_xla_enabled", False) or _fsdp_around(trainer.model) is not None
    return XlaGradients(trainer) if is_sharded else None


def _fsdp_around(model: nn.Module) -> Any:
    """Returns the model's v1 wrapper, or None."""
    layers = wrappers.layers(model)
    return next((layer for layer in layers if wrappers.is_a(layer, "torch_xla", "XlaFullyShardedDataParallel")), None)
