"""Finds the weights in a run folder, a checkpoint or a shard folder, and says how they are stored."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from hfsavefix.backends import dcp_files, xla_files, zero_files
from hfsavefix.errors import SaveError, some
from hfsavefix.formats import folder as folders
from hfsavefix.model import names, pieces
from hfsavefix.model.pieces import Lazy
from hfsavefix.storage import staging, verify
from hfsavefix.storage.manifest import MANIFEST


@dataclass
class Source:
    kind: str
    place: Path  # where the weights are
    read: Callable[[], dict[str, Lazy]]


@dataclass
class Found:
    kind: str
    place: Path
    tensors: dict[str, Lazy]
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
    return bool(
        re.fullmatch(r"checkpoint-\d+|global_step\d+|pytorch_model_fsdp_\d+|_rescue-.*|_stage-.*", folder.name)
    )


def _newest_first(path: Path) -> list[Path]:
    """The folder's own weights come first: a final save is no older than the last checkpoint, unless it says so."""
    steps = {}
    for child in path.iterdir():
        numbered = re.fullmatch(r"(?:checkpoint|_rescue-step)-(\d+)", child.name)
        if numbered and child.is_dir():
            steps[child] = int(numbered[1])
    checkpoints = sorted(steps, key=steps.__getitem__, reverse=True)
    complete_stages = [stage for stage in staging.stages_in(path) if (stage / MANIFEST).exists()]
    own = [source.place.stat().st_mtime for source in sources_in(path)]
    newer = [folder for folder in checkpoints[:1] if own and folder.stat().st_mtime > max(own) + 60]
    return list(dict.fromkeys([*complete_stages, *newer, path, *checkpoints]))


def sources_in(folder: Path) -> Iterator[Source]:
    entries = folders.present(folder, folders.ADAPTER_ENTRIES + folders.MODEL_ENTRIES + ("pytorch_model_fsdp.bin",))
    for entry in sorted(entries, key=partial(_preference, entries)):
        yield Source("weight files", entry, partial(_weight_files, entry))
    for shards in (folder / "pytorch_model_fsdp_0", folder):
        if any(shards.glob("*.distcp")) or (shards / ".metadata").is_file():
            yield Source("an FSDP sharded checkpoint", shards, partial(dcp_files.read, shards))
    tags = {path.parent for pattern in ("*_states.pt", "*/*_states.pt") for path in folder.glob(pattern)}
    tags = {tag for tag in tags if not tag.name.startswith("checkpoint-")}
    for tag in sorted(tags, key=lambda tag: [int(number) for number in re.findall(r"\d+", tag.name)], reverse=True):
        yield Source("a DeepSpeed ZeRO checkpoint", tag, partial(zero_files.read, tag))
    if any(folder.glob(xla_files.PATTERN)):
        yield Source("XLA FSDP rank files", folder, partial(xla_files.read, folder))
    if any(folder.glob("pytorch_model_fsdp*_rank*.bin")):
        way_out = (
            "resume it on as many ranks, with the same FSDP settings, and call save_model() after hfsavefix.apply()"
        )
        yield _unreadable("an FSDP local checkpoint, one flat file per rank", folder, way_out)
    if any(any(folder.glob(pattern)) for pattern in ("tensor_parallel_shards", "shards/model", "adapter_*/*_shards")):
        quoted = shlex.quote(str(folder))
        yield _unreadable(
            "Neuron tensor-parallel shards", folder, f"run `optimum-cli neuron consolidate {quoted} {quoted}`"
        )


def _preference(entries: list[Path], entry: Path) -> tuple[bool, int]:
    return is_stale(entry, entries), entries.index(entry)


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


def _unreadable(kind: str, folder: Path, way_out: str) -> Source:
    def refuse() -> dict[str, Lazy]:
        raise SaveError(f"{folder} holds {kind}, which hfsavefix does not read. To get the model, {way_out}.")

    return Source(kind, folder, refuse)


def _weight_files(entry: Path) -> dict[str, Lazy]:
    return {name: pieces.whole(stored) for name, stored in folders.read_weights(entry).items()}


def flattened(tensor_names: Iterable[str]) -> list[str]:
    return [name for name in tensor_names if re.search(r"_fsdp_shard|(^|\.)_?flat_param(_\d+)?$", name)]


def _usable(source: Source) -> dict[str, Lazy]:
    tensors = source.read()
    wanted = names.adapter_only(tensors) or tensors
    shapes = {name: tensor.spec.shape for name, tensor in wanted.items()}
    hollow = verify.placeholders(shapes, really_empty=shapes) + flattened(wanted)
    if hollow:
        raise SaveError(f"{source.place} holds placeholders or one rank's shards, not weights ({some(hollow, 2)}).")
    if not tensors:
        raise SaveError(f"{source.place} holds no tensors.")
    return tensors
