"""Where this rank keeps its part of each weight, and which tensor its optimizer steps for that part."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hfsavefix.backends import shards
from hfsavefix.errors import SaveError
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Weight


class Part(NamedTuple):
    """A run of a weight's elements, in row-major order."""

    start: int
    values: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Stepped:
    """A tensor in one of the optimizer's groups: a parameter, a flat buffer of several, or ZeRO's master copy."""

    tensor: torch.Tensor
    group: int
    offsets: dict[Weight, int] = dataclasses.field(default_factory=dict)  # where each one's part begins in it
    runs: dict[Weight, tuple[int, int]] = dataclasses.field(default_factory=dict)  # each part's start and length

    def add(self, weight: Weight, offset: int, start: int, count: int) -> None:
        self.offsets[weight], self.runs[weight] = offset, (start, count)

    def part_in(self, like: torch.Tensor, weight: Weight) -> Part:
        """`like` is the tensor, or one of its slots."""
        values, (start, count) = local(like), self.runs[weight]
        return Part(start, values if values.numel() == count else values.view(-1)[self.offsets[weight] :][:count])


def local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor).detach()


def fill(part: Part, source: Weight) -> None:
    if part.values.numel():
        part.values.copy_(source.read_run(part.start, part.values.numel()).view(part.values.shape))


def of_weight(name: str, weight: Weight) -> Part:
    held: Any = weight.tensor
    if wrappers.is_a(held, "torch", "DTensor") and all(map(_keeps_rows_whole, held.placements)):
        rows = _first_row(weight.spec.shape[:1], held.device_mesh, held.placements)
        return Part(rows * math.prod(weight.spec.shape[1:]), local(held))
    if not weight.is_split and weight.store is None and not held.is_meta:
        return Part(0, held.detach())
    if weight.cut and weight.cut.shape == (weight.spec.numel,) and weight.stride is None:  # FSDP1 and ZeRO-3
        return Part(next((chunk.offsets[0] for chunk in weight.cut.held_by(dist.get_rank())), 0), weight.local[0])
    raise SaveError(f"this run shards or offloads {name} in a way that hfsavefix cannot fill from another layout")


def _keeps_rows_whole(placement: Any) -> bool:
    return placement.is_replicate() or (type(placement).__name__ == "Shard" and placement.dim == 0)


@functools.lru_cache(maxsize=64)
def _first_row(rows: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]) -> int:
    """Asks torch which rows this rank has, by sharding their numbers."""
    numbers = torch.arange(math.prod(rows), device=mesh.device_type)
    return int(shards.own_part(numbers, mesh, placements)[:1].sum())


def of_optimizer(optimizer: Any, live: Inventory, parts: dict[Weight, Part]) -> list[Stepped]:
    """Finds each part in the tensors of an optimizer that steps the model's own memory."""
    stepped = {
        id(tensor): Stepped(tensor, index)
        for index, group in enumerate(optimizer.param_groups)
        for tensor in group["params"]
    }
    names = live.first_names
    for weight, (start, values) in parts.items():
        holder = stepped.get(id(weight.tensor))
        if holder is None and live.stand_ins[names[weight]].requires_grad:  # as under FSDP1's NO_SHARD
            holder = next((each for each in stepped.values() if _lies_in(values, local(each.tensor))), None)
        if holder is not None:
            offset = (values.data_ptr() - local(holder.tensor).data_ptr()) // values.element_size()
            if values.numel() and not _lies_in(values, local(holder.tensor)):
                raise SaveError(f"the optimizer does not step {names[weight]} where the model holds it")
            holder.add(weight, offset if values.numel() else 0, start, values.numel())
    return list(stepped.values())


def _lies_in(values: torch.Tensor, whole: torch.Tensor) -> bool:
    return values.device == whole.device and 0 <= values.data_ptr() - whole.data_ptr() < whole.nbytes


def of_zero(optimizer: Any, live: Inventory, parts: dict[Weight, Part]) -> list[Stepped]:
    """ZeRO steps flat master copies. Each part's place in them is proven by the model's own values."""
    if getattr(optimizer, "swap_optimizer", False) or getattr(optimizer, "partial_offload", 1.0) != 1.0:
        raise SaveError("this run keeps its optimizer on NVMe, or offloads only a part of it")
    weight_of = {id(weight.tensor): weight for weight in parts}
    is_stage_3 = hasattr(optimizer, "fp32_partitioned_groups_flat")
    stepped = _of_stage_3(optimizer, weight_of, parts) if is_stage_3 else _of_stage_1_or_2(optimizer, weight_of)
    for each in stepped:
        for weight, (start, count) in each.runs.items():
            sample = min(count, 4096)
            own = parts[weight].values.reshape(-1)[start - parts[weight].start :][:sample]
            master = each.part_in(each.tensor, weight).values.view(-1)[:sample]
            if not torch.equal(master.to(own).nan_to_num(), own.nan_to_num()):
                raise SaveError(f"this release of DeepSpeed keeps {live.first_names[weight]} in an unknown place")
    return stepped


def _of_stage_3(optimizer: Any, weight_of: dict[int, Weight], parts: dict[Weight, Part]) -> list[Stepped]:
    stepped = []
    for index, master in enumerate(optimizer.fp32_partitioned_groups_flat):
        stepped.append(Stepped(master, optimizer.sub_group_to_group_id[index]))
        offset = 0
        for parameter in optimizer.fp16_groups[index]:
            weight = weight_of[id(parameter)]
            stepped[-1].add(weight, offset, parts[weight].start, parts[weight].values.numel())
            offset += parameter.ds_tensor.ds_numel
    return stepped


def _of_stage_1_or_2(optimizer: Any, weight_of: dict[int, Weight]) -> list[Stepped]:
    """A group's parameters are views of one buffer. DeepSpeed's own map of them is wrong with round robin."""
    bits = "bit16" if hasattr(optimizer, "bit16_groups") else "bf16"
    stepped = []
    for index, buffer in enumerate(getattr(optimizer, f"{bits}_groups_flat")):
        master = optimizer.optimizer.param_groups[index]["params"][0]
        own_start = dist.get_rank(optimizer.real_dp_process_group[index]) * master.numel()
        stepped.append(Stepped(master, index))
        for parameter in getattr(optimizer, f"{bits}_groups")[index]:
            start = (parameter.data_ptr() - buffer.data_ptr()) // buffer.element_size() - own_start
            first, end = max(start, 0), min(start + parameter.numel(), master.numel())
            stepped[-1].add(weight_of[id(parameter)], first, first - start, max(end - first, 0))
    return stepped
