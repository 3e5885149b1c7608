"""Decides which pieces go to which writer, in which order. All ranks follow one schedule, so collectives match."""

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
from hfsavefix.ranks.session import Session

Batches = list[list[Piece]]


class Delivery(NamedTuple):
    writers: tuple[int, ...]  # several, if each has a disk of its own and writes everything
    batches: Batches


def travels(weight: Weight, session: Session, writers: tuple[int, ...]) -> bool:
    """Returns whether the weight must be sent to the writers.

    Ranks other than the first may hold other buffer values or, before FSDP has run, no values at all.
    """
    return weight.is_split or (session.has_process_group and writers != (0,))


def agree_on(
    shares: Sequence[Batches], weights: Mapping[str, Weight], session: Session, writers: tuple[int, ...]
) -> list[Delivery]:
    """Collective. Returns one schedule on all ranks. Those that do not write learn from a writer what to send."""
    if session.size == 1:
        return [Delivery(writers, batches) for batches in shares]
    names = [name for name, weight in weights.items() if travels(weight, session, writers)]
    for name in names:
        _check_shards(name, weights[name], session.rank)
    numbers = {name: number for number, name in enumerate(names)}
    model = zlib.crc32(repr([(name, weights[name].spec) for name in names]).encode())
    order = [[[[numbers[p.name], *p[1:]] for p in b if p.name in numbers] for b in batches] for batches in shares]
    # Packed, since a value in the store is capped at 8 MiB.
    packed = base64.b64encode(zlib.compress(json.dumps(order).encode(), 1)).decode()
    first_model, first_packed = session.tell("schedule", (model, packed), writers[0])
    first_order = json.loads(zlib.decompress(base64.b64decode(first_packed)))
    if (any(first_order) and model != first_model) or (session.rank in writers and order != first_order):
        raise SaveError("the ranks disagree about what to save; run the same model and packages on all of them")
    if session.rank not in writers:
        shares = [[[Piece(names[n], *rest) for n, *rest in batch] for batch in batches] for batches in first_order]
    if len(shares) == 1:
        return [Delivery(writers, shares[0])]
    return [Delivery((writer,), batches) for writer, batches in zip(writers, shares)]


def _check_shards(name: str, weight: Weight, rank: int) -> None:
    chunks = weight.cut.held_by(rank) if weight.cut else ()
    if [math.prod(chunk.sizes) for chunk in chunks] != [part.numel() for part in weight.local if part.numel()]:
        raise SaveError(f"this rank's shard of {name} is not the size that its backend gives for it")
