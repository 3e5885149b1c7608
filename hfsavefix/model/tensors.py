"""Describes a tensor, and where its elements are: on this rank, on other ranks, or in files. Imports no torch."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, cast

from hfsavefix.errors import SaveError
from hfsavefix.formats.tensors import Spec, Stored, are_counts

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist
    from torch import nn

Shape = tuple[int, ...]
Tensors = dict[str, "torch.Tensor"]
Claims = dict[tuple[int, str], "Weight"]  # by (id of the owning module, attribute name)
_MAX_CUT_AXES = 8


@dataclass(frozen=True)
class Taken:
    """Lists the weights and modules of a model that a backend has claimed."""

    weights: Claims = field(default_factory=dict)
    # By id, the sharded modules that it accounts for, each with what the whole model has in its place.
    modules: dict[int, nn.Module] = field(default_factory=dict)


class UnknownShardingError(SaveError):
    """A backend has sharded this model in a way that hfsavefix cannot gather. The message names the way."""


class Mark(NamedTuple):
    """A sign that a model is sharded in some way that no backend claims."""

    way: str
    is_split: bool = True  # so upstream's save takes every rank. False where the sign is only a hint
    hides_parts: bool = False  # this rank's names and shapes do not show what the other ranks hold


@dataclass(frozen=True)
class Chunk:
    offsets: Shape
    sizes: Shape
    holder: int | Stored  # a global rank, or a place in a file

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + size) for first, size in zip(self.offsets, self.sizes))


@dataclass(frozen=True)
class Cut:
    """Chunks that tile `shape` exactly. That is the tensor's shape, or one dimension if it was flattened first."""

    shape: Shape
    chunks: tuple[Chunk, ...]

    def __post_init__(self) -> None:
        fits = are_counts(self.shape) and all(
            are_counts(chunk.offsets + chunk.sizes)
            and len(chunk.offsets) == len(chunk.sizes) == len(self.shape)
            and all(part.stop <= size for part, size in zip(chunk.box, self.shape))
            for chunk in self.chunks
        )
        if not fits or not self._tiles():
            raise ValueError(f"the chunks of a tensor do not make up its shape {list(self.shape)}")

    def _tiles(self) -> bool:
        """Counts each box's corners, with alternating signs. Inner ones cancel unless there is a gap or an overlap."""
        axes = {axis for chunk in self.chunks for axis, size in enumerate(chunk.sizes) if size != self.shape[axis]}
        if not math.prod(self.shape) or len(axes) > _MAX_CUT_AXES:
            return not self.chunks
        corners: collections.Counter[Shape] = collections.Counter()
        whole = tuple(slice(0, size) for size in self.shape)
        for sign, box in [(-1, whole), *((1, chunk.box) for chunk in self.chunks)]:
            for ends in itertools.product((0, 1), repeat=len(axes)):
                corner = tuple(box[axis].stop if end else box[axis].start for axis, end in zip(axes, ends))
                corners[corner] += -sign if sum(ends) % 2 else sign
        return not any(corners.values())

    def held_by(self, rank: int) -> Sequence[Chunk]:
        return self._by_holder.get(rank, ())

    @functools.cached_property
    def _by_holder(self) -> dict[object, list[Chunk]]:
        chunks: dict[object, list[Chunk]] = {}
        for chunk in self.chunks:
            chunks.setdefault(chunk.holder, []).append(chunk)
        return chunks


@functools.lru_cache(maxsize=1024)
def all_on(shape: Shape, holder: int) -> Cut:
    return Cut(shape, (Chunk((0,) * len(shape), shape, holder),) if math.prod(shape) else ())


