"""Finds the names in a folder, a repository or a store that would load in place of new weights."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from hfsavefix.formats.folder import ADAPTER_CONFIG, ADAPTER_ENTRIES, MODEL_ENTRIES


def preferred_to(new: Collection[str]) -> list[str]:
    """Returns the entry points that the loader would take before those in `new`. An adapter's base is not one."""
    has_model, has_adapter = (any(name in new for name in kind) for kind in (MODEL_ENTRIES, ADAPTER_ENTRIES))

    def before_the_new(entries: tuple[str, ...]) -> list[str]:
        return list(itertools.takewhile(lambda name: name not in new, entries))

    if has_adapter:
        return before_the_new(ADAPTER_ENTRIES) + (before_the_new(MODEL_ENTRIES) if has_model else [])
    return [ADAPTER_CONFIG, *ADAPTER_ENTRIES, *before_the_new(MODEL_ENTRIES)] if has_model else []
