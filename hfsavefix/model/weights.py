"""One tensor of a live model, wherever its elements are, and how they reach the writers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from hfsavefix.formats.tensors import Spec
from hfsavefix.model.arena import Allocate
from hfsavefix.ranks.ranks import Ranks, StoreRanks

# A backend's answer to "what did you take from this model?": by (id of the owning module, attribute name).
Claims = dict[tuple[int, str], "Weight"]


@dataclass
class Transfer:
    result: Callable[[], torch.Tensor | None]  # called on every rank, after the operations; may be collective
    operations: Sequence[Any] = ()


class Weight:
    """A tensor that every rank holds whole."""

    is_split = False
    group: Any = None

    def __init__(self, tensor: torch.Tensor, spec: Spec | None = None) -> None:
        self.tensor = tensor
        self.spec = spec or Spec.of(tensor)

    def start(self, ranks: Ranks, allocate: Allocate) -> Transfer:
        """Do all that can fail on one rank alone, such as allocating. Nothing is sent yet."""
        if isinstance(ranks, StoreRanks) and ranks.writers != [0]:
            # Other nodes may hold other buffer values or, before FSDP has run, no values at all.
            return _transfer(
                self.tensor, self.spec, [(0, 0, 0, self.spec.numel)], ranks, ranks.writers, None, allocate
            )
        return Transfer(lambda: self.tensor)

    @property
    def can_store(self) -> bool:
        return not self.is_split

    def store(self, value: torch.Tensor) -> None:
        with torch.no_grad():
            self.tensor.copy_(value)


class Split(Weight):
    """A stretch of a flat buffer that is cut into equal chunks over a group. FSDP1, FSDP2 and ZeRO-3 all shard so."""

    is_split = True

    def __init__(self, tensor: torch.Tensor, spec: Spec, local: torch.Tensor, group: Any, chunk: int, offset: int = 0):
        super().__init__(tensor, spec)
        self.local, self.group, self.chunk, self.offset = local, group or dist.group.WORLD, chunk, offset

    def start(self, ranks: Ranks, allocate: Allocate) -> Transfer:
        members = dist.get_process_group_ranks(self.group)  # global ranks, which under HSDP are not group ranks
        pieces = []
        for position, owner in enumerate(members):
            begin = max(self.offset, position * self.chunk)
            end = min(self.offset + self.spec.numel, (position + 1) * self.chunk)
            pieces.append((owner, begin - position * self.chunk, begin - self.offset, end - begin))
        writers = [writer for writer in ranks.writers if writer in members]
        return _transfer(self.local, self.spec, pieces, ranks, writers, self.group, allocate)


class Gathered(Weight):
    """A tensor that only the backend's own all-gather can put together."""

    is_split = True

    def __init__(self, tensor: torch.Tensor, spec: Spec, gather: Callable[[], torch.Tensor]) -> None:
        super().__init__(tensor, spec)
        self.gather = gather

    def start(self, ranks: Ranks, allocate: Allocate) -> Transfer:
        return Transfer(self.gather)


def device_of(group: Any) -> torch.device:
    """Where the group's collectives want their tensors: NCCL takes none on the CPU."""
    if dist.get_backend(group) == "gloo":
        return torch.device("cpu")
    from accelerate import PartialState

    return PartialState().device


def _transfer(
    local: torch.Tensor,
    spec: Spec,
    pieces: list[tuple[int, int, int, int]],
    ranks: Ranks,
    writers: list[int],
    group: Any,
    allocate: Allocate,
) -> Transfer:
    """Send each piece (owner, start in its shard, start in the tensor, length) to its place on the writers."""
    device = device_of(group)
    whole = None
    if ranks.rank in writers and device.type == "cpu":
        whole = allocate(Spec((spec.numel,), Spec.of(local).dtype))
    elif ranks.rank in writers:
        whole = torch.empty(spec.numel, dtype=local.dtype, device=device)
    operations = []
    for owner, start_in_shard, start, length in pieces:
        if length <= 0 or not writers:
            continue
        if owner == ranks.rank:
            mine = local.detach().reshape(-1)[start_in_shard : start_in_shard + length].to(device).contiguous()
            for writer in writers:
                if writer != ranks.rank:
                    operations.append(dist.P2POp(dist.isend, mine.view(torch.uint8), writer, group))
            if whole is not None:
                whole[start : start + length] = mine
        elif whole is not None:
            operations.append(dist.P2POp(dist.irecv, whole[start : start + length].view(torch.uint8), owner, group))
    return Transfer(lambda: None if whole is None else whole.view(spec.shape), operations)


def run(transfers: Sequence[Transfer]) -> list[torch.Tensor | None]:
    by_group: dict[Any, list[Any]] = {}
    for transfer in transfers:
        for operation in transfer.operations:
            by_group.setdefault(operation.group, []).append(operation)
    # Batched, NCCL uses the group's communicator; one by one, it would build another for each pair of ranks.
    for request in [request for batch in by_group.values() for request in dist.batch_isend_irecv(batch)]:
        request.wait()
    return [transfer.result() for transfer in transfers]
