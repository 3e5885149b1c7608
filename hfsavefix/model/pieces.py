"""A piece is a run of one tensor's elements. Tensors travel and are written in pieces, whatever their size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from hfsavefix.formats.tensors import Spec, Stored
from hfsavefix.model.tensors import Chunk, Shape, Weight


class Piece(NamedTuple):
    name: str
    start: int
    stop: int
    dtype: str  # in which it is wanted

    @property
    def spec(self) -> Spec:
        return Spec((self.stop - self.start,), self.dtype)


Batch = list[tuple[Piece, torch.Tensor]]  # with their values, flat and on the CPU


class Overlap(NamedTuple):
    number: int  # of the chunk
    within: tuple[slice, ...]  # the chunk
    target: torch.Tensor


def comes_whole(weight: Weight) -> bool:
    """Returns whether the weight is fetched in one piece. On XLA, each slice would be a graph to compile."""
    held = None if weight.cut else weight.tensor
    return weight.gather is not None or (held is not None and (held.device.type == "xla" or is_opaque(held)))


def is_opaque(tensor: torch.Tensor) -> bool:
    """Returns whether the elements cannot be copied one by one, as in a sparse or quantized tensor."""
    return tensor.layout != torch.strided or type(tensor.detach()) is not torch.Tensor


def overlaps(piece: Piece, flat: torch.Tensor, shape: Shape, chunks: Sequence[Chunk]) -> Iterator[Overlap]:
    """Yields the parts of these chunks that belong to the piece, each with its place in `flat`."""
    position = 0
    for offsets, sizes in _boxes(shape, piece.start, piece.stop):
        box = flat[position : position + math.prod(sizes)].view(sizes)
        position += box.numel()
        for number, chunk in enumerate(chunks):
            axes = list(zip(offsets, sizes, chunk.offsets, chunk.sizes))
            common = [(max(a, b), min(a + m, b + n)) for a, m, b, n in axes]
            if all(first < end for first, end in common):
                yield Overlap(number, _slices_from(chunk.offsets, common), box[_slices_from(offsets, common)])


def _slices_from(origin: Shape, ranges: list[tuple[int, int]]) -> tuple[slice, ...]:
    return tuple(slice(first - start, end - start) for start, (first, end) in zip(origin, ranges))


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Yields the offsets and sizes of the boxes that make up a run of elements: a partial row, rows, a partial row."""
    if not shape and start < stop:
        yield (), ()
    row = math.prod(shape[1:])
    while shape and start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield (index, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(stop - index * row, row)
            yield from (((index, *offsets), (1, *sizes)) for offsets, sizes in _boxes(shape[1:], within, end))
            start += end - within


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies `source`, casting it on its own device so that fewer bytes leave that."""
    target.copy_(source if source.device == target.device else source.to(target.dtype))


def read(piece: Piece, flat: torch.Tensor, weight: Weight) -> None:
    """Reads the piece from its files into `flat`."""
    assert weight.cut
    for number, within, target in overlaps(piece, flat, weight.cut.shape, weight.cut.chunks):
        stored = weight.cut.chunks[number].holder
        assert isinstance(stored, Stored)
        stored.part(within).copy_to(target)
