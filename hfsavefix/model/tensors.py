"""One tensor of a model, and where its elements are: on this rank, on other ranks, or in files. Imports no torch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hfsavefix.errors import SaveError
from hfsavefix.formats.tensors import Spec, Stored, are_counts

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

Shape = tuple[int, ...]
Tensors = dict[str, "torch.Tensor"]
# A backend's answer to "what did you take from this model?": by (id of the owning module, attribute name).
Claims = dict[tuple[int, str], "Weight"]


class UnknownCutError(SaveError):
    """A backend has cut this model, in a way that hfsavefix cannot put together. The message names the way."""


class Mark(NamedTuple):
    """A sign that a model is cut in some way that no backend claims."""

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
            are_counts(chunk.offsets)
            and len(chunk.offsets) == len(chunk.sizes) == len(self.shape)
            and all(part.stop <= size for part, size in zip(chunk.box, self.shape))
            for chunk in self.chunks
        )
        if not fits or sum(math.prod(c.sizes) for c in self.chunks) != math.prod(self.shape) or self._overlaps():
            raise ValueError(f"the chunks of a tensor do not make up its shape {list(self.shape)}")

    def _overlaps(self) -> bool:
        boxes = [chunk.box for chunk in sorted(self.chunks, key=lambda chunk: chunk.offsets)]
        cut_axes = {axis for chunk in self.chunks for axis, size in enumerate(chunk.sizes) if size < self.shape[axis]}
        pairs = zip(boxes, boxes[1:]) if len(cut_axes) <= 1 else itertools.combinations(boxes, 2)
        return any(all(a.start < b.stop and b.start < a.stop for a, b in zip(*pair)) for pair in pairs)


@functools.lru_cache(maxsize=1024)  # layers repeat their shapes, and a cut has a chunk for each rank
def cut_evenly(shape: Shape, axis: int, step: int, holders: tuple[int, ...], start: int = 0) -> Cut:
    """Each holder has the next `step` indices along `axis` of a buffer, in which the tensor begins at `start`."""
    chunks = []
    for position in range(start // step, -(-(start + shape[axis]) // step)) if math.prod(shape) else ():
        first, end = max(position * step - start, 0), min((position + 1) * step - start, shape[axis])
        offsets = tuple(first if dim == axis else 0 for dim in range(len(shape)))
        chunks.append(Chunk(offsets, (*shape[:axis], end - first, *shape[axis + 1 :]), holders[position]))
    return Cut(shape, tuple(chunks))


@dataclass(frozen=True, eq=False)
class Weight:
    """Its values come from `gather`, else from the chunks of `cut`, else from `tensor`. Tied names share one."""

    spec: Spec  # as the live model has it; chunks in files may be of a wider dtype
    tensor: torch.Tensor | None = None  # what the live model holds in its place
    is_split: bool = False  # reading it takes every rank
    cut: Cut | None = None
    local: torch.Tensor | None = None  # this rank's chunk
    group: dist.ProcessGroup | None = None  # of the chunks' holders
    stride: Shape | None = None  # if it was flattened in another order than row-major
    gather: Callable[[bool], torch.Tensor | None] | None = None  # the backend's own; told whether this rank wants it
    store: Callable[[torch.Tensor], None] | None = None  # loads values, where copying into `tensor` would not

    @property
    def stored(self) -> list[tuple[Chunk, Stored]]:
        return [(c, c.holder) for c in (self.cut.chunks if self.cut else ()) if isinstance(c.holder, Stored)]

    def read(self) -> torch.Tensor:
        """Put it together from files."""
        import torch

        assert self.cut
        whole = torch.empty(self.cut.shape, dtype=(self.stored[0][1] if self.stored else self).spec.torch_dtype)
        for chunk, stored in self.stored:
            if whole[chunk.box].is_contiguous() and stored.stride is None:
                stored.read_into(whole[chunk.box])
            else:
                whole[chunk.box].copy_(stored.read())
        return whole.view(self.spec.shape)


def in_blocks(shape: Sequence[int], blocks: Sequence[tuple[Sequence[int], Stored]]) -> Weight:
    """From stored blocks, each with the index of its first element."""
    if len({stored.spec.dtype for _, stored in blocks}) != 1:
        raise ValueError("the chunks of a tensor do not have one dtype")
    chunks = tuple(Chunk(tuple(first), stored.spec.shape, stored) for first, stored in blocks if stored.spec.numel)
    return Weight(Spec(tuple(shape), blocks[0][1].spec.dtype), cut=Cut(tuple(shape), chunks))


def in_file(stored: Stored) -> Weight:
    return in_blocks(stored.spec.shape, [((0,) * len(stored.spec.shape), stored)])


def in_runs(name: str, shape: Sequence[int], runs: Sequence[Stored], dtype: str | None = None) -> Weight:
    """From flat runs, end to end. What exceeds the shape is padding."""
    if not are_counts(shape) or len({run.spec.dtype for run in runs}) > 1:
        raise ValueError(f"{name} has a damaged shape or dtype")
    spec = Spec(tuple(shape), dtype or (runs[0].spec.dtype if runs else "float32"))
    chunks, filled = [], 0
    for run in stretch(runs, 0, spec.numel):
        chunks.append(Chunk((filled,), run.spec.shape, run))
        filled += run.spec.numel
    if filled < spec.numel:
        raise SaveError(
            f"the shards lack {spec.numel - filled:,} of the {spec.numel:,} elements of {name}. "
            "Are they from one checkpoint?"
        )
    return Weight(spec, cut=Cut((spec.numel,), tuple(chunks)))


def stretch(parts: Iterable[Stored], start: int, length: int) -> list[Stored]:
    """The runs that cover `length` elements from `start` of these tensors, laid end to end."""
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
