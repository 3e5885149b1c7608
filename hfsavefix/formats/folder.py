"""Reads a model folder as `from_pretrained` does: it knows the file names, and which of them wins."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError, UnknownFormatError, describe, some
from hfsavefix.formats import limits, safetensors, torch_zip
from hfsavefix.formats.tensors import Stored

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Entry points, most preferred first.
MODEL_ENTRIES = (SINGLE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_ENTRIES = ("adapter_model.safetensors", "adapter_model.bin")
_SHARD = re.compile(r"(model|pytorch_model)(-alt\d+)?-\d{5}-of-\d{5}\.(safetensors|bin)")
# Diffusers' names, and variants such as model.fp16.safetensors, which load only when asked for.
_STEMS = "model|pytorch_model|diffusion_pytorch_model|pytorch_lora_weights"
_OTHER_ENTRY = re.compile(rf"({_STEMS})((\.\w+)?\.(safetensors|bin)|\.(safetensors|bin)\.index(\.\w+)?\.json)")
_ANY_SHARD = re.compile(rf"({_STEMS})(\.\w+|-alt\d+)?-\d+-of-\d+(\.\w+)?\.(safetensors|bin)")
NAMED_WEIGHTS = "transformers_weights"  # a config's own name for its entry point


def present(folder: Path, entries: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in entries if (folder / name).is_file()]


def entry_point(folder: Path) -> Path | None:
    """Returns the file from which the folder's weights load."""
    return next(iter(present(folder, ADAPTER_ENTRIES + MODEL_ENTRIES)), None)


def model_entries(folder: Path) -> list[Path]:
    """Returns the entry points of the model that loads by default, most preferred first."""
    with contextlib.suppress(SaveError, OSError):
        if (name := read_json(folder / CONFIG).get(NAMED_WEIGHTS)) is not None:
            return list(filter(Path.is_file, [inside(folder, name, folder / CONFIG)]))
    return present(folder, MODEL_ENTRIES)


def other_entries(folder: Path) -> list[Path]:
    """Returns the entry points of variants, and diffusers' own."""
    paths = (path for path in folder.iterdir() if _OTHER_ENTRY.fullmatch(path.name) and path.is_file())
    return sorted(path for path in paths if path.name not in MODEL_ENTRIES)


def is_any_weight_file(path: Path) -> bool:
    """Returns whether this is a weight file, including the kinds that a save leaves alone."""
    return is_weight_file(path) or any(pattern.fullmatch(path.name) for pattern in (_OTHER_ENTRY, _ANY_SHARD))


def shards_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _SHARD.fullmatch(path.name))


def is_index(path: Path) -> bool:
    return ".index." in path.name and path.suffix == ".json"


def format_of(weight_file: Path) -> str:
    return ".safetensors" if ".safetensors" in weight_file.suffixes else ".bin"


def is_weight_file(path: Path) -> bool:
    return path.name in MODEL_ENTRIES + ADAPTER_ENTRIES or bool(_SHARD.fullmatch(path.name))


def read_bytes(path: Path) -> bytes:
    """Reads a file other than weights. Raises if it is over the size limit."""
    limits.require_small(path)
    return path.read_bytes()


def parse_json(path: Path) -> object:
    """Reads strict JSON in UTF-8, as transformers does, and so refuses what that would refuse."""
    try:
        return json.loads(read_bytes(path).decode("utf-8"))
    except (ValueError, RecursionError) as error:
        raise SaveError(f"{path} is not valid JSON in plain UTF-8 ({describe(error)}). Correct the file.") from error
    except MemoryError as error:
        raise limits.TooLargeError(f"{path} does not fit into memory. Shorten it, or use a larger machine.") from error


def read_json(path: Path) -> dict[str, Any]:
    content = parse_json(path)
    if not isinstance(content, dict):
        raise SaveError(f"{path} does not hold a JSON object. Correct the file.")
    return content


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()


def inside(folder: Path, name: object, named_by: Path) -> Path:
    """Returns `folder / name`, or raises if that leaves the folder. Links are allowed, for the Hub cache."""
    if not isinstance(name, str) or "\0" in name or os.path.isabs(name) or ".." in Path(name).parts:
        raise SaveError(f"{named_by} points outside its folder, at {name!r}. It was not followed.")
    return folder / name


def weight_map(index: Path) -> dict[str, Path]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise SaveError(f"{index} has no weight_map.")
    return {name: inside(index.parent, file, index) for name, file in files.items()}


def read_weights(entry: Path) -> dict[str, Stored]:
    """Returns the tensors that load from a weight file, or from an index and its shards."""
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
