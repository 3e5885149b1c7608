"""Removes wrappers' names from stored keys. A file has no types to go by, so the model's own names decide."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")
# No model calls a submodule by one of these names. `module` is different.
_NEVER_REAL = frozenset(
    {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_fpw_module", "_orig_module"}
)


def without_wrappers(tensors: Mapping[str, T], real_names: Collection[str] = ()) -> dict[str, T]:
    clean = {".".join(p for p in name.split(".") if p not in _NEVER_REAL): value for name, value in tensors.items()}
    own_depth = _module_depth(real_names)
    extra = max(_module_depth(clean) - own_depth, 0)
    return {name[extra * len("module.") :]: value for name, value in clean.items()}


def _module_depth(names: Collection[str]) -> int:
    """How many times `module.` starts all of these names."""
    depth = 0
    while names and all(name.startswith("module." * (depth + 1)) for name in names):
        depth += 1
    return depth
