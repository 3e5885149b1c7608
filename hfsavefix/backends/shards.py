"""Prepares a live model's shards for a load."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from hfsavefix.model import wrappers


def own_part(value: torch.Tensor, mesh: Any, placements: tuple[Any, ...]) -> torch.Tensor:
    """Returns this rank's shard of a tensor that every rank has. Collective before torch 2.7."""
    from torch.distributed.tensor import distribute_tensor

    alone = {"src_data_rank": None} if "src_data_rank" in inspect.signature(distribute_tensor).parameters else {}
    return distribute_tensor(value, mesh, placements, **alone).to_local()


def free_gathered(model: torch.nn.Module) -> None:
    """Frees the gathered copies that FSDP2 keeps after a forward pass, which a load would leave stale."""
    for module in model.modules():
        if wrappers.is_a(module, "torch", "FSDPModule"):
            module.reshard()  # type: ignore[operator]
