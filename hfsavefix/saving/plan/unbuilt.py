"""Tensors in a base's files that transformers does not build, such as a draft head. A server may still use them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hfsavefix.formats import folder as folders
from hfsavefix.formats.tensors import Spec, Stored
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Weight
from hfsavefix.saving.plan import architecture, layout


def stored_in(base: Path) -> dict[str, Stored]:
    """Returns the base's tensors, if its weights are here. Raises if they cannot be read."""
    entries = folders.model_entries(base)
    return folders.read_weights(entries[0]) if entries else {}


def carried_over(inventory: Inventory, base: Path, stored: Mapping[str, Stored]) -> Inventory:
    """Adds those of the base's `stored` tensors that the model has no place for, and does not have already."""
    found = {name: stored[name] for name in among(stored, base, inventory.twin) if name not in inventory.weights}
    weights = {name: Weight(stored.spec, gather=partial(_read, stored)) for name, stored in found.items()}
    as_named = [*inventory.as_named, *weights]
    return dataclasses.replace(inventory, weights={**inventory.weights, **weights}, as_named=as_named)


def _read(stored: Stored, is_wanted: bool) -> torch.Tensor | None:
    return stored.read() if is_wanted else None


def among(stored: Collection[str], base: Path, model: Any) -> list[str]:
    """Returns those of the base's names for which the model has no place."""
    values = folders.read_json(base / folders.CONFIG)
    # With another class, what is left over is the base's own head.
    if values.get("architectures") != [type(model).__name__] or values.get("quantization_config"):
        return []
    state = architecture.state_of(model)
    own = architecture.finder(model, [*state, *dict(model.named_buffers())])
    if all(map(own, stored)):
        return []
    model = layout.as_loaded_from(stored, model)
    steps = layout.of(model, {name: name for name in state}, {name: Spec.of(t) for name, t in state.items()})
    saved = architecture.finder(model, layout.specs_of(steps))
    rest = {name for name in stored if not (own(name) or saved(name) or architecture.RETIRED.search(name))}
    comparison = architecture.compare(model, dict.fromkeys(stored, Spec((), "float32")))  # only names are asked about
    # If one of the model's tensors was not found, it may be among these under a name that the loader would map to it.
    is_accounted_for = not set(comparison.missing) - set(getattr(model, "_tied_weights_keys", None) or ())
    return sorted(rest - set(comparison.surplus)) if is_accounted_for else []
