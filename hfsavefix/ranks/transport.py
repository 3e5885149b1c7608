"""Finds the device on which a process group wants its tensors, and copies tensors off it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def device_of(group: dist.ProcessGroup | None) -> torch.device:
    """Returns the device for this group's collectives. NCCL takes no tensors on the CPU."""
    kinds = [device.type for device in (group or dist.distributed_c10d._get_default_group())._device_types]
    backend = str(dist.get_backend(group))
    kind = next((kind for kind in kinds if kind != "cpu"), "cpu")
    if kind == "cpu" or backend in ("gloo", "mpi", "fake") or not getattr(torch, kind).is_available():
        return torch.device("cpu")
    return torch.device(kind, getattr(torch, kind).current_device())


def on_this_device(action: Callable[[], T]) -> Callable[[], T]:
    """Wraps `action` so that another thread runs it with this thread's current device and stream."""
    device = device_of(None)
    if device.type == "cpu":
        return action
    accelerator = getattr(torch, device.type)
    stream = accelerator.current_stream()

    def run() -> T:
        accelerator.set_device(device.index)
        with accelerator.stream(stream):
            return action()

    return run


class Downloads:
    """Copies to pinned memory on a stream of their own, so that the next collective need not wait for them."""

    def __init__(self, device: torch.device) -> None:
        self._accelerator = getattr(torch, device.type)
        self._stream = self._accelerator.Stream()

    def start(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Callable[[], object]:
        """Queues each (target, source) copy after the work so far. Returns a function that waits for them."""
        self._stream.wait_stream(self._accelerator.current_stream())
        with self._accelerator.stream(self._stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
            done = self._accelerator.Event()
            done.record()
        return done.synchronize
