"""What the backends' proofs share. Our own checks could not show a misread offset: the files would match our plan."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from hfsavefix.model.tensors import Shape, Weight

if TYPE_CHECKING:
    import torch

_PERIOD = 251  # a prime, so no stride divides it; and every smaller number is exact in bfloat16 and in a byte


def pattern(shape: Shape, dtype: torch.dtype, device: torch.device | str, first: int = 0) -> torch.Tensor:
    """Returns values that show where they belong, as trained ones need not: a norm's may all be 1."""
    import torch

    period = (torch.arange(_PERIOD, device="cpu") + first) % _PERIOD
    return period.to(device, dtype).repeat(math.prod(shape) // _PERIOD + 1)[: math.prod(shape)].view(shape)


def holds(weight: Weight, whole: torch.Tensor | None) -> bool:
    """Returns whether this rank's chunks are where their offsets say in `whole`, which the library has made."""
    import torch
    import torch.distributed as dist

    if weight.cut is None or whole is None or tuple(whole.shape) != weight.spec.shape:
        return False
    chunks, parts = weight.cut.held_by(dist.get_rank()), [part for part in weight.local if part.numel()]
    whole = whole.detach().reshape(weight.cut.shape)
    return len(chunks) == len(parts) and all(
        torch.equal(whole[chunk.box].flatten().cpu(), part.flatten().cpu()) for chunk, part in zip(chunks, parts)
    )
