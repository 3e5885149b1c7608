"""Removes wrappers' names from stored keys. A file has no types to go by, so the model's own names decide."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")
# No model calls a submodule by one of these names. `module` is different.
_WRAPPER_NAMES = frozenset(
    {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_fpw_module", "_orig_module"}
)
_ADAPTER = re.compile(r"(?:^|\.)(?:lora_A|lora_embedding_A|ia3_l|modules_to_save|prompt_encoder)\.([^.]+)")


def without_wrappers(tensors: Mapping[str, T], real_names: Collection[str] = ()) -> dict[str, T]:
    clean = {".".join(p for p in name.split(".") if p not in _WRAPPER_NAMES): value for name, value in tensors.items()}
    own_depth = _module_depth(real_names)
    extra = max(_module_depth(clean) - own_depth, 0)
    return {name[extra * len("module.") :]: value for name, value in clean.items()}


def _module_depth(names: Collection[str]) -> int:
    """Returns how many times `module.` starts all of these names."""
    depth = 0
    while names and all(name.startswith("module." * (depth + 1)) for name in names):
        depth += 1
    return depth


def common_prefixes(names: Collection[str]) -> list[str]:
    """Returns the attributes under which all of these names lie, shortest first: "", "net.", "net.model."."""
    columns = zip(*(name.split(".")[:-1] for name in names))
    parts = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
    return ["".join(f"{part}." for part in parts[:depth]) for depth in range(len(parts) + 1)]


def adapters_in(names: Collection[str]) -> list[str]:
    """Returns the adapters in a live PEFT state dict, `default` first. An adapter file does not name them."""
    found = {match[1] for name in names if (match := _ADAPTER.search(name))} - {"weight", "bias"}
    if any("default" in name.split(".") for name in names):
        found.add("default")
    return sorted(found, key=lambda name: (name != "default", name))


def without_adapter(name: str, adapter: str) -> str:
    """Returns a live tensor's name in an adapter file. Where the model can be built, ask PEFT instead."""
    name = re.sub(rf"(\.lora_magnitude_vector\.{re.escape(adapter)})\.weight$", r"\1", name)
    return re.sub(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)", "", name)
