"""Which rank holds which boxes of a DTensor, worked out from its placements on any mesh."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from hfsavefix.errors import SaveError
from hfsavefix.model import tensors, wrappers
from hfsavefix.model.tensors import Chunk, Cut, Shape

if TYPE_CHECKING:
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

Runs = list[range]  # the indices along one axis that a rank holds, in the order in which it holds them


class ShardLayout(NamedTuple):
    cut: Cut
    group: dist.ProcessGroup | None
    local_shape: Shape
    local_boxes: list[tuple[slice, ...]]  # where this rank's chunks are in its local tensor
    small_shape: Shape  # that leaves the same remainders when it is cut in this way


def layout(shape: Shape, placements: tuple[Any, ...], mesh: DeviceMesh) -> ShardLayout | None:
    """Returns who holds what, or None where only torch can tell: for partial sums and ambiguous nested shards."""
    import torch.distributed as dist

    here, ranks = mesh.get_coordinate(), mesh.mesh
    if here is None:
        raise SaveError("a tensor's device mesh leaves this rank out")
    cuts = {dim: p for dim, p in enumerate(placements) if not p.is_replicate() and mesh.size(dim) > 1}
    if not _is_plain(shape, cuts, mesh):
        return None
    small = _small_shape(shape, cuts, mesh)
    group = mesh.get_group(*cuts) if len(cuts) == 1 else None
    if group is None and 0 not in ranks:  # another mesh has a copy, and sends it
        return ShardLayout(tensors.all_on(shape, 0), None, (), [], small)
    # Of the copies that the mesh holds, take the one in this rank's group, or else the first.
    holders = ranks[tuple(slice(None) if dim in cuts else here[dim] if group else 0 for dim in range(mesh.ndim))]
    chunks: list[Chunk] = []
    own: list[Runs] = []
    for place, holder in zip(itertools.product(*map(range, holders.shape)), holders.flatten().tolist()):
        held = [[range(size)] for size in shape]
        for (dim, placement), index in zip(cuts.items(), place):
            packs = _stride(placement)
            runs = [_part(held[placement.dim], packs, pack) for pack in range(packs)]
            held[placement.dim] = _joined([run for pack in runs for run in _part(pack, mesh.size(dim), index)])
        for box in itertools.product(*held) if math.prod(shape) else ():
            chunks.append(Chunk(tuple(run.start for run in box), tuple(map(len, box)), holder))
        own = held if holder == dist.get_rank() else own
    cut = Cut(shape, tuple(chunks))
    ends = [list(itertools.accumulate(map(len, runs), initial=0)) for runs in own]
    boxes = list(itertools.product(*([slice(a, b) for a, b in zip(axis, axis[1:])] for axis in ends)))
    return ShardLayout(
        cut, group, tuple(axis[-1] for axis in ends), boxes if cut.held_by(dist.get_rank()) else [], small
    )


def _stride(placement: object) -> int:
    """Returns how many packs of an axis a strided shard splits, such as two for a fused gate and up projection."""
    return int(getattr(placement, "split_factor", 1))


def _small_shape(shape: Shape, cuts: dict[int, Any], mesh: DeviceMesh) -> Shape:
    parts = [1] * len(shape)
    for dim, placement in cuts.items():
        parts[placement.dim] *= mesh.size(dim) * _stride(placement)
    return tuple(min(size, 2 * count + size % count) for size, count in zip(shape, parts))


def _is_plain(shape: Shape, cuts: dict[int, Any], mesh: DeviceMesh) -> bool:
    if any(type(placement).__name__ not in ("Shard", "_StridedShard") for placement in cuts.values()):
        return False
    for axis, size in enumerate(shape):
        dims = [dim for dim, placement in cuts.items() if placement.dim % len(shape) == axis]
        strides = [_stride(cuts[dim]) for dim in dims]
        inner = math.prod(mesh.size(dim) for dim in dims[1:])
        is_fsdp_over_even_shards = strides[:1] == [inner] and max(strides[1:], default=1) == 1 and size % inner == 0
        if len(dims) > 1 and max(strides) > 1 and not is_fsdp_over_even_shards:
            return False
    return True


def _part(runs: Runs, count: int, index: int) -> Runs:
    """Returns the part that `torch.chunk` would give of these runs, laid end to end."""
    size = -(-sum(map(len, runs)) // count)
    starts = itertools.accumulate(map(len, runs), initial=0)
    parts = (run[max(index * size - at, 0) : max((index + 1) * size - at, 0)] for run, at in zip(runs, starts))
    return [part for part in parts if part]


def _joined(runs: Runs) -> Runs:
    joined: Runs = []
    for run in runs:
        joined += [range(joined.pop().start, run.stop)] if joined and joined[-1].stop == run.start else [run]
    return joined


def as_one_box(value: Any) -> Any:
    """Reshards a packed DTensor, since `torch.distributed.checkpoint` takes each rank's shard for one box."""
    if not wrappers.is_a(value, "torch", "DTensor"):
        return value
    from torch.distributed.tensor import Shard

    if all(_stride(placement) == 1 for placement in value.placements):
        return value
    return value.redistribute(placements=[Shard(p.dim) if _stride(p) > 1 else p for p in value.placements])
