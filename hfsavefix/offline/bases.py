"""Finds a base model: a folder, or a name on the Hub."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError, describe
from hfsavefix.formats import base_model, foreign
from hfsavefix.formats import folder as folders

_LARGE = (*foreign.SUFFIXES, ".ot", ".tflite", ".mlmodel", ".onnx_data", ".npz", ".tar", ".zip")


def snapshot(path: Path) -> Path:
    """Returns the current revision, if `path` is a model's top folder in the Hub cache."""
    revision = path / "refs/main"
    return path / "snapshots" / revision.read_text().strip() if revision.is_file() else path


def folder(base: str | os.PathLike[str]) -> Path:
    """Returns the base's folder. For a model on the Hub, it downloads everything but the weights."""
    if os.path.isdir(base):
        return snapshot(Path(base))
    return _download(base, None, ignore_patterns=[f"*{end}" for end in _LARGE])


def with_weights(base: str | os.PathLike[str], revision: str | None = None) -> Path:
    """Returns the base's folder. For a model on the Hub, it also downloads the weights, in one format."""
    if os.path.isdir(base):
        return snapshot(Path(base))
    cached = base_model.on_this_machine(base, revision)
    with contextlib.suppress(SaveError, OSError):  # offline, the Hub's client would miss even the model card
        if cached and any(map(folders.read_weights, folders.model_entries(cached)[:1])):
            return cached
    patterns = ("model*.safetensors", "pytorch_model*.bin")
    for pattern in patterns:
        place = _download(base, revision, allow_patterns=[pattern])
        if any(place.glob(pattern)):
            break
    return _download(base, revision, ignore_patterns=[f"*{end}" for end in _LARGE])


def _download(base: str | os.PathLike[str], revision: str | None, **patterns: Any) -> Path:
    try:
        import huggingface_hub

        return Path(huggingface_hub.snapshot_download(os.fspath(base), revision=revision, **patterns))
    except Exception as error:
        reason = describe(error).strip().splitlines()[0]
        raise SaveError(f"--base {base} is neither a folder nor a model on the Hub ({reason}).") from error


def named_by(adapter_config: dict[str, object]) -> Path | None:
    """Returns the base that an adapter's config names, if it is on this machine. Nothing is downloaded."""
    return base_model.on_this_machine(adapter_config.get("base_model_name_or_path"), adapter_config.get("revision"))
