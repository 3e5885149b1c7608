"""Which parameters have optimizer state, under `torch.distributed.checkpoint`.

torch takes every trainable parameter to have some. It gives state to a new optimizer by taking a step, which counts,
and it refuses a checkpoint that has none for a parameter that never had a gradient.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer


@contextlib.contextmanager
def at_step_zero(model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    """Surrounds a save. A new optimizer has zero moments and step counts meanwhile, and is new again afterwards.

    Stock could not load a checkpoint that had no state at all.
    """
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    if optimizer.state:
        yield
        return
    try:
        with _without_gradients(optimizer), _without_weight_decay(optimizer):
            get_optimizer_state_dict(model, optimizer)
        for slots in optimizer.state.values():
            if "step" in slots:
                slots["step"] *= 0  # a tensor or a number
        yield
    finally:
        optimizer.state.clear()


@contextlib.contextmanager
def only_for(saved: Collection[str], model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    """Surrounds a load. Meanwhile only the parameters named in `saved` are trainable, so torch asks for those."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    parameters = _parameters(optimizer)
    were_trainable = [parameter.requires_grad for parameter in parameters]
    with _without_gradients(optimizer):
        groups: Any = get_optimizer_state_dict(model, optimizer)["param_groups"]
        names = [name for group in groups for name in group["params"]]
        wanted = {parameter for name, parameter in zip(names, parameters) if name in saved}
        # An optimizer that keeps no state needs nothing. The loader judges a checkpoint of other parameters.
        if not wanted or len(wanted) != len(saved):
            yield
            return
        if wanted != optimizer.state.keys():
            optimizer.state.clear()  # the loader makes it anew
        try:
            for parameter in parameters:
                parameter.requires_grad_(parameter in wanted)
            yield
        finally:
            for parameter, was_trainable in zip(parameters, were_trainable):
                parameter.requires_grad_(was_trainable)


def _parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextlib.contextmanager
def _without_gradients(optimizer: Optimizer) -> Iterator[None]:
    """torch makes no state while a parameter has a gradient."""
    gradients = {parameter: parameter.grad for parameter in _parameters(optimizer)}
    for parameter in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


@contextlib.contextmanager
def _without_weight_decay(optimizer: Optimizer) -> Iterator[None]:
    """Adam and SGD add it to the gradient, and so to their moments."""
    decays = [(group, group["weight_decay"]) for group in optimizer.param_groups if "weight_decay" in group]
    for group, _ in decays:
        group["weight_decay"] = 0.0
    try:
        yield
    finally:
        for group, decay in decays:
            group["weight_decay"] = decay
