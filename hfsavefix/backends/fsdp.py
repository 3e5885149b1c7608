"""FSDP1 and FSDP2. Shards are read where they lie, so the plugin's state dict type plays no part."""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import Any

import torch
from torch import nn

from hfsavefix.errors import SaveError
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import wrappers
from hfsavefix.model.arena import Allocate
from hfsavefix.model.weights import Claims, Gathered, Split, Transfer, Weight
from hfsavefix.ranks.ranks import Ranks


def claim(model: nn.Module) -> Claims:
    claims: Claims = {}
    held = {(id(module), name): tensor for module in model.modules() for name, tensor in module._parameters.items()}
    for module in model.modules():
        if wrappers.is_a(module, "torch", "FullyShardedDataParallel"):
            claims = {**_buffers(module), **claims, **_flat_parameters(module._handle)}
        elif wrappers.is_a(module, "torch", "FSDPModule"):
            held.update(_shards_behind_gathered_parameters(module._get_fsdp_state()))
    dtensors: dict[int, Weight] = {}
    for place, tensor in held.items():
        if wrappers.is_a(tensor, "torch", "DTensor"):
            claims[place] = dtensors.setdefault(id(tensor), _dtensor(tensor))
    return claims


def _shards_behind_gathered_parameters(state: Any) -> dict[tuple[int, str], Any]:
    """After a forward pass, FSDP2 may leave low-precision copies in the modules.

    Resharding them would be simpler, but done on one rank alone it puts the ranks' next all-gathers out of step.
    """
    shards = {}
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for parameter in (parameter for group in groups if group for parameter in group.fsdp_params):
        if parameter.sharded_state.name != "SHARDED":
            info = parameter._module_info
            for module, name in zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names]):
                shards[id(module), name] = parameter.sharded_param
    return shards


def _flat_parameters(handle: Any) -> Claims:
    if handle is None:
        return {}
    flat = handle.flat_param
    if any(flat._param_extensions):
        raise SaveError("FSDP1 over tensor parallelism is not supported; use the backend's own checkpoint")
    local = getattr(flat, "_local_shard", flat).detach()  # the full-precision shard; set by the first forward
    offsets, offset = [], 0
    for numel, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask):
        if not is_padding:
            offsets.append(offset)
        offset += numel
    claims: Claims = {}
    for index, (info, offset) in enumerate(zip(flat._param_infos, offsets)):
        spec = Spec(tuple(flat._shapes[index]), Spec.of(local).dtype)
        original = flat._params[index] if flat._params else flat
        if handle.uses_sharded_strategy:
            weight: Weight = Split(original, spec, local, handle.process_group, local.numel(), offset)
        else:
            weight = Weight(
                local[offset : offset + spec.numel].view(spec.shape).requires_grad_(original.requires_grad)
            )
        if hasattr(flat, "_contiguities") and not flat._contiguities[index]:
            weight = _Strided(weight, flat._strides[index])
        claims[id(info.module), info.param_name] = weight
    for info in flat._shared_param_infos:
        claims[id(info.module), info.param_name] = claims[id(info.prim_module), info.prim_param_name]
    return claims


class _Strided(Weight):
    """FSDP1 flattens a channels-last parameter in memory order."""

    def __init__(self, flat: Weight, stride: tuple[int, ...]) -> None:
        super().__init__(flat.tensor, flat.spec)
        self.flat, self.stride, self.is_split, self.group = flat, stride, flat.is_split, flat.group

    def start(self, ranks: Ranks, allocate: Allocate) -> Transfer:
        transfer = self.flat.start(ranks, allocate)

        def result() -> torch.Tensor | None:
            tensor = transfer.result()
            return None if tensor is None else tensor.as_strided(self.spec.shape, self.stride)

        return Transfer(result, transfer.operations)


def _buffers(unit: Any) -> Claims:
    """Mixed precision casts buffers in place; they are saved in the dtype they had."""
    from torch.distributed.fsdp._common_utils import clean_tensor_name

    claims: Claims = {}
    for path, buffer in unit.named_buffers():
        dtype = unit._buffer_name_to_orig_dtype.get(clean_tensor_name(path), buffer.dtype)
        if dtype != buffer.dtype:
            owner, _, name = path.rpartition(".")
            spec = dataclasses.replace(Spec.of(buffer), dtype=str(dtype).removeprefix("torch."))
            claims[id(unit.get_submodule(owner)), name] = Weight(buffer, spec)
    return claims


def _dtensor(tensor: Any) -> Weight:
    spec, local, mesh = Spec.of(tensor), tensor._local_tensor, tensor.device_mesh
    cuts = [(axis, placement) for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if len(cuts) == 1 and type(cuts[0][1]).__name__ == "Shard" and cuts[0][1].dim == 0 and type(local) is torch.Tensor:
        rows = math.ceil(spec.shape[0] / mesh.size(cuts[0][0]))
        return Split(tensor, spec, local, mesh.get_group(cuts[0][0]), rows * math.prod(spec.shape[1:]))
    return Gathered(tensor, spec, partial(_full_tensor, tensor))


def _full_tensor(tensor: Any) -> torch.Tensor:
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
