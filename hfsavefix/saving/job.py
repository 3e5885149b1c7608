"""What a front end, or `recover`, asks of the engine."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Union

from torch import nn

from hfsavefix.backends.claiming import Claim
from hfsavefix.errors import SaveError
from hfsavefix.formats.fingerprints import FAULTY
from hfsavefix.formats.folder import SINGLE_FILE
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors, Weight
from hfsavefix.options import Options
from hfsavefix.storage.in_place import InPlace
from hfsavefix.storage.staging import Stage

Place = Union[Stage, InPlace]  # where an exporter's files go


class Exporter:
    """Upstream's writer, as one kind of call reaches it. It writes the side files alone, or a whole twin."""

    call = "hfsavefix.save()"  # ranks meet only if they have made the same one
    may_write = True  # on this rank
    is_collective = False  # the ranks meet even if the model is not sharded
    saves_plain_models = False  # `save_live` writes an unsharded model rightly, and waits for no other rank
    is_streamable = True  # it would write plain safetensors, so the engine may write the weights in its place
    is_override = False  # it runs other people's code, which gets the real folder
    wants_base = False  # it may read the frozen base of an adapter
    only_reads = False  # another host publishes, and needs this one to read the same tensors
    verdict = FAULTY  # on the code of `save_live`
    file_name = SINGLE_FILE
    # If the caller has supplied the tensors: those among them that are sharded. Nothing else is fetched.
    given: Mapping[str, Weight] | None = None
    callers_state: Mapping | None = None  # all of those that the caller has supplied
    with_embeddings = True  # the caller has not ruled out the embeddings of an adapter's base
    spared: Collection[Path] = ()  # files that the same override has just written, which are not stale

    def write(self, place: Place, twin: nn.Module | None, state: Tensors | None) -> None:
        """Saves `twin`, with `state` as its weights if there is one."""
        raise NotImplementedError

    def save_live(self, place: Place) -> None:
        """Upstream's own save of the live model. Called on every rank."""
        raise SaveError("only transformers can save this model")

    def stand_by(self, place: Place, twin: nn.Module | None) -> None:
        """Runs on the other ranks while an override writes. `twin` has no weights; None stands for the live model."""

    def before_publishing(self) -> None:
        pass


@dataclass
class FilesExporter(Exporter):
    """For tensors that come from files."""

    write_files: Callable[[Path, nn.Module | None, Tensors | None], object]
    file_name: str = SINGLE_FILE

    def write(self, place: Place, twin: nn.Module | None, state: Tensors | None) -> None:
        self.write_files(place.path, twin, state)


@dataclass(frozen=True)
class SaveJob:
    source: nn.Module | Inventory  # a live model, or tensors that are listed already
    folder: Path
    options: Options
    exporter: Exporter
    claim: Claim = field(default_factory=Claim)  # on a live model
    step: int | None = None
    optimizer: object = None  # which tells what was trained
    base_record: Mapping | None = None  # for the manifest of an adapter that comes from files
