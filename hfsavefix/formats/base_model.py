"""Finds and fingerprints the model that a fine-tuning started from."""

from __future__ import annotations

import contextlib
import functools
import os
import zlib
from pathlib import Path

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import CONFIG

SAMPLED_TENSORS, SAMPLED_BYTES = 1024, 256


def on_this_machine(name: object, revision: object = None) -> Path | None:
    """Returns the folder of that name, or the model's snapshot in the Hub cache. Nothing is downloaded."""
    if not name or not isinstance(name, (str, os.PathLike)):
        return None
    if os.path.isfile(os.path.join(name, CONFIG)):
        return Path(name)
    with contextlib.suppress(ImportError, ValueError, OSError):
        import huggingface_hub

        wanted = str(revision) if revision else None
        cached = huggingface_hub.try_to_load_from_cache(os.fspath(name), CONFIG, revision=wanted)
        return Path(cached).parent if isinstance(cached, str) else None
    return None


def fingerprint(folder: Path) -> str | None:
    """Returns a checksum of a few values of each tensor, however the files are sharded, or None if unreadable."""
    with contextlib.suppress(SaveError, OSError):
        for entry in folders.model_entries(folder)[:1]:
            return _fingerprint(entry.absolute(), entry.stat().st_mtime_ns)
    return None


@functools.lru_cache(maxsize=4)  # every checkpoint asks
def _fingerprint(entry: Path, _version: int) -> str:
    stored, checksum = folders.read_weights(entry), 0
    # In an order that has no pattern, since a fine-tuning may have changed only one kind of layer.
    for name in sorted(stored, key=lambda name: (zlib.crc32(name.encode()), name))[:SAMPLED_TENSORS]:
        with open(stored[name].path, "rb", buffering=0) as file:
            file.seek(stored[name].offset)
            checksum = zlib.crc32(file.read(min(stored[name].spec.nbytes, SAMPLED_BYTES)), checksum)
    return f"{checksum:08x}"
