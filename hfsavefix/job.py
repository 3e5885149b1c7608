"""What a front end, or `recover`, asks of the engine."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional

from torch import nn

from hfsavefix.formats.folder import SINGLE_FILE
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors
from hfsavefix.options import Options
from hfsavefix.ranks.agreement import SAVE, Ranks
from hfsavefix.storage.staging import Stage

# Writes the side files of this twin into the stage, with these tensors as its weights, or else with the twin's own.
Write = Callable[[Stage, Optional[nn.Module], Optional[Tensors]], object]


class Writes(enum.Enum):
    """What a job's `write` does with the weights."""

    PLAINLY = enum.auto()  # upstream's own safetensors code, so the engine may stream them in its place
    AS_STOCK = enum.auto()  # upstream's own code for another format
    ITS_OWN_WAY = enum.auto()  # an override, which needs the tensors in memory
    FROM_ELSEWHERE = enum.auto()  # it has weights of its own, so none are fetched


@dataclass(frozen=True)
class Upstream:
    """Upstream's own save of the live model, called on every rank. It gets a model that no backend claims."""

    save: Callable[[Path], object]
    verdict: str  # on its code. Unless that is known to be faulty, it has the first go


@dataclass(frozen=True)
class SaveJob:
    source: nn.Module | Inventory  # a live model, or tensors that are listed already
    folder: Path
    options: Options
    write: Write
    writes: Writes = Writes.PLAINLY
    file_name: str = SINGLE_FILE
    wants_base: bool = False  # `write` may read the frozen base of an adapter
    upstream: Upstream | None = None
    within: nn.Module | None = None  # the wrapper that shards `source`, where that is a model inside it

    ranks: Ranks = field(default_factory=Ranks)
    channel: str = SAVE  # only ranks that name the same one meet
    may_write: bool = True
    needs_all_ranks: bool = False  # even if the model is whole
    stand_by: Callable[[nn.Module | None], object] | None = None  # runs on the other ranks while `write` does

    step: int | None = None
    progress: bool = True
    before_publishing: Callable[[], object] | None = None
    rescue_in: Path | None = None
    only_reads: bool = False  # another host publishes, and needs this one to read the same tensors

    @property
    def model(self) -> nn.Module | None:
        """As a backend runs it."""
        return None if isinstance(self.source, Inventory) else self.source if self.within is None else self.within
