"""Limits what a folder can make hfsavefix read or build. Each limit is far above any published model's needs."""

from __future__ import annotations

import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError

MAX_FILE_BYTES = 256_000_000
MAX_LAYERS = 10_000
MAX_LABELS = 1_000_000
MAX_EXPERTS = 1_000_000  # in all layers together
MAX_PARTS = 1_000_000  # modules and parameters together
_UNBOUNDED = "trainer_state.json"  # its log grows with the run, and Trainer reads it whole too
_LAYERS = re.compile(r"(^|_)(layers?|depths?|blocks|stages|levels|codebooks|quantizers|flows)$")
_EXPERTS = re.compile(r"(^|_)experts$")


class TooLargeError(SaveError):
    """A file, or a count in a config, is over its limit."""


def require_small(path: Path) -> None:
    """Raises unless the file may be read into memory."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # a pipe or a device may never end
        raise SaveError(f"{path} is not a regular file. Put the right file in its place.")
    if status.st_size > MAX_FILE_BYTES and path.name != _UNBOUNDED:
        raise TooLargeError(
            f"{path} has {status.st_size:,} bytes, and the limit for such a file is {MAX_FILE_BYTES:,}. "
            "Put the right file in its place."
        )


def require_counts(config: Mapping[str, Any], path: Path | str) -> None:
    """Raises if a config, or one nested in it, asks for more layers, experts or labels than are ever built."""
    if config.get("auto_map"):  # remote code is never built, and its settings may mean anything
        return
    for what, count, limit in _counts(config):
        if count > limit:
            raise TooLargeError(f"{path} sets {what} to {count:,}, and the limit is {limit:,}. Correct the file.")


def _counts(config: Mapping[str, Any]) -> Iterator[tuple[str, int, int]]:
    pending = [("", config)]
    while pending:
        prefix, values = pending.pop()
        layers = {key: _largest(value) for key, value in values.items() if _LAYERS.search(key)}
        for key, value in values.items():
            if key in ("id2label", "label2id"):  # their keys are the user's words
                continue
            if isinstance(value, dict):
                pending.append((f"{prefix}{key}.", value))
            elif key in layers:
                yield prefix + key, layers[key], MAX_LAYERS
            elif key == "num_labels":
                yield prefix + key, _largest(value), MAX_LABELS
            elif _EXPERTS.search(key):
                depth = min(max([1, *layers.values()]), MAX_LAYERS)
                yield f"{prefix}{key}, over {depth:,} layers,", _largest(value) * depth, MAX_EXPERTS


def _largest(value: object) -> int:
    """Returns a count, or the largest of a list, which has a count for each stage or the numbers of layers."""
    entries = value if isinstance(value, list) else [value]
    return max((entry for entry in entries if isinstance(entry, int)), default=0)
