"""XLA FSDP v1. FSDP v2 is a whole model behind a wrapper."""

from __future__ import annotations

import contextlib
import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfsavefix.backends import checkpoint_files, xla_runtime
from hfsavefix.errors import UnknownFormatError, some
from hfsavefix.formats import torch_zip
from hfsavefix.formats.tensors import Spec, Stored
from hfsavefix.model import tensors, wrappers
from hfsavefix.model.tensors import Claims, Taken, Weight

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

_RANK_FILES = "rank*-of-*-pytorch_model.bin"


class _Gatherer:
    """Gathers one shard at a time, and keeps the flat parameters of the current unit, which hold many tensors each.

    The graph is a bare all-gather, so shards of equal size share one compilation. Slicing happens on the host.
    """

    def __init__(self) -> None:
        self.unit: XlaFullyShardedDataParallel | None = None
        self.flat: dict[int, torch.Tensor | None] = {}

    def read(
        self, unit: XlaFullyShardedDataParallel, shard: torch.Tensor, spec: Spec, offset: int, is_wanted: bool
    ) -> torch.Tensor | None:
        if unit is not self.unit:
            self.unit, self.flat = unit, {}
        if id(shard) in self.flat:
            whole = self.flat[id(shard)]
        else:
            # As in XLA FSDP's forward: a 2-D gather avoids padding on TPUs.
            rows = shard.detach().view(-1, unit._shard_size_multiple) if unit._shard_size_multiple > 1 else shard
            gathered = unit.all_gather_op(rows.detach(), groups=unit.sharding_groups)
            xla_runtime.settle()
            whole = gathered.cpu().reshape(-1) if is_wanted else None
            if unit.flatten_parameters:
                self.flat[id(shard)] = whole
        if whole is None:
            return None
        tensor = whole[offset : offset + spec.numel].view(spec.shape)
        return tensor.clone() if unit.flatten_parameters else tensor


def _store(unit: XlaFullyShardedDataParallel, shard: torch.Tensor, offset: int, value: torch.Tensor) -> None:
    local = shard.detach().cpu().reshape(-1).clone()
    first = unit.rank * local.numel()
    begin, end = max(offset, first), min(offset + value.numel(), first + local.numel())
    if begin < end:
        local[begin - first : end - first] = value.reshape(-1)[begin - offset : end - offset]
    shard.copy_(local.view(shard.shape))
    unit._free_full_params()  # the root unit keeps gathered copies


def claim(model: nn.Module) -> Taken | None:
    units = [module for module in model.modules() if wrappers.is_a(module, "torch_xla", "XlaFullyShardedDataParallel")]
    if not units:
        return None
    gatherer = _Gatherer()
    claims = {place: weight for unit in units for place, weight in _parameters(unit, gatherer).items()}
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and hasattr(buffer, "_orig_dtype"):
                dtype = str(buffer._orig_dtype).removeprefix("torch.")
                claims[id(module), name] = Weight(Spec(tuple(buffer.shape), dtype), buffer)
    return Taken(claims)


def _parameters(unit: XlaFullyShardedDataParallel, gatherer: _Gatherer) -> Claims:
    def weight(shard: torch.Tensor, shape: torch.Size, offset: int) -> Weight:
        spec = Spec(tuple(shape), Spec.of(shard).dtype)
        gather, store = partial(gatherer.read, unit, shard, spec, offset), partial(_store, unit, shard, offset)
        return Weight(spec, shard, is_split=True, gather=gather, store=store)

    claims: Claims = {}
    ties = list(unit.shared_full_param_infos)
    for (_, module, name), full, shard in zip(unit.full_param_infos, unit.full_params, unit.sharded_params):
        if not unit.flatten_parameters:
            claims[id(module), name] = weight(shard, shard._orig_size, 0)
            continue
        offset = 0
        for (_, owner, attribute), shape in zip(full._param_infos, full._param_shapes):
            claims[id(owner), attribute] = weight(shard, shape, offset)
            offset += shape.numel()
        ties += full._shared_param_infos
    for _, _, module, name, first_module, first_name in ties:
        claims[id(module), name] = claims[id(first_module), first_name]
    return claims


def reading(model: nn.Module, gathers: bool) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext()


def rescue(model: Any, folder: Path) -> None:
    import torch_xla.core.xla_model as xm

    shard = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
    xm.save(shard, str(folder / f"rank{model.rank}-of-{model.world_size}-pytorch_model.bin"), master_only=False)


def find_checkpoints(folder: Path) -> list[tuple[str, Path]]:
    return [("XLA FSDP rank files", folder)] if any(folder.glob(_RANK_FILES)) else []


def read_checkpoint(path: Path) -> dict[str, Weight]:
    with checkpoint_files.understood(path, "an XLA FSDP checkpoint"):
        size, *others = {int(file.name.split("-")[2][:5]) for file in path.glob(_RANK_FILES)}
        if others:
            raise UnknownFormatError(
                f"{path} has the files of runs on {some([size, *others])} ranks, and it is ambiguous which is the "
                "later. Move the others away."
            )
        files = [path / f"rank{rank}-of-{size}-pytorch_model.bin" for rank in range(size)]
        checkpoint_files.require(files)
        ranks = [torch_zip.read(file) for file in files]
        metadata = ranks[0]["shard_metadata"]

        weights = {}
        for key, stored in ranks[0]["model"].items():
            unit, marker, rest = key.rpartition("_fsdp_shard")
            if not marker:
                if isinstance(stored, Stored):
                    dtype = metadata.get("buffer_info", {}).get(key, {}).get("_orig_dtype")
                    weights[key] = tensors.in_runs(key, stored.spec.shape, [stored], dtype)
                continue
            info = metadata["shard_info"][unit.rstrip(".")][marker + rest]
            name = unit + info["_orig_name"]
            shapes = {name: info["_orig_size"]}
            if name in metadata["flatten_info"]:
                names, sizes, _ = metadata["flatten_info"][name]
                shapes = {unit + inner: shape for inner, shape in zip(names, sizes)}
            shards, offset = [rank["model"][key] for rank in ranks], 0
            for name, shape in shapes.items():
                weights[name] = tensors.in_runs(name, shape, tensors.stretch(shards, offset, math.prod(shape)))
                offset += math.prod(shape)
        return weights
