"""Moves tensors between ranks, over the process groups that training already uses."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def device_of(group: dist.ProcessGroup | None) -> torch.device:
    """Where the group's collectives want their tensors: NCCL takes none on the CPU."""
    if dist.get_backend(group) == "gloo":
        return torch.device("cpu")
    from accelerate import PartialState

    return PartialState().device


def on_this_device(action: Callable[[], T]) -> Callable[[], T]:
    """For another thread, which has its own current device and stream."""
    device = device_of(None)
    if device.type == "cpu":
        return action
    accelerator = getattr(torch, device.type)
    index, stream = accelerator.current_device(), accelerator.current_stream()

    def run() -> T:
        accelerator.set_device(index)
        with accelerator.stream(stream):
            return action()

    return run


def connect(groups: Iterable[dist.ProcessGroup | None]) -> None:
    """NCCL needs all of a group's ranks in its first operation, and a batch of transfers may involve only two."""
    for group in dict.fromkeys([dist.group.WORLD, *filter(None, groups)]):
        dist.all_reduce(torch.zeros(1, device=device_of(group)), group=group)


class Transfers:
    """Nothing is sent before `run`."""

    def __init__(self) -> None:
        self._by_group: dict[dist.ProcessGroup | None, list[dist.P2POp]] = {}

    def send(self, tensor: torch.Tensor, to: int, group: dist.ProcessGroup | None) -> None:
        self._by_group.setdefault(group, []).append(dist.P2POp(dist.isend, _bytes(tensor), to, group))

    def receive(self, tensor: torch.Tensor, sender: int, group: dist.ProcessGroup | None) -> None:
        self._by_group.setdefault(group, []).append(dist.P2POp(dist.irecv, _bytes(tensor), sender, group))

    def run(self) -> None:
        # Batched, NCCL uses the group's communicator; one by one, it would build another for each pair of ranks.
        for request in [request for batch in self._by_group.values() for request in dist.batch_isend_irecv(batch)]:
            request.wait()


def _bytes(contiguous: torch.Tensor) -> torch.Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
