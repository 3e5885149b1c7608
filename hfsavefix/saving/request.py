"""What a call, or `recover`, asks of the engine. Everything is decided before the engine starts."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Optional, Union

from torch import nn

from hfsavefix.backends.claiming import Claim
from hfsavefix.context import Folder
from hfsavefix.formats.fingerprints import FAULTY
from hfsavefix.formats.folder import SINGLE_FILE
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors, Weight
from hfsavefix.options import Options
from hfsavefix.ranks.session import Session
from hfsavefix.storage.in_place import InPlace
from hfsavefix.storage.staging import Stage

Destination = Union[Stage, InPlace]  # where the files are written
Write = Callable[["SaveRequest", Destination, Optional[nn.Module], Optional[Tensors]], None]


class WriterKind(enum.Enum):
    """Tells how much the engine may assume about the function that writes."""

    STREAMABLE = enum.auto()  # it would write plain safetensors, so the engine may write the weights in its place
    STOCK = enum.auto()  # it is upstream's, and must write the weights itself
    OVERRIDE = enum.auto()  # it runs other people's code, which gets the real folder


class BaseWeights(enum.Enum):
    """Tells which of the weights under an adapter are wanted."""

    ALL = enum.auto()  # the writer may read the frozen ones too
    CHANGED = enum.auto()
    CHANGED_EXCEPT_EMBEDDINGS = enum.auto()


class Given(NamedTuple):
    """Holds the tensors that the caller has supplied. Nothing else is fetched from the model."""

    state: Mapping | None  # None if upstream's writer gathers them by itself
    shards: Mapping[str, Weight] = {}  # those that have yet to be put together


@dataclass(frozen=True)
class SaveRequest:
    """Describes one save on one rank: the weights, the function that writes, the folder, and who takes part."""

    source: nn.Module | Inventory  # a live model, or tensors that are listed already
    folder: Path
    options: Options
    write: Write  # saves a twin, with the given tensors as its weights if there are any

    # The weights.
    claim: Claim = field(default_factory=Claim)  # on a live model
    given: Given | None = None
    step: int | None = None
    optimizer: object = None  # which tells what was trained
    base_weights: BaseWeights = BaseWeights.CHANGED
    base_record: Mapping | None = None  # for the manifest of an adapter that comes from files

    # The writer.
    writer: WriterKind = WriterKind.STREAMABLE
    write_live: Callable[[SaveRequest, Destination], None] | None = None  # upstream's own save, run on every rank
    saves_plain_models: bool = False  # `write_live` saves an unsharded model rightly, and waits for no other rank
    verdict: str = FAULTY  # on the code of `write_live`
    # Runs on the other ranks while an override writes. Its twin has no weights, and None stands for the live model.
    stand_by: Callable[[SaveRequest, Destination, nn.Module | None], None] | None = None

    # The folder.
    folder_as_spelled: Folder = ""  # by the caller. An override gets this
    file_name: str = SINGLE_FILE
    spared: Collection[Path] = ()  # files that are not stale, such as those that the same override has just written
    before_publishing: Callable[[], object] | None = None

    # Who takes part.
    session: Session = field(default_factory=Session)  # the ranks that make this call together
    call: str = "hfsavefix.save()"  # ranks meet only if they have made the same one
    is_collective: bool = False  # the ranks meet even if the model is not sharded
    may_write: bool = True  # on this rank
    only_reads: bool = False  # another host publishes, and needs this one to read the same tensors

    @property
    def is_override(self) -> bool:
        return self.writer is WriterKind.OVERRIDE

    @property
    def with_embeddings(self) -> bool:
        return self.base_weights is not BaseWeights.CHANGED_EXCEPT_EMBEDDINGS


def into_a_path(write: Callable[[Path, nn.Module | None, Tensors | None], None]) -> Write:
    """Adapts a function that needs nothing but the path to write to."""
    return lambda _, destination, twin, state: write(destination.path, twin, state)