@functools.lru_cache(maxsize=1024)  # layers repeat their shapes, and a cut has a chunk for each rank
def cut_evenly(shape: Shape, axis: int, step: int, holders: tuple[int, ...], start: int = 0) -> Cut:
    """Gives each holder the next `step` indices along `axis` of a buffer, in which the tensor begins at `start`."""
    if not math.prod(shape):
        return Cut(shape, ())
    chunks = []
    for position in range(start // step, -(-(start + shape[axis]) // step)):
        first, end = max(position * step - start, 0), min((position + 1) * step - start, shape[axis])
        offsets = tuple(first if dim == axis else 0 for dim in range(len(shape)))
        chunks.append(Chunk(offsets, (*shape[:axis], end - first, *shape[axis + 1 :]), holders[position]))
    return Cut(shape, tuple(chunks))


class Proof(NamedTuple):
    """A check of a weight's shard offsets, which come from a library's private attributes."""

    kind: Hashable  # weights that are sharded alike need one proof
    holds: Callable[[], bool]  # collective: for this rank's part of a small tensor that is sharded alike
    gather: Callable[[bool], torch.Tensor | None]  # the library's own, which serves if it does not


@dataclass(frozen=True, eq=False)
class Weight:
    """One tensor of a model. Tied names share one.

    Its values come from `gather`, else from the chunks of `cut`, else from `tensor`.
    """

    spec: Spec  # as the live model has it; chunks in files may be of a wider dtype
    tensor: torch.Tensor | None = None  # what the live model holds in its place
    is_split: bool = False  # reading it takes every rank
    cut: Cut | None = None
    local: tuple[torch.Tensor, ...] = ()  # this rank's chunks, in the order of `cut`
    group: dist.ProcessGroup | None = None  # of this rank and the chunks' holders; None for all ranks
    is_gathered: bool = False  # it is split, but the live model has all of it just now
    stride: Shape | None = None  # if it was flattened in another order than row-major
    gather: Callable[[bool], torch.Tensor | None] | None = None  # the backend's own; told whether this rank wants it
    why_gathered: str = ""  # for the user, if the backend would usually stream it
    proof: Proof | None = None
    store: Callable[[torch.Tensor], object] | None = None  # loads values, where copying into `tensor` would not

    @property
    def stored(self) -> list[tuple[Chunk, Stored]]:
        return [(c, c.holder) for c in (self.cut.chunks if self.cut else ()) if isinstance(c.holder, Stored)]

    def read(self) -> torch.Tensor:
        """Returns the whole tensor, if it comes from files."""
        import torch

        if self.gather:
            return cast("torch.Tensor", self.gather(True))
        assert self.cut
        dtype = (self.stored[0][1] if self.stored else self).spec.torch_dtype
        whole = torch.empty(self.cut.shape, dtype=dtype, device="cpu")
        for chunk, stored in self.stored:
            stored.copy_to(whole[chunk.box])
        return whole.view(self.spec.shape)

    def read_run(self, start: int, count: int) -> torch.Tensor:
        """Returns `count` elements from `start`, in row-major order. From files it reads only their rows."""
        import torch

        if self.cut is None or not self.cut.shape:
            return self.read().reshape(-1)[start : start + count]
        row = math.prod(self.cut.shape[1:])
        first, end = start // row, -(-(start + count) // row)
        rows = torch.empty((end - first, *self.cut.shape[1:]), dtype=self.stored[0][1].spec.torch_dtype, device="cpu")
        for chunk, stored in self.stored:
            top, low, high = chunk.offsets[0], max(first, chunk.box[0].start), min(end, chunk.box[0].stop)
            if low < high:
                wanted = stored.part((slice(low - top, high - top), *(slice(0, size) for size in chunk.sizes[1:])))
                wanted.copy_to(rows[(slice(low - first, high - first), *chunk.box[1:])])
        return rows.view(-1)[start - first * row :][:count]


def in_blocks(shape: Sequence[int], blocks: Sequence[tuple[Sequence[int], Stored]]) -> Weight:
    """Returns a weight made of stored blocks, each given with the index of its first element."""
    if len({stored.spec.dtype for _, stored in blocks}) != 1:
        raise ValueError("the chunks of a tensor do not have one dtype")
    chunks = tuple(Chunk(tuple(first), stored.spec.shape, stored) for first, stored in blocks if stored.spec.numel)
    return Weight(Spec(tuple(shape), blocks[0][1].spec.dtype), cut=Cut(tuple(shape), chunks))


def in_file(stored: Stored) -> Weight:
    return in_blocks(stored.spec.shape, [((0,) * len(stored.spec.shape), stored)])


def in_runs(name: str, shape: Sequence[int], runs: Sequence[Stored], dtype: str | None = None) -> Weight:
    """Returns a weight made of flat runs, laid end to end. What exceeds the shape is padding."""
    if not are_counts(shape) or len({run.spec.dtype for run in runs}) > 1:
        raise ValueError(f"{name} has a damaged shape or dtype")
    spec = Spec(tuple(shape), dtype or (runs[0].spec.dtype if runs else "float32"))
    chunks, filled = [], 0
    for run in stretch(runs, 0, spec.numel):
        chunks.append(Chunk((filled,), run.spec.shape, run))
        filled += run.spec.numel
    if filled < spec.numel:
        raise SaveError(
            f"the shards are missing {spec.numel - filled:,} of the {spec.numel:,} elements of {name}. "
            "Are they from one checkpoint?"
        )
    return Weight(spec, cut=Cut((spec.numel,), tuple(chunks)))


def stretch(parts: Iterable[Stored], start: int, length: int) -> list[Stored]:
    """Returns the runs that cover `length` elements from `start` of these tensors, laid end to end."""
    runs, position = [], 0
    for part in parts:
        begin, end = max(start, position), min(start + length, position + part.spec.numel)
        if begin < end:
            if part.stride:
                raise SaveError(f"{part.path} does not hold a flat shard. Is it from another checkpoint?")
            offset = part.offset + (begin - position) * part.spec.itemsize
            runs.append(Stored(Spec((end - begin,), part.spec.dtype), part.path, offset))
        position += part.spec.numel
    return runs
