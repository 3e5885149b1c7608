"""FSDP1. Each unit's parameters lie end to end in one flat buffer, of which every rank holds an equal part."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfsavefix.backends import checkpoint_files, dtensor, proofs
from hfsavefix.errors import SaveError
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import tensors, wrappers
from hfsavefix.model.tensors import Chunk, Claims, Cut, Proof, Taken, UnknownShardingError, Weight

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp._flat_param import FlatParamHandle

_LOCAL = "an FSDP local checkpoint, one flat file per rank"


def _units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if wrappers.is_a(module, "torch", "FullyShardedDataParallel")]


def claim(model: nn.Module) -> Taken | None:
    units = _units(model)
    claims: Claims = {}
    for unit in reversed(units):  # the outer unit saw a buffer first, before it was cast
        claims.update(_buffers(unit))
    for unit in units:
        claims.update(_flat_parameters(unit._handle) if unit._handle else {})
    return Taken(claims) if units else None


def _flat_parameters(handle: FlatParamHandle) -> Claims:
    flat = handle.flat_param
    if any(flat._param_extensions):
        raise UnknownShardingError("FSDP1 over tensor parallelism")
    claims: Claims = {}
    is_split, kind = handle.uses_sharded_strategy, (handle.process_group, handle._use_orig_params)
    for info, weight in zip(flat._param_infos, _in_shards(handle)):
        gather = partial(_summoned, info.module, info.param_name, weight.spec, is_split)
        proof = Proof(kind, partial(_proof_holds, handle), gather)
        claims[id(info.module), info.param_name] = dataclasses.replace(
            weight, is_gathered=_is_summoned(handle), proof=proof
        )
    for tie in flat._shared_param_infos:
        claims[id(tie.module), tie.param_name] = claims[id(tie.prim_module), tie.prim_param_name]
    return claims


def _proof_holds(like: FlatParamHandle) -> bool:
    """Checks the offsets on a small unit, sharded as `like` is, whose parameters span ranks and are padded."""
    import torch
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    shapes, dtype = [(7,), (like.world_size + 2, 5), (3, 3)], _shard(like).dtype
    small = torch.nn.Module()
    for number, shape in enumerate(shapes):
        values = proofs.pattern(shape, dtype, like.device, 50 * number)
        small.register_parameter(f"p{number}", torch.nn.Parameter(values))
    unit: Any = FullyShardedDataParallel(
        small,
        like.process_group,
        ShardingStrategy.FULL_SHARD if like.uses_sharded_strategy else ShardingStrategy.NO_SHARD,
        device_id=like.device,
        use_orig_params=like._use_orig_params,
    )
    with FullyShardedDataParallel.summon_full_params(unit, writeback=False):
        wholes = [getattr(small, f"p{number}").detach().clone() for number in range(len(shapes))]
    return all(
        proofs.holds(weight, whole) if weight.is_split else torch.equal(whole, weight.tensor)  # type: ignore[arg-type]
        for weight, whole in zip(_in_shards(unit._handle), wholes)
    )


def _is_summoned(handle: FlatParamHandle) -> bool:
    return handle._training_state.name == "SUMMON_FULL_PARAMS"


def _shard(handle: FlatParamHandle) -> torch.Tensor:
    """Returns the full-precision shard, which FSDP sets aside while the flat parameter is gathered or cast."""
    flat = handle.flat_param
    aside = getattr(flat, "_local_shard", flat)
    return (flat if Spec.of(flat) == Spec.of(aside) else aside).detach()


def _in_shards(handle: FlatParamHandle) -> list[Weight]:
    import torch.distributed as dist

    flat, shard, group = handle.flat_param, _shard(handle), handle.process_group
    holders = tuple(dist.get_process_group_ranks(group)) if handle.uses_sharded_strategy else (dist.get_rank(),)
    shard_start = holders.index(dist.get_rank()) * shard.numel()
    starts, position = [], 0
    for numel, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask):
        starts += [] if is_padding else [position]
        position += numel
    weights = []
    for index, start in enumerate(starts):
        spec = Spec(tuple(flat._shapes[index]), Spec.of(shard).dtype)
        # A channels-last parameter is flattened in memory order.
        stride = None if not hasattr(flat, "_contiguities") or flat._contiguities[index] else flat._strides[index]
        first = min(max(shard_start - start, 0), spec.numel)
        end = max(min(shard_start + shard.numel() - start, spec.numel), first)
        local = _assigned(handle, index, stride, slice(first, end))
        if local is None:
            local = shard[start + first - shard_start : start + end - shard_start]
        original = flat._params[index] if flat._params else flat
        if handle.uses_sharded_strategy:
            cut = tensors.cut_evenly((spec.numel,), 0, max(shard.numel(), 1), holders, start)
            weights.append(Weight(spec, original, is_split=True, cut=cut, local=(local,), group=group, stride=stride))
        else:
            view = local.as_strided(spec.shape, stride) if stride else local.view(spec.shape)
            weights.append(Weight(spec, view.requires_grad_(original.requires_grad)))
    return weights


def _assigned(handle: FlatParamHandle, index: int, stride: tuple[int, ...] | None, part: slice) -> torch.Tensor | None:
    """Returns this rank's part of a parameter whose values FSDP has yet to write back into the shard.

    That is so after `p.data = ema`, and inside `summon_full_params`. Reading it where it lies changes nothing.
    """
    from torch import nn

    flat = handle.flat_param
    info = flat._param_infos[index]
    live = getattr(info.module, info.param_name, None)
    if not isinstance(live, nn.Parameter) or part.start == part.stop:
        return None
    # Without original parameters, FSDP writes nothing back. bitsandbytes then leaves a view of freed memory here.
    is_own_memory = handle._use_orig_params and live.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr()
    if not (is_own_memory or _is_summoned(handle)):
        return None
    if live.shape == flat._shapes[index]:
        order = sorted(range(live.dim()), key=lambda dim: -stride[dim] if stride else dim)
        return live.detach().permute(order).reshape(-1)[part]
    if live.shape != (part.stop - part.start,):
        raise SaveError(f"{flat._fqns[index]} was given the shape {list(live.shape)}, which FSDP cannot write back")
    return live.detach()


def weight_of(value: Any) -> Weight | None:
    """Returns a `ShardedTensor`'s weight, or None if it names its holders by their place in a smaller group."""
    import torch.distributed as dist

    if dist.get_world_size(value._process_group) != dist.get_world_size():
        return None
    shards = [shard for shard in value.metadata().shards_metadata if all(shard.shard_sizes)]
    chunks = [Chunk(tuple(each.shard_offsets), tuple(each.shard_sizes), each.placement.rank()) for each in shards]
    spec = Spec(tuple(value.size()), str(value.dtype).removeprefix("torch."))
    local = tuple(shard.tensor for shard in value.local_shards())
    return Weight(spec, next(iter(local), None), True, Cut(spec.shape, tuple(chunks)), local)


