"""Checks staged files against what the model holds, before they replace anything."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from hfsavefix.errors import SaveError, UnknownFormatError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats import torch_zip
from hfsavefix.formats.tensors import FLOATS, Spec, Stored
from hfsavefix.log import logger
from hfsavefix.model.tensors import stretch
from hfsavefix.storage.in_place import InPlace
from hfsavefix.storage.staging import Stage

if TYPE_CHECKING:
    import torch

Shapes = Mapping[str, tuple[int, ...]]
_RUN_ELEMENTS = 2**19


@dataclass
class Written:
    """The weights that a save has written."""

    specs: dict[str, Spec] = field(default_factory=dict)
    non_finite: list[str] = field(default_factory=list)
    unread: dict[str, Stored] = field(default_factory=dict)  # another writer's tensors, which may not be finite
    digests: dict[Path, str] = field(default_factory=dict)  # of the files that were hashed as they were written
    is_partial: bool = False


def matches(folder: Path, expected: Mapping[str, Spec]) -> None:
    """Raises unless the folder loads exactly these tensors. Reading the headers also checks the files' sizes."""
    entry = folders.entry_point(folder)
    found = {name: stored.spec for name, stored in folders.read_weights(entry).items()} if entry else {}
    wrong = [name for name in found.keys() | expected.keys() if found.get(name) != expected.get(name)]
    if wrong or not found:
        raise SaveError(f"the files written do not match the model at {some(wrong) or 'all: they hold no tensors'}")


def placeholders(shapes: Shapes, in_model: Shapes | None = None) -> list[str]:
    """Returns the tensors of shape [0] that are not meant to be empty. Saving may have changed their names."""
    in_model = in_model or {}
    meant = {name.rpartition(".")[2] for name, shape in in_model.items() if shape == (0,)}

    def is_placeholder(name: str) -> bool:
        leaf = name.rpartition(".")[2]
        if name in in_model:
            return in_model[name] != (0,)
        # The bias of `nn.Linear(4, 0)` is empty, but its weight has two dimensions.
        return leaf in {"weight", "bias"} - meant and shapes.get(name.removesuffix(leaf) + "weight", (0,)) == (0,)

    return [name for name, shape in shapes.items() if shape == (0,) and is_placeholder(name)]


def refuse(empty: Collection[str]) -> SaveError:
    what = f"{some(empty)}: placeholders of shape [0], not weights" if empty else "there are no tensors to write"
    return SaveError(f"{what}. Call trainer.save_model() on every rank, on the Trainer that trained the model")


def written_by_upstream(place: Stage | InPlace, in_model: Shapes, may_be_empty: bool = False) -> Written:
    """Checks files whose names another writer chose. A file that we cannot read is not a placeholder."""
    written, unknown, is_staged = Written(), [], isinstance(place, Stage)
    for entry in place.entry_points():
        try:
            found = folders.read_weights(entry)
        except SaveError as error:
            if is_staged and not isinstance(error, UnknownFormatError):
                raise
            unknown.append(entry.name)
            continue
        empty = placeholders({name: stored.spec.shape for name, stored in found.items()}, in_model)
        if empty or not (found or may_be_empty):
            raise refuse(empty)
        for name, stored in found.items():
            path = str(entry.parent.relative_to(place.path) / name)
            written.specs[path] = stored.spec
            written.unread[path] = stored
    if isinstance(place, InPlace) and (unknown or not (written.specs or place.published())):
        what = f"{some(unknown)} in a format of its own" if unknown else "no standard weight file"
        logger.warning(f"{place.folder}: the overridden writer wrote {what}, so that was not checked")
    return written


def require_values(place: InPlace) -> None:
    """Raises if a rank that was not handed the gathered weights has written its stand-ins for them."""
    if empty := [path.name for path in place.written_directly() if torch_zip.has_meta_tensors(path)]:
        raise SaveError(
            f"the override wrote {some(empty)} on a rank that does not have the weights. Every rank runs it, so put "
            "that under `if self.args.should_save`"
        )


def non_finite(tensors: Mapping[str, Stored]) -> list[str]:
    floats = (name for name, stored in tensors.items() if stored.spec.dtype in FLOATS)
    return [name for name in floats if not all(is_finite(run.read()) for run in _runs(tensors[name]))]


def _runs(stored: Stored) -> Iterator[Stored]:
    """Yields the tensor in parts that stay in the processor's cache, and whose memory is used again."""
    if stored.stride:
        yield stored
    else:
        for start in range(0, stored.spec.numel, _RUN_ELEMENTS):
            yield from stretch([stored], start, _RUN_ELEMENTS)


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.numel() == 0 or Spec.of(tensor).dtype not in FLOATS:
        return True
    # One pass and no copy, unlike isfinite(); NaN propagates to both ends.
    return all(math.isfinite(end.item()) for end in tensor.detach().aminmax())
