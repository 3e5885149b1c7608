"""Finds the weights in a run folder, a checkpoint or a shard folder, and says how they are stored."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hfsavefix import backends
from hfsavefix.backends import checkpoint_files, fsdp1, neuron, whole
from hfsavefix.checkpoints import checkpoint, interruptions
from hfsavefix.errors import SaveError, UnknownFormatError, some
from hfsavefix.formats import checkpoints, foreign
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, CONFIG
from hfsavefix.model import names
from hfsavefix.model.tensors import Weight
from hfsavefix.offline import records, rivals, side_files, trained
from hfsavefix.offline.side_files import Files
from hfsavefix.storage import staging, verify

_SHARD_FOLDER = re.compile(r"global_step\d+|pytorch_model_fsdp_\d+|pytorch_model")
_NUMBERED = re.compile(r"(?:checkpoint[-_]|_rescue-step-|global_step)(\d+)(?:-(\d+))?")
_INSIDE_A_RUN = ("_rescue-", checkpoints.PREVIOUS)
_PEFT_NAMES = re.compile(r"\.base_layer\.|\.lora_(embedding_)?[AB](\.|$)|^prompt_(encoder\.|embeddings$)")


class NoWeightsError(SaveError):
    """The weights are missing or damaged, so an earlier step may be tried."""


@dataclass
class Source:
    kind: str
    place: Path  # where the weights are
    backend: backends.Backend = whole


@dataclass
class Found:
    kind: str
    place: Path
    tensors: dict[str, Weight]
    folder: Path  # of the save that they belong to
    stage: Path | None = None  # of that save, if it stopped while publishing
    passed_over: list[str] = field(default_factory=list)

    @property
    def weight_files(self) -> set[Path]:
        return {stored.path for weight in self.tensors.values() for _, stored in weight.stored}

    @property
    def homes(self) -> list[Path]:
        """Returns the save's folder, then those that it lies in, up to the run folder."""
        homes = [self.folder]
        while _NUMBERED.fullmatch(homes[-1].name) or homes[-1].name.startswith(_INSIDE_A_RUN):
            homes.append(homes[-1].parent)
        return homes

    def own_files(self) -> Files:
        """Returns the save's other files."""
        files = side_files.listing(self.folder)
        if self.stage:  # each file of the save is still in the stage, or in its place already
            staged = side_files.listing(self.stage)
            listed = records.listed(self.stage) or staged
            return {name: path for name, path in (files | staged).items() if name in listed}
        if self.place.is_dir() and self.place != self.folder:
            files |= side_files.listing(self.place)
        if ADAPTER_CONFIG not in files and len(named := named_adapters(self.folder)) == 1:  # it moves to the top
            files = {name: path for name, path in files.items() if named[0] not in path.parents}
            files |= side_files.listing(named[0])
        return files


def named_adapters(folder: Path) -> list[Path]:
    """Returns the subfolders in which PEFT has saved adapters that are not called `default`."""
    places = (path.parent for path in sorted(folder.glob(f"*/{ADAPTER_CONFIG}")))
    return [place for place in places if side_files.is_part(place)]


def number_of(folder: Path) -> tuple[int, int] | None:
    """Returns the step in a checkpoint's name, and which rescue of that step it is."""
    match = _NUMBERED.fullmatch(folder.name)
    return (int(match[1]), int(match[2] or 0)) if match else None


def sources_in(folder: Path) -> Iterator[Source]:
    """Yields the folder's sets of weights: first what the loader would take, and last what cannot be read."""
    entries = folders.present(folder, ADAPTER_ENTRIES) or folders.model_entries(folder)
    entries = entries or sorted(folders.other_entries(folder), key=lambda path: -path.stat().st_size)
    if not entries and len(named := named_adapters(folder)) == 1:
        entries = folders.present(named[0], ADAPTER_ENTRIES)
    yield from (Source("weight files", entry) for entry in entries[:1])
    unread = (fsdp1, neuron)
    for backend in sorted(backends.load_all(), key=lambda backend: (backend is not whole, backend in unread)):
        for kind, place in backend.find_checkpoints(folder):
            if not folders.is_weight_file(place):
                yield Source(kind, place, backend)


