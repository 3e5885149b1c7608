"""Finds the model's parameters that an optimizer trains."""

from __future__ import annotations

from typing import Any

import torch

from hfsavefix.model import wrappers

_DEEPSPEED_GROUPS = ("bit16_groups", "fp16_groups", "bf16_groups")  # its `param_groups` hold flat copies


def inner(optimizer: Any) -> Any:
    """Strips accelerate's wrapper, whose `step` also steps the gradient scaler, or does nothing."""
    while wrappers.is_a(optimizer, "accelerate", "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def class_of(optimizer: Any) -> str:
    """Returns the class name of the optimizer inside accelerate's and DeepSpeed's wrappers."""
    while hasattr(getattr(optimizer, "optimizer", None), "param_groups"):
        optimizer = optimizer.optimizer
    return type(optimizer).__name__


def groups_of(optimizer: object) -> list[list[torch.Tensor]]:
    optimizer = inner(optimizer)
    own = next(filter(None, (getattr(optimizer, attribute, None) for attribute in _DEEPSPEED_GROUPS)), None)
    return own or [group["params"] for group in getattr(optimizer, "param_groups", ())]


def with_state(optimizer: object) -> set[int]:
    """Returns the ids of the parameters that are themselves keys of the optimizer's state."""
    held = {id(parameter) for group in groups_of(optimizer) for parameter in group}
    return {id(key) for key, slots in getattr(inner(optimizer), "state", {}).items() if slots and id(key) in held}
