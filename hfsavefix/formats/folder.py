"""A model folder as `from_pretrained` sees it: the file names, and which of them wins."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError, UnknownFormatError, describe, some
from hfsavefix.formats import safetensors, torch_zip
from hfsavefix.formats.tensors import Stored

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Entry points, most preferred first.
MODEL_ENTRIES = (SINGLE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_ENTRIES = ("adapter_model.safetensors", "adapter_model.bin")
_SHARD = re.compile(r"(model|pytorch_model)(-alt\d+)?-\d{5}-of-\d{5}\.(safetensors|bin)")


def present(folder: Path, entries: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in entries if (folder / name).is_file()]


def entry_point(folder: Path) -> Path | None:
    """The file from which the folder's weights load."""
    return next(iter(present(folder, ADAPTER_ENTRIES + MODEL_ENTRIES)), None)


def shards_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _SHARD.fullmatch(path.name))


def is_index(path: Path) -> bool:
    return path.name.endswith(".index.json")


def is_weight_file(path: Path) -> bool:
    return path.name in MODEL_ENTRIES + ADAPTER_ENTRIES or bool(_SHARD.fullmatch(path.name))


def read_json(path: Path) -> dict[str, Any]:
    """Read as transformers reads: strict JSON in UTF-8. What it would refuse is refused here."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise SaveError(f"{path} is not valid JSON in plain UTF-8 ({describe(error)}). Correct the file.") from error
    if not isinstance(content, dict):
        raise SaveError(f"{path} does not hold a JSON object. Correct the file.")
    return content


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()


def inside(folder: Path, name: object, named_by: Path) -> Path:
    """`folder / name`, refused if it leaves the folder. Links are followed: the Hub cache is made of them."""
    if not isinstance(name, str) or "\0" in name or os.path.isabs(name) or ".." in Path(name).parts:
        raise SaveError(f"{named_by} points outside its folder, at {name!r}. It was not followed.")
    return folder / name


def weight_map(index: Path) -> dict[str, Path]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise SaveError(f"{index} has no weight_map.")
    return {name: inside(index.parent, file, index) for name, file in files.items()}


def read_weights(entry: Path) -> dict[str, Stored]:
    """The tensors that load from a weight file, or from an index and its shards."""
    if not is_index(entry):
        return _read_file(entry)
    files = weight_map(entry)
    absent = {path.name for path in files.values() if not path.is_file()}
    if absent:
        raise SaveError(f"{entry} names files that are not there: {some(absent)}.")
    shards = {path: _read_file(path) for path in sorted(set(files.values()))}
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    if files.keys() - tensors.keys():
        raise SaveError(f"{entry} is stale: its shards do not hold {some(files.keys() - tensors.keys())}.")
    return tensors


def _read_file(path: Path) -> dict[str, Stored]:
    if path.suffix == ".safetensors":
        return safetensors.read(path)
    if torch_zip.is_legacy(path):
        raise UnknownFormatError(f"{path} has torch's format from before 1.6, which hfsavefix does not read.")
    content = torch_zip.read(path)
    if not isinstance(content, dict) or (content and not any(isinstance(v, Stored) for v in content.values())):
        raise UnknownFormatError(f"{path} does not hold a state dict.")
    return {str(name): value for name, value in content.items() if isinstance(value, Stored)}
