"""Puts whole tensors, which every rank has read from a checkpoint, into the live model. Each rank keeps its shard."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch

from hfsavefix.backends import shards
from hfsavefix.errors import SaveError, some
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors, Weight


@torch.no_grad()
def fill(
    model: torch.nn.Module, live: Inventory, batches: Iterable[Tensors], wanted: Collection[str], source: Path
) -> None:
    """Loads each batch of tensors under their live names, and warns if any of the `wanted` was not among them."""
    shards.free_gathered(model)
    root = next(
        (each for each in wrappers.layers(model) if wrappers.is_a(each, "torch", "FullyShardedDataParallel")), None
    )
    loaded: set[Weight] = set()
    for batch in batches:
        if wrong := [name for name, value in batch.items() if value.shape != live.weights[name].spec.shape]:
            raise other_shapes(source, wrong)
        if root is None:
            for name, value in batch.items():
                _store(live.weights[name], value)
        else:
            _load_through_fsdp1(root, batch, source)
        loaded.update(live.weights[name] for name in batch)
    if missing := [name for name in wanted if live.weights[name] not in loaded]:
        logger.warning(f"{source} is missing {some(missing)}, which keep their present values")


def other_shapes(source: Path, names: Iterable[str]) -> SaveError:
    return SaveError(f"{source}: the shape of {some(names)} is not the model's. Is it another model's checkpoint?")


def _store(weight: Weight, value: torch.Tensor) -> None:
    held: Any = weight.tensor
    if weight.store is None and wrappers.is_a(held, "torch", "DTensor"):
        held.to_local().copy_(shards.own_part(value, held.device_mesh, held.placements))
    else:
        (weight.store or held.copy_)(value)


def _load_through_fsdp1(root: Any, values: Tensors, source: Path) -> None:
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    with FullyShardedDataParallel.state_dict_type(root, StateDictType.FULL_STATE_DICT):
        unused = root.load_state_dict(values, strict=False).unexpected_keys  # each unit in turn gathers and reshards
    if unused:
        raise SaveError(f"FSDP did not load {some(unused)} from {source}. Load the adapter before training.")
