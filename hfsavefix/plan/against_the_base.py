"""Compares the model under an adapter with its base's files, for changes that this run's optimizer knows nothing of.

A pooler may have been drawn at random as the model loaded, and an earlier stage may have trained the norms.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats.tensors import Stored
from hfsavefix.log import logger
from hfsavefix.model import pieces, wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Weight
from hfsavefix.plan import architecture, base_settings, merging

CHANGE_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga")  # ways to initialise LoRA
_SAMPLED = 64  # a tensor's first elements. Of an embedding, whose rows change one by one, it is the first column


def marked(inventory: Inventory) -> Inventory:
    """Sets `requires_grad` of the stand-ins that a load of the base would not give back, unless it is another base."""
    adapted: Any = inventory.twin
    if not wrappers.has_adapter(adapted) or not inventory.stand_ins:
        return inventory
    plain = merging.without_the_adapter(adapted)
    base, stored = base_settings.base_folder(plain), {}
    with contextlib.suppress(SaveError, OSError):
        if base and not folders.read_json(base / folders.CONFIG).get("quantization_config"):
            stored = folders.read_weights(entries[0]) if (entries := folders.model_entries(base)) else {}
    if not (base and stored):
        return inventory

    weights = {id(stand_in): inventory.weights[name] for name, stand_in in inventory.stand_ins.items()}
    frozen = {name: each for name, each in plain.named_parameters() if id(each) in weights and not each.requires_grad}
    adapted_layers, rewritten = _under_the_adapter(adapted)
    tables = {id(module.weight) for module in plain.modules() if isinstance(module, nn.Embedding)}
    find = architecture.finder(plain, stored)
    differs = {
        each: not _is_as_stored(weights[id(each)], stored[found], id(each) in tables)
        for name, each in frozen.items()
        if (found := find(name)) and id(each) not in rewritten and _can_compare(weights[id(each)], stored[found])
    }
    under_adapter = [verdict for each, verdict in differs.items() if id(each) in adapted_layers]
    matrices = [verdict for each, verdict in differs.items() if each.dim() > 1]
    if any(2 * sum(verdicts) > len(verdicts) for verdicts in (under_adapter, matrices)):
        _warn_once(base)
        return dataclasses.replace(inventory, has_another_base=True)
    absent = _absent(plain, stored) & frozen.keys() if not all(map(find, frozen)) else set()
    names = collections.Counter(map(id, inventory.stand_ins.values()))
    absent = {name for name in absent if names[id(frozen[name])] == 1}  # a tie is stored under one of its names
    changed = [each for each, verdict in differs.items() if verdict]
    # If most are not found, the loader has renamed them in some way that we cannot see.
    for stand_in in changed + [frozen[name] for name in absent if 2 * len(absent) < len(frozen)]:
        stand_in.requires_grad_(stand_in.is_floating_point())
    return inventory


def _under_the_adapter(adapted: Any) -> tuple[set[int], set[int]]:
    """The ids of the parameters of the layers that it wraps; and of those that PEFT itself has changed."""
    starts = [str(getattr(config, "init_lora_weights", "")).lower() for config in adapted.peft_config.values()]
    changes_all, wrapped, rewritten = any(start.startswith(CHANGE_THE_BASE) for start in starts), set(), set()
    for layer in (module for module in adapted.modules() if wrappers.is_a(module, "peft", "BaseTunerLayer")):
        own = set(map(id, layer.get_base_layer().parameters()))
        wrapped |= own
        rewritten |= own if changes_all or layer.merged else set()
    return wrapped, rewritten


def _absent(plain: Any, stored: dict[str, Stored]) -> set[str]:
    with contextlib.suppress(SaveError, OSError, architecture.NotBuiltError):
        found = architecture.compare(plain, {name: tensor.spec for name, tensor in stored.items()})
        return {*found.missing, *found.absent_but_optional}
    return set()


def _can_compare(weight: Weight, stored: Stored) -> bool:
    """Only what this rank holds in full, as plain values."""
    if weight.is_split or weight.tensor is None or weight.tensor.is_meta or pieces.comes_whole(weight):
        return False
    are_floats = all("float" in spec.dtype and spec.itemsize > 1 for spec in (weight.spec, stored.spec))
    return are_floats and weight.spec.shape == stored.spec.shape and weight.spec.numel > 0 and stored.stride is None


def _is_as_stored(weight: Weight, stored: Stored, is_a_table: bool) -> bool:
    assert weight.tensor is not None
    live = weight.tensor.detach()
    live = (live[:, 0] if is_a_table else live[(0,) * max(live.dim() - 1, 0)].reshape(-1)[:_SAMPLED]).cpu()
    step = stored.spec.shape[1] if is_a_table else 1
    sample = _sample(stored, len(live), step, stored.path.stat().st_mtime_ns)
    # It may have been loaded in half precision, and cast up for training.
    return any(torch.equal(sample.to(via).to(live.dtype), live) for via in (live.dtype, torch.bfloat16, torch.half))


@functools.lru_cache(maxsize=4096)  # every checkpoint asks
def _sample(stored: Stored, count: int, step: int, _version: int) -> torch.Tensor:
    size = stored.spec.itemsize
    with open(stored.path, "rb") as file:
        values = (os.pread(file.fileno(), size, stored.offset + number * step * size) for number in range(count))
        return torch.frombuffer(bytearray(b"".join(values)), dtype=stored.spec.torch_dtype)


@functools.cache
def _warn_once(base: Path) -> None:
    logger.warning(
        f"the adapter names {base} as its base, but the model under it has other weights. It answers as it does now "
        "only on top of those, so keep them, or save the two as one with hfsavefix.save(..., merge_lora=True)"
    )
