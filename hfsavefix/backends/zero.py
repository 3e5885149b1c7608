"""DeepSpeed ZeRO-3. A parameter is a placeholder of shape [0]; its elements lie in `ds_tensor`, a slice per rank."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hfsavefix.formats.tensors import Spec
from hfsavefix.model.weights import Claims, Gathered, Split, Weight


def claim(model: nn.Module) -> Claims:
    claims: Claims = {}
    weights: dict[int, Weight] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if getattr(parameter, "ds_tensor", None) is not None:
                claims[id(module), name] = weights.setdefault(id(parameter), _partitioned(parameter))
    return claims


def _partitioned(parameter: Any) -> Weight:
    spec = Spec(tuple(parameter.ds_shape), Spec.of(parameter).dtype)
    local, group = parameter.ds_tensor, parameter.ds_process_group
    in_memory = getattr(local, "final_location", None) != "nvme" and local.dtype == parameter.dtype  # or quantized
    if in_memory and local.ds_numel == -(-spec.numel // dist.get_world_size(group)):
        return Split(parameter, spec, local, group, local.ds_numel)
    return Gathered(parameter, spec, partial(_gather, parameter))


def _gather(parameter: Any) -> torch.Tensor:
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().clone()


@contextlib.contextmanager
def checkpoint_event(engine: Any) -> Iterator[None]:
    """Settle prefetches before, and bring persistent parameters back after, as DeepSpeed's own saves do."""
    optimizer = getattr(engine, "optimizer", None)
    getattr(optimizer, "checkpoint_event_prologue", lambda: None)()
    try:
        yield
    finally:
        getattr(optimizer, "checkpoint_event_epilogue", lambda: None)()
