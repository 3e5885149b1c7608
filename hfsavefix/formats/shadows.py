"""Which names in a repository or a store would load in place of new weights. For where only names can be seen."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable

from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, MODEL_ENTRIES

_NUMBER = "[0-9]" * 5  # a star would match in subfolders too
_SHARDS = tuple(
    f"{stem}{alternative}-{_NUMBER}-of-{_NUMBER}{suffix}"
    for stem, suffix in (("model", ".safetensors"), ("pytorch_model", ".bin"))
    for alternative in ("", "-alt[0-9]")
)


def replaced_by(pushed: Collection[str]) -> list[str]:
    """Patterns for the files that would shadow or contradict these. An adapter's base stays."""
    if any(name in pushed for name in MODEL_ENTRIES):
        return [*MODEL_ENTRIES, *_SHARDS, *ADAPTER_ENTRIES, ADAPTER_CONFIG]
    return list(ADAPTER_ENTRIES) if any(name in pushed for name in ADAPTER_ENTRIES) else []


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns))
