"""Removes wrappers' names from stored keys. A file has no types to go by, so the model's own names decide."""

from __future__ import annotations

import re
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


def adapter_only(tensors: Mapping[str, T]) -> dict[str, T]:
    """A live LoRA model's own tensors, under the names of an adapter file. Empty for any other state dict."""
    adapters = {found[1] for name in tensors if (found := re.search(r"\.lora_(?:embedding_)?A\.([^.]+)", name))}
    adapters -= {"weight", "bias"}  # in an adapter file the adapter's name is gone already
    if not adapters:
        return {}
    adapter = "default" if "default" in adapters else min(adapters)
    own = re.compile(rf"(?:(\.lora_\w+)|\.modules_to_save)\.{re.escape(adapter)}(?=\.|$)")
    return {own.sub(lambda found: found[1] or "", name): value for name, value in tensors.items() if own.search(name)}
