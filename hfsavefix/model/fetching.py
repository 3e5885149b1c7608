"""Brings a batch of tensors to the ranks that write them. Each chunk goes straight to its place in the whole."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist

from hfsavefix.errors import SaveError
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import arena
from hfsavefix.model.tensors import Chunk, Cut, Tensors, Weight
from hfsavefix.ranks import transport
from hfsavefix.ranks.agreement import Ranks


def travels(weight: Weight, ranks: Ranks) -> bool:
    """Nodes other than the first may hold other buffer values or, before FSDP has run, no values at all."""
    return weight.is_split or (ranks.has_process_group and ranks.writers != [0])


def agree_on(requests: list[list[str]], weights: Mapping[str, Weight], ranks: Ranks) -> list[list[str]]:
    """Collective. The writers know what they will fetch; the other ranks learn which of that travels."""
    names = [name for name, weight in weights.items() if travels(weight, ranks)]
    numbers = {name: number for number, name in enumerate(names)}
    model = zlib.crc32(repr([(name, weights[name].spec) for name in names]).encode())
    order = [[numbers[name] for name in request if name in numbers] for request in requests]
    message: list | None = [model, order] if ranks.rank == ranks.writers[0] else None
    ((first_model, first_order),) = ranks.exchange("plan", message).values()
    if model != first_model or (ranks.writes and order != first_order):
        raise SaveError("the ranks disagree about what to save; run the same model and packages on all of them")
    if names and ranks.has_process_group:
        ranks.collectively("connect", lambda: transport.connect(weights[name].group for name in names))
    return requests if ranks.writes else [[names[number] for number in request] for request in first_order]


def stream(
    requests: list[list[str]],
    weights: Mapping[str, Weight],
    specs: Mapping[str, Spec],
    ranks: Ranks,
    reuses_memory: bool,
) -> Iterator[Tensors]:
    """Collective. With `reuses_memory`, a batch is overwritten by the one after the next."""
    memory = arena.Arena() if reuses_memory else None
    for number, request in enumerate(requests):
        allocate = memory.next_batch() if memory else arena.fresh
        yield fetch({name: weights[name] for name in request}, specs, ranks, f"batch {number}", allocate)


@torch.no_grad()
def fetch(
    weights: Mapping[str, Weight],
    specs: Mapping[str, Spec],
    ranks: Ranks,
    phase: str,
    allocate: arena.Allocate = arena.fresh,
) -> Tensors:
    """Collective. On a writer, these tensors, whole, on the CPU and as in `specs`; elsewhere, nothing."""
    transfers = transport.Transfers()
    # All that can fail on one rank alone, such as allocating, comes before the ranks agree to send.
    results = {name: _start(name, w, ranks, transfers, allocate) for name, w in weights.items() if not w.gather}

    @torch.no_grad()
    def move() -> dict[str, torch.Tensor | None]:
        transfers.run()
        return {name: weight.gather(ranks.writes) for name, weight in weights.items() if weight.gather}

    gathered = ranks.collectively(phase, move)
    if not ranks.writes:
        return {}
    return {n: _on_host(n, results[n]() if n in results else gathered[n], specs[n], allocate) for n in weights}


def _start(
    name: str, weight: Weight, ranks: Ranks, transfers: transport.Transfers, allocate: arena.Allocate
) -> Callable[[], torch.Tensor | None]:
    if weight.tensor is None:
        return weight.read
    if not travels(weight, ranks) or (ranks.size == 1 and weight.cut is None):
        return lambda: weight.tensor
    spec = weight.spec
    cut = weight.cut or Cut((spec.numel,), (Chunk((0,), (spec.numel,), 0),) if spec.numel else ())
    local = weight.local if weight.cut else weight.tensor
    device, members = transport.device_of(weight.group), dist.get_process_group_ranks(weight.group or dist.group.WORLD)
    writers = [writer for writer in ranks.writers if writer in members]  # under HSDP, some groups have none
    whole, scattered = None, []
    if ranks.rank in writers and device.type == "cpu":
        whole = allocate(Spec(cut.shape, spec.dtype))
    elif ranks.rank in writers:
        whole = torch.empty(cut.shape, dtype=spec.torch_dtype, device=device)
    for chunk in cut.chunks if writers else ():
        if chunk.holder == ranks.rank:
            if local is None or local.numel() != math.prod(chunk.sizes):
                raise SaveError(f"this rank's shard of {name} is not the size that its backend gives for it")
            mine = local.detach().to(device, spec.torch_dtype).reshape(chunk.sizes).contiguous()
            for writer in writers:
                if writer != ranks.rank:
                    transfers.send(mine, writer, weight.group)
            if whole is not None:
                whole[chunk.box] = mine
        elif whole is not None and isinstance(chunk.holder, int):
            target = whole[chunk.box]
            if not target.is_contiguous():
                scattered.append((target, target := target.new_empty(chunk.sizes)))
            transfers.receive(target, chunk.holder, weight.group)

    def result() -> torch.Tensor | None:
        for place, received in scattered:
            place.copy_(received)
        if whole is None:
            return None
        return whole.as_strided(spec.shape, weight.stride) if weight.stride else whole.view(spec.shape)

    return result


def _on_host(name: str, tensor: torch.Tensor | None, spec: Spec, allocate: arena.Allocate) -> torch.Tensor:
    if tensor is None or tuple(tensor.shape) != spec.shape:
        raise SaveError(f"{name} did not arrive with the shape that the model lists")
    tensor = tensor.detach().cpu() if tensor.device.type == "xla" else tensor.detach()
    return tensor if tensor.device.type == "cpu" and Spec.of(tensor) == spec else allocate(spec).copy_(tensor)
