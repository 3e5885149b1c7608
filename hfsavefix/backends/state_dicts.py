"""What a caller's `state_dict=` holds: whole tensors, shards that can be put together, or neither."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from hfsavefix.errors import some
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory, has_pending_sign, is_view
from hfsavefix.model.tensors import Weight
from hfsavefix.storage import verify


def not_weights(inventory: Inventory, state: Mapping | None, may_gather: bool) -> str | None:
    """Describes what `state` holds in place of weights, if anything. None stands for the model's own state dict."""
    if state is None:
        # FSDP1's state_dict() gathers by itself, if the other ranks call it too.
        own = {name: weight for name, weight in inventory.weights.items() if weight.tensor is not None}
        flat = [name for name, weight in own.items() if hasattr(weight.tensor, "_fsdp_flattened") and weight.is_split]
        if flat and not may_gather:
            return _described(flat)
        state = {name: own[name].tensor for name in own.keys() - set(flat)}
        if not state:
            return None
    if not state:
        return "no tensors"
    return _described(names) if (names := sharded_names(inventory, state)) else None


def _described(names: list[str]) -> str:
    return f"placeholders or one rank's shards, not weights ({some(names, 2)})"


def sharded_names(inventory: Inventory, state: Mapping) -> list[str]:
    shapes = {name: tuple(value.shape) for name, value in state.items() if hasattr(value, "shape")}
    placeholders = set(verify.placeholders(shapes, inventory.shapes))
    names = [
        name
        for name, value in state.items()
        if name in placeholders or str(name).endswith("_flat_param") or _is_a_shard(value, inventory.weights.get(name))
    ]
    if wrappers.has_adapter(inventory.twin):  # the frozen base is not written, so it need not be there
        names = [name for name in names if name not in inventory.weights or inventory.stand_ins[name].requires_grad]
    return names


def _is_a_shard(value: Any, weight: Weight | None) -> bool:
    if any(wrappers.is_a(value, "torch", kind) for kind in ("DTensor", "ShardedTensor")):
        return True
    # FSDP1's and DeepSpeed's are plain tensors.
    own = getattr(weight.tensor, "shape", None) if weight and weight.is_split else None
    return weight is not None and own not in (None, weight.spec.shape) and getattr(value, "shape", None) == own


def is_miswritten(value: object) -> bool:
    """Returns True for a tensor that upstream's writer would get wrong."""
    if not torch.is_tensor(value) or nn.parameter.is_lazy(value):
        return False
    # Until 4.40, it takes all views of one buffer for ties, and ZeRO-1/2 keeps the parameters in one.
    confuses_views = not hasattr(transformers.modeling_utils, "_find_disjoint")
    return has_pending_sign(value) or (confuses_views and is_view(value))


def safe_to_write(model: nn.Module, state: Mapping | None) -> dict | None:
    """Returns the state with copies of the tensors that upstream's writer would get wrong, or None without any."""
    if not any(map(is_miswritten, (*model.parameters(), *model.buffers()) if state is None else state.values())):
        return None
    safe, copies = dict(model.state_dict() if state is None else state), {}
    for name, value in safe.items():
        if is_miswritten(value):
            memory = value.data_ptr(), value.shape, value.stride(), value.is_conj(), value.is_neg()  # equal for a tie
            if memory not in copies:
                copies[memory] = value.detach().to("cpu", copy=True).resolve_conj().resolve_neg()
            safe[name] = copies[memory]
    return safe


def for_one_attempt(model: nn.Module, state: Mapping) -> dict:
    """Returns a dict for upstream's writer. transformers 5 empties it, and another route may need the caller's."""
    return safe_to_write(model, state) or dict(state)


def is_the_models_own(inventory: Inventory, state: Mapping) -> bool:
    """Returns whether `state` is what `state_dict()` gives now, and not a copy, a cast or a selection."""
    is_complete = state.keys() == set(inventory.state or inventory.weights)
    return is_complete and all(_is_live(value, inventory.weights[name]) for name, value in state.items())


def _is_live(value: Any, weight: Weight) -> bool:
    if wrappers.is_a(value, "torch", "ShardedTensor") or weight.tensor is None:
        return False
    given, held = (getattr(tensor, "_local_tensor", tensor) for tensor in (value, weight.tensor))
    # Placeholders have no address to compare, but a view of one shares its storage object.
    is_shared = given.untyped_storage()._cdata == held.untyped_storage()._cdata
    return is_shared and (given.shape, given.stride(), given.dtype) == (held.shape, held.stride(), held.dtype)


def shards_in(inventory: Inventory, state: Mapping) -> tuple[dict[str, Weight], str | None]:
    """Returns the sharded tensors in `state`, and a description of any whose other parts cannot be found."""
    from hfsavefix.backends import dtensor, fsdp1

    shards, lost = {}, []
    for name in sharded_names(inventory, state):
        value, live = state[name], inventory.weights.get(name)
        if wrappers.is_a(value, "torch", "DTensor"):
            shards[name] = dtensor.weight_of(value)
        elif wrappers.is_a(value, "torch", "ShardedTensor") and (weight := fsdp1.weight_of(value)):
            shards[name] = weight
        elif live and _is_live(value, live):
            shards[name] = live
        else:
            lost.append(name)
    return shards, _described(lost) if lost else None
