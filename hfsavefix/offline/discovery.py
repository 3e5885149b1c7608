"""Finds the weights in a run folder, a checkpoint or a shard folder, and says how they are stored."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hfsavefix import backends
from hfsavefix.errors import SaveError, some
from hfsavefix.formats import folder as folders
from hfsavefix.model import names
from hfsavefix.model.tensors import Weight
from hfsavefix.storage import staging, verify


@dataclass
class Source:
    kind: str
    place: Path  # where the weights are
    backend: backends.Backend


@dataclass
class Found:
    kind: str
    place: Path
    tensors: dict[str, Weight]
    homes: list[Path]  # where to look for its config and tokenizer, nearest first
    passed_over: list[str] = field(default_factory=list)


def find(path: Path, skip_own_files: bool = False) -> Found:
    """The newest complete set of weights at or below `path`."""
    if not path.is_dir():
        raise SaveError(f"{path} is not a folder." if path.exists() else f"{path} does not exist.")
    failures = []
    for folder in _newest_first(path):
        for source in sources_in(folder):
            if skip_own_files and source.place.parent == path and folders.is_weight_file(source.place):
                continue
            try:
                tensors = _usable(source)
            except (SaveError, OSError) as error:
                failures.append(str(error))
                continue
            homes = [folder]
            while _is_part(homes[-1]):
                homes.append(homes[-1].parent)
            return Found(source.kind, source.place, tensors, homes, failures)
    raise SaveError(" ".join(failures) or f"{path} holds no weights, in any layout that hfsavefix knows.")


def is_adapter(found: Found) -> bool:
    return found.place.name in folders.ADAPTER_ENTRIES or any(".lora_" in name for name in found.tensors)


def _is_part(folder: Path) -> bool:
    return folder.parent.name.startswith(staging.PREFIX) or bool(
        re.fullmatch(r"checkpoint-\d+|global_step\d+|pytorch_model_fsdp_\d+|_rescue-.*|_stage-.*", folder.name)
    )


def _newest_first(path: Path) -> list[Path]:
    """The folder's own weights come first: a final save is no older than the last checkpoint, unless it says so."""
    steps = {}
    for child in path.iterdir():
        numbered = re.fullmatch(r"(?:checkpoint|_rescue-step)-(\d+)(?:-(\d+))?", child.name)
        if numbered and child.is_dir():
            steps[child] = int(numbered[1]), int(numbered[2] or 0)
    checkpoints = sorted(steps, key=steps.__getitem__, reverse=True)
    complete_stages = filter(None, map(staging.sealed_in, staging.stages_in(path)))
    own = [source.place.stat().st_mtime for source in sources_in(path)]
    newer = [folder for folder in checkpoints[:1] if own and folder.stat().st_mtime > max(own) + 60]
    return list(dict.fromkeys([*complete_stages, *newer, path, *checkpoints]))


def sources_in(folder: Path) -> Iterator[Source]:
    entries = [place for _, place in backends.whole.find_checkpoints(folder)]
    found = [
        Source(kind, place, backend) for backend in backends.ALL for kind, place in backend.find_checkpoints(folder)
    ]
    # Weight files first, and last those that the backend cannot read.
    order: dict[object, int] = {backends.whole: -1, backends.fsdp1: 1, backends.neuron: 1}
    return iter(
        sorted(found, key=lambda s: (order.get(s.backend, 0), s.place in entries and is_stale(s.place, entries)))
    )


def is_stale(entry: Path, entries: list[Path]) -> bool:
    """Whether a later save put its weights beside this file without removing it."""
    if entry.is_symlink():  # the Hub cache, where times are those of the downloads
        return False
    later = [
        other
        for other in entries
        if other.name in folders.MODEL_ENTRIES and other.stat().st_mtime > entry.stat().st_mtime
    ]
    # Published models often have the same weights in both formats. Only a Trainer's folder is suspect for that.
    by_trainer = (entry.parent / "training_args.bin").exists() and not (entry.parent / ".gitattributes").exists()
    return any(by_trainer or ("safetensors" in entry.name) == ("safetensors" in other.name) for other in later)


def flattened(tensor_names: Iterable[str]) -> list[str]:
    return [name for name in tensor_names if re.search(r"_fsdp_shard|(^|\.)_?flat_param(_\d+)?$", name)]


def _usable(source: Source) -> dict[str, Weight]:
    tensors = source.backend.read_checkpoint(source.place)
    wanted = names.adapter_only(tensors) or tensors
    shapes = {name: tensor.spec.shape for name, tensor in wanted.items()}
    unusable = verify.placeholders(shapes) + flattened(wanted)
    if unusable:
        raise SaveError(f"{source.place} holds placeholders or one rank's shards, not weights ({some(unusable, 2)}).")
    if not tensors:
        raise SaveError(f"{source.place} holds no tensors.")
    return tensors