def _buffers(unit: FullyShardedDataParallel) -> Claims:
    """Claims the buffers that mixed precision has cast in place, so that they are saved in the dtype they had."""
    from torch.distributed.fsdp._common_utils import clean_tensor_name

    claims: Claims = {}
    for path, buffer in unit.named_buffers():
        dtype = unit._buffer_name_to_orig_dtype.get(clean_tensor_name(path), buffer.dtype)
        if dtype != buffer.dtype:
            owner, _, name = path.rpartition(".")
            spec = dataclasses.replace(Spec.of(buffer), dtype=str(dtype).removeprefix("torch."))
            claims[id(unit.get_submodule(owner)), name] = Weight(spec, buffer)
    return claims


@contextlib.contextmanager
def reading(model: nn.Module, gathers: bool) -> Iterator[None]:
    """Has FSDP gather the whole model onto rank 0's host, as stock's save does, if the offsets are in doubt."""
    import torch
    from torch.distributed.fsdp import FullyShardedDataParallel

    is_split = all(unit._handle.uses_sharded_strategy for unit in _units(model) if unit._handle)
    with contextlib.ExitStack() as entered:
        if gathers:
            entered.enter_context(torch.no_grad())  # or the copy back to the device joins the autograd graph
            where = {"rank0_only": is_split, "offload_to_cpu": is_split}
            entered.enter_context(FullyShardedDataParallel.summon_full_params(model, writeback=False, **where))
        yield


def _summoned(module: nn.Module, name: str, spec: Spec, is_split: bool, is_wanted: bool) -> torch.Tensor | None:
    """Broadcasts a summoned parameter from rank 0, since another node's disk may need it too."""
    import torch
    import torch.distributed as dist

    from hfsavefix.ranks import transport

    if not is_split:
        return getattr(module, name).detach().clone()
    whole = torch.empty(spec.shape, dtype=spec.torch_dtype, device=transport.device_of(None))
    if dist.get_rank() == 0:
        whole.copy_(getattr(module, name).detach())
    dist.broadcast(whole.view(-1).view(torch.uint8), 0)
    return whole if is_wanted else None


def free_gathered(model: nn.Module) -> None:
    """Frees what an evaluation has left gathered, which a load into the shards would leave stale."""
    for handle in (unit._handle for unit in _units(model) if unit._handle and unit._handle.uses_sharded_strategy):
        if hasattr(handle.flat_param, "_local_shard") and not handle.needs_unshard():
            handle.reshard(True)


def rescue(model: nn.Module, folder: Path) -> None:
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        dtensor.rescue(model, folder)


def find_checkpoints(folder: Path) -> list[tuple[str, Path]]:
    """Finds local checkpoints only. Sharded ones have FSDP2's format, and its backend finds them."""
    return [(_LOCAL, folder)] if any(folder.glob("pytorch_model_fsdp*_rank*.bin")) else []


def read_checkpoint(path: Path) -> dict[str, Weight]:
    way_out = "resume it on as many ranks, with the same FSDP settings, and call save_model() after hfsavefix.apply()"
    raise checkpoint_files.not_read(path, _LOCAL, way_out)
