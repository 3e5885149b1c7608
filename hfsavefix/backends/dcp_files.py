"""FSDP1 and FSDP2 sharded checkpoints: `.metadata` and the ranks' `.distcp` files."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats import pickles, torch_zip
from hfsavefix.formats.tensors import Spec, Stored, are_counts
from hfsavefix.model import pieces
from hfsavefix.model.pieces import Lazy

if TYPE_CHECKING:
    import torch

Block = tuple[tuple[int, ...], Stored]  # a piece, and the index of its first element


def read(folder: Path) -> dict[str, Lazy]:
    path = folder / ".metadata"
    pieces.require([path])
    if path.stat().st_size > pickles.MAX_BYTES:
        raise SaveError(f"{path} is too large to be a checkpoint's metadata.")
    metadata = pickles.loads(path.read_bytes(), path)
    with pieces.understood(folder, "an FSDP checkpoint"):
        shapes = {name: entry.size for name, entry in metadata.state_dict_metadata.items() if hasattr(entry, "size")}
        places = [(index, place) for index, place in metadata.storage_data.items() if index.fqn in shapes]
        pieces.require({folders.inside(folder, place.relative_path, path) for _, place in places})
        blocks: dict[str, list[Block]] = {name: [] for name in shapes}
        for index, place in places:
            if not are_counts([place.offset, place.length]):
                raise ValueError(f"{index.fqn} has a damaged offset")
            stored = torch_zip.read(folder / place.relative_path, place.offset, place.length)
            blocks[index.fqn].append((tuple(index.offset), stored))
        # accelerate saves {"model": state_dict}.
        return {name.removeprefix("model."): _assembled(name, shapes[name], blocks[name]) for name in shapes}


def _assembled(name: str, shape: tuple[int, ...], blocks: list[Block]) -> Lazy:
    spec = Spec(tuple(shape), blocks[0][1].spec.dtype)
    blocks = sorted((block for block in blocks if block[1].spec.numel), key=lambda block: block[0])
    boxes = [[(first, first + size) for first, size in zip(corner, stored.spec.shape)] for corner, stored in blocks]
    fits = are_counts(shape) and all(
        are_counts(corner)
        and len(corner) == len(stored.spec.shape) == len(shape)
        and stored.spec.dtype == spec.dtype
        and all(end <= size for (_, end), size in zip(box, shape))
        for (corner, stored), box in zip(blocks, boxes)
    )
    by_rows = all(stored.spec.shape[1:] == spec.shape[1:] for _, stored in blocks)
    neighbours = zip(boxes, boxes[1:]) if by_rows else itertools.combinations(boxes, 2)
    overlap = any(all(a[0] < b[1] and b[0] < a[1] for a, b in zip(one, other)) for one, other in neighbours)
    if not fits or overlap or sum(stored.spec.numel for _, stored in blocks) != spec.numel:
        raise ValueError(f"the pieces of {name} do not make up its shape {list(shape)}")
    return Lazy(spec, partial(_read_blocks, spec, blocks), name)


def _read_blocks(spec: Spec, blocks: Sequence[Block]) -> torch.Tensor:
    import torch

    tensor = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype))
    for corner, stored in blocks:
        target = tensor[tuple(slice(first, first + size) for first, size in zip(corner, stored.spec.shape))]
        if target.is_contiguous() and stored.stride is None:
            stored.read_into(target)
        else:
            target.copy_(stored.read())
    return tensor
