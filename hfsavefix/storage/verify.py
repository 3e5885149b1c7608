"""Checks staged files against what the model holds, before they replace anything."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from hfsavefix.errors import SaveError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.tensors import FLOATS, Spec, Stored
from hfsavefix.log import logger

if TYPE_CHECKING:
    import torch


def matches(folder: Path, expected: Mapping[str, Spec]) -> None:
    """Raise unless the folder loads exactly these tensors. Reading the headers also checks the files' sizes."""
    entry = folders.entry_point(folder)
    found = {name: stored.spec for name, stored in folders.read_weights(entry).items()} if entry else {}
    wrong = [name for name in found.keys() | expected.keys() if found.get(name) != expected.get(name)]
    if wrong or not found:
        raise SaveError(f"the files written do not match the model at {some(wrong) or 'all: they hold no tensors'}")


def placeholders(shapes: Mapping[str, tuple[int, ...]], really_empty: Collection[str] = ()) -> list[str]:
    """The tensors of shape [0], bar those that the model itself has as empty markers."""
    markers = {name.rpartition(".")[2] for name in really_empty} - {"weight", "bias"}
    return [name for name, shape in shapes.items() if shape == (0,) and name.rpartition(".")[2] not in markers]


def refuse_placeholders(shapes: Mapping[str, tuple[int, ...]], really_empty: Collection[str]) -> None:
    empty = placeholders(shapes, really_empty)
    if empty or not shapes:
        what = f"{some(empty)}: placeholders of shape [0], not weights" if empty else "there are no tensors to write"
        raise SaveError(f"{what}. Call trainer.save_model() on every rank, on the Trainer that trained the model")


def written_by_upstream(folder: Path, really_empty: Collection[str]) -> dict[Path, Stored]:
    """Check files whose names are another writer's choice. Returns their tensors, by folder and name."""
    tensors = {}
    for level in [folder, *sorted(path for path in folder.rglob("*") if path.is_dir())]:
        entry = folders.entry_point(level)
        if entry:
            found = folders.read_weights(entry)
            refuse_placeholders({name: stored.spec.shape for name, stored in found.items()}, really_empty)
            tensors.update({level.relative_to(folder) / name: stored for name, stored in found.items()})
    return tensors


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.numel() == 0 or Spec.of(tensor).dtype not in FLOATS:
        return True
    # One pass and no copy, unlike isfinite(); NaN propagates to both ends.
    return all(math.isfinite(end.item()) for end in tensor.detach().aminmax())


def warn_non_finite(names: Collection[str], folder: Path) -> None:
    if names:
        logger.warning(f"{folder}: NaN or infinite values were saved in {some(names, 8)}")
