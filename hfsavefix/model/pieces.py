"""A tensor of a checkpoint on disk, put together from its pieces only when it is asked for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats.tensors import Spec, Stored, are_counts

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Lazy:
    spec: Spec  # in the dtype that the live model had; `read` may give a wider one
    read: Callable[[], torch.Tensor]
    identity: Hashable  # equal for tied tensors


def whole(stored: Stored) -> Lazy:
    return Lazy(stored.spec, stored.read, stored)


def from_flat(
    name: str, shape: Sequence[int], runs: Sequence[tuple[Stored, int, int]], dtype: str | None = None
) -> Lazy:
    """From runs of (flat tensor, first element, length), end to end. What exceeds the shape is padding."""
    if not are_counts(shape):
        raise ValueError(f"{name} has a damaged shape")
    spec = Spec(tuple(shape), runs[0][0].spec.dtype if runs else dtype or "float32")
    kept, left = [], spec.numel
    for stored, first, length in runs:
        if stored.stride or stored.spec.dtype != spec.dtype or not 0 <= first <= first + length <= stored.spec.numel:
            raise SaveError(f"{stored.path} does not hold its part of {name}. Is it from another checkpoint?")
        kept.append((stored, first, min(length, left)))
        left -= kept[-1][2]
    if left:
        raise SaveError(
            f"the shards lack {left:,} of the {spec.numel:,} elements of {name}. Are they from one checkpoint?"
        )
    return Lazy(Spec(spec.shape, dtype or spec.dtype), partial(_read_runs, spec, kept), tuple(kept) or name)


def _read_runs(spec: Spec, runs: Sequence[tuple[Stored, int, int]]) -> torch.Tensor:
    import torch

    flat = torch.empty(spec.numel, dtype=getattr(torch, spec.dtype))
    for (stored, first, _), part in zip(runs, flat.split([length for _, _, length in runs])):
        stored.read_into(part, first)
    return flat.view(spec.shape)


def stretch(parts: Iterable[Stored], start: int, length: int) -> list[tuple[Stored, int, int]]:
    """The runs that cover `length` elements from `start` of these tensors, laid end to end."""
    runs, position = [], 0
    for part in parts:
        begin, end = max(start, position), min(start + length, position + part.spec.numel)
        if begin < end:
            runs.append((part, begin - position, end - begin))
        position += part.spec.numel
    return runs


def require(paths: Iterable[Path]) -> None:
    absent = [path for path in paths if not path.is_file()]
    if absent:
        raise SaveError(
            f"{absent[0].parent} lacks {some((path.name for path in absent), 8)}. "
            "Copy every rank's files there; each node may hold some."
        )


@contextlib.contextmanager
def understood(folder: Path, kind: str) -> Iterator[None]:
    """A checkpoint's metadata is a free-form pickle, and a damaged one can fail in any of these ways."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise SaveError(f"{folder} is damaged, or is not {kind} that hfsavefix knows ({describe(error)}).") from error
