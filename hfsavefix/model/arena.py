"""Holds batches in memory that is allocated once. Fresh allocations cost page faults, and can fail mid-save."""

from __future__ import annotations

import torch

from hfsavefix.formats.tensors import Spec

CPU = torch.device("cpu")
ALIGNMENT = 64


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class Arena:
    """Blocks that are used in turn, so that one batch is written while the next arrives."""

    def __init__(self, blocks: int, size: int, device: torch.device = CPU, pinned: bool = False) -> None:
        self._blocks = [torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned) for _ in range(blocks)]
        self._used = 0

    def next_block(self) -> Arena:
        """Switches to the oldest block, whose contents are overwritten from now on."""
        self._blocks.append(self._blocks.pop(0))
        self._used = 0
        return self

    def take(self, spec: Spec) -> torch.Tensor:
        block, start, end = self._blocks[0], self._used, self._used + spec.nbytes
        if end >= len(block) or start == end:
            return torch.empty(spec.shape, dtype=spec.torch_dtype, device=block.device)
        self._used = aligned(end)
        return block[start:end].view(spec.torch_dtype).view(spec.shape)
