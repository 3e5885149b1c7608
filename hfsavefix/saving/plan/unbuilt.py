"""Tensors in a base's files that transformers does not build, such as a draft head. A server may still use them."""

from __future__ import annotations

import contextlib
import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats.tensors import Spec, Stored
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Weight
from hfsavefix.saving.plan import architecture, layout


def carried_over(merged: Inventory, base: Path) -> Inventory:
    found: dict[str, Stored] = {}
    with contextlib.suppress(SaveError, OSError, architecture.NotBuiltError):  # a live model needs no files
        found = _in(base, merged.twin)
    weights = {name: Weight(stored.spec, gather=partial(_read, stored)) for name, stored in found.items()}
    return dataclasses.replace(merged, weights={**merged.weights, **weights}, as_named=[*merged.as_named, *weights])


def _read(stored: Stored, is_wanted: bool) -> torch.Tensor | None:
    return stored.read() if is_wanted else None


def _in(base: Path, model: Any) -> dict[str, Stored]:
    values, entries = folders.read_json(base / folders.CONFIG), folders.model_entries(base)
    # With another class, what is left over is the base's own head.
    if not entries or values.get("architectures") != [type(model).__name__] or values.get("quantization_config"):
        return {}
    stored, state = folders.read_weights(entries[0]), architecture.state_of(model)
    own = architecture.finder(model, [*state, *dict(model.named_buffers())])
    if all(map(own, stored)):
        return {}
    steps = layout.of(model, {name: name for name in state}, {name: Spec.of(t) for name, t in state.items()})
    saved = architecture.finder(model, layout.specs_of(steps))
    rest = {name for name in stored if not (own(name) or saved(name) or architecture.RETIRED.search(name))}
    comparison = architecture.compare(model, {name: tensor.spec for name, tensor in stored.items()})
    # If one of the model's tensors was not found, it may be among these under a name that the loader would map to it.
    is_accounted_for = not set(comparison.missing) - set(getattr(model, "_tied_weights_keys", None) or ())
    return {name: stored[name] for name in sorted(rest - set(comparison.surplus))} if is_accounted_for else {}
