"""PEFT's `merge_and_unload` on a sharded model. It adds to what each layer holds, which may be nothing, or a copy."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from hfsavefix.backends import claiming, zero
from hfsavefix.errors import SaveError
from hfsavefix.model import wrappers
from hfsavefix.model.tensors import Weight
from hfsavefix.saving.plan import merging

T = TypeVar("T")


def guarded(tuner: nn.Module, merge: Callable[[], T]) -> T:
    claim = claiming.claim(tuner)
    layers = {id(layer): layer for unit in merging.units_of(tuner) if _has_lora(unit) for layer in unit.modules()}
    split = {place: weight for place, weight in claim.weights.items() if weight.is_split and place[0] in layers}
    held = {
        weight: getattr(layers[owner], name) for (owner, name), weight in split.items() if hasattr(layers[owner], name)
    }
    if not all(_is_here(weight, held.get(weight)) for weight in split.values()):
        raise SaveError(
            "merge_and_unload() cannot merge sharded parameters, and has changed nothing. To save the merged model, "
            "call hfsavefix.save(trainer_or_model, path, merge_lora=True) on every rank."
        )
    gathered = {weight: tensor.data for weight, tensor in held.items() if weight.is_gathered}
    result = merge()
    for weight, memory in gathered.items():
        # PEFT may have made a new tensor, which FSDP would not see.
        held[weight].data = memory.copy_(held[weight].data)
        if claim.backend is zero:
            _keep(weight)
    return result


def _has_lora(unit: nn.Module) -> bool:
    return any(wrappers.is_a(module, "peft", "BaseTunerLayer") for module in unit.modules())


def _is_here(weight: Weight, held: torch.Tensor | None) -> bool:
    """Returns whether PEFT can merge into what this rank holds. A live DTensor does its own arithmetic."""
    is_own_stage = (
        weight.cut is not None and len(weight.cut.chunks) == 1 and any(part is held for part in weight.local)
    )
    return weight.is_gathered or is_own_stage or (held is weight.tensor and wrappers.is_a(held, "torch", "DTensor"))


@torch.no_grad()
def _keep(weight: Weight) -> None:
    """Copies a gathered parameter into this rank's shard, since ZeRO-3 drops it without looking at it."""
    if weight.cut and weight.tensor is not None:
        for chunk, shard in zip(weight.cut.held_by(dist.get_rank()), weight.local):
            shard.copy_(weight.tensor.reshape(-1)[chunk.box])
