"""Which pieces go to which writer, in which order. Every rank follows one schedule, so their collectives match."""

from __future__ import annotations

import base64
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hfsavefix.errors import SaveError
from hfsavefix.model.pieces import Piece
from hfsavefix.model.tensors import Weight
from hfsavefix.ranks.agreement import Ranks

Batches = list[list[Piece]]


class Route(NamedTuple):
    writers: list[int]  # several, if each has a disk of its own and writes everything
    batches: Batches


def travels(weight: Weight, ranks: Ranks) -> bool:
    """Ranks other than the first may hold other buffer values or, before FSDP has run, no values at all."""
    return weight.is_split or (ranks.has_process_group and ranks.writers != [0])


def agree_on(shares: Sequence[Batches], weights: Mapping[str, Weight], ranks: Ranks) -> list[Route]:
    """Collective. The writers know the batches of each share; the other ranks learn what in them travels."""
    if ranks.size == 1:
        return [Route(ranks.writers, batches) for batches in shares]
    names = [name for name, weight in weights.items() if travels(weight, ranks)]
    for name in names:
        _check_shards(name, weights[name], ranks.rank)
    numbers = {name: number for number, name in enumerate(names)}
    model = zlib.crc32(repr([(name, weights[name].spec) for name in names]).encode())
    order = [[[[numbers[p.name], *p[1:]] for p in b if p.name in numbers] for b in batches] for batches in shares]
    # Packed, since a value in the store is capped at 8 MiB.
    packed = base64.b64encode(zlib.compress(json.dumps(order).encode(), 1)).decode()
    message: list | None = [model, packed] if ranks.rank == ranks.writers[0] else None
    ((first_model, first_packed),) = ranks.exchange("plan", message).values()
    first_order = json.loads(zlib.decompress(base64.b64decode(first_packed)))
    if model != first_model or (ranks.writes and order != first_order):
        raise SaveError("the ranks disagree about what to save; run the same model and packages on all of them")
    if not ranks.writes:
        shares = [[[Piece(names[n], *rest) for n, *rest in batch] for batch in batches] for batches in first_order]
    if len(shares) == 1:
        return [Route(ranks.writers, shares[0])]
    return [Route([writer], batches) for writer, batches in zip(ranks.writers, shares)]


def _check_shards(name: str, weight: Weight, rank: int) -> None:
    chunks = weight.cut.held_by(rank) if weight.cut else ()
    if [math.prod(chunk.sizes) for chunk in chunks] != [part.numel() for part in weight.local if part.numel()]:
        raise SaveError(f"this rank's shard of {name} is not the size that its backend gives for it")