def unknown_in(folder: Path) -> UnknownFormatError | None:
    """Returns an error if a folder with no known source has other files that may be the weights."""
    if known := foreign.checkpoint_in(folder):
        return checkpoint_files.not_read(known.place, known.kind, known.way_out)
    files = [path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.suffix in foreign.SUFFIXES]
    unknown = [
        path.relative_to(folder)
        for path in files
        if not side_files.is_training_file(path)
        and (side_files.is_part(path.parent) if path.parent != folder else not folders.is_any_weight_file(path))
    ]
    if not unknown:
        return None
    return UnknownFormatError(
        f"{folder} holds {some(unknown)}, which hfsavefix does not read as one model. The weights may be in there: "
        "keep them, and name the subfolder that you want, or use the program that wrote them."
    )


def in_file(path: Path) -> Found:
    return _read(Source("weight files", path), path.parent)


def in_folder(folder: Path, base: Path | None, skip_own_files: bool = False) -> Iterator[Found | str]:
    """Yields each set of weights in one save's folder, best first, or else why it cannot be used."""
    home = folder.parent if _SHARD_FOLDER.fullmatch(folder.name) else folder
    if interruptions.is_interrupted(home):
        found_there = checkpoint.read(home)
        if not found_there.is_finished:
            yield f"{home} is marked as incomplete by {checkpoints.MARKER}."
            return
        home, folder = found_there.contents, found_there.contents / folder.relative_to(home)
    sources, unread = list(sources_in(folder)), None
    has_any = False
    for source in sources:
        if skip_own_files and source.place.is_file():
            continue
        if left_out := trained.missing_from(source.place):
            yield f"{source.place} is missing {some(left_out)}, which were trained. To take it anyway, name that file."
            continue
        try:
            found = _read(source, home)
        except UnknownFormatError as error:
            unread = unread or error
        except (SaveError, OSError) as error:
            yield str(error)
        else:
            if found.place.is_file():
                rivals.require_one_model(found.place.parent, base)
            has_any = True
            yield found
    if not has_any and (unread := unread if sources else unknown_in(folder)):
        raise unread


def is_adapter(found: Found, files: Files) -> bool:
    clean = names.without_wrappers(found.tensors)
    if found.place.name in ADAPTER_ENTRIES:
        return True
    if any(name.startswith("base_model.model.") for name in clean) and ADAPTER_CONFIG in files:
        return True
    # Remote code may have LoRA layers of its own.
    is_remote = CONFIG in files and "auto_map" in folders.read_json(files[CONFIG]) and ADAPTER_CONFIG not in files
    wrapped = [name for name in clean if not is_remote or name.startswith("base_model.")]
    return any(map(_PEFT_NAMES.search, wrapped))


def flattened(tensor_names: Iterable[str]) -> list[str]:
    return [name for name in tensor_names if re.search(r"_fsdp_shard|(^|\.)_?flat_param(_\d+)?$", name)]


def require_weights(tensors: dict[str, Weight], place: Path) -> None:
    unusable = verify.placeholders({name: weight.spec.shape for name, weight in tensors.items()}) + flattened(tensors)
    if unusable:
        raise SaveError(f"{place} holds placeholders or one rank's shards, not weights ({some(unusable, 2)}).")
    if not tensors:
        raise SaveError(f"{place} holds no tensors.")


def _read(source: Source, folder: Path) -> Found:
    tensors = source.backend.read_checkpoint(source.place)
    # The frozen base of an adapter need not be there.
    adapters = set(names.adapters_in(tensors))
    own = {name: weight for name, weight in tensors.items() if adapters.intersection(name.split("."))}
    require_weights(own or tensors, source.place)
    if folder.name.startswith(staging.PREFIX) or folder.parent.name.startswith(staging.PREFIX):
        root = folder if folder.name.startswith(staging.PREFIX) else folder.parent
        return Found(source.kind, source.place, tensors, root.parent, stage=folder)
    return Found(source.kind, source.place, tensors, folder)
