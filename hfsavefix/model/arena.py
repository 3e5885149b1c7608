"""Host memory for tensors that are streamed. Fresh allocations cost page faults, and fragment the heap."""

from __future__ import annotations

from collections.abc import Callable

import torch

from hfsavefix.formats.tensors import Spec

Allocate = Callable[[Spec], torch.Tensor]
BLOCK_BYTES = 32 * 2**20  # above this, malloc maps and unmaps memory by itself


def fresh(spec: Spec) -> torch.Tensor:
    return torch.empty(spec.shape, dtype=spec.torch_dtype, device="cpu")


class Arena:
    """Two blocks, used in turn: one batch is being written while the next arrives."""

    def __init__(self) -> None:
        self._blocks = [fresh(Spec((BLOCK_BYTES,), "uint8")) for _ in range(2)]
        self._used = 0

    def next_batch(self) -> Allocate:
        """The tensors of the batch before the last are overwritten from now on."""
        self._blocks.reverse()
        self._used = 0
        return self._allocate

    def _allocate(self, spec: Spec) -> torch.Tensor:
        start, end = self._used, self._used + spec.nbytes
        if end > BLOCK_BYTES or start == end:
            return fresh(spec)
        self._used = end + -end % 64
        return self._blocks[0][start:end].view(spec.torch_dtype).view(spec.shape)
