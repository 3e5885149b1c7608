"""Tells whether the files that another writer has left are the whole model."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Hashable, Mapping
from typing import Any

import transformers
from torch import nn

from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.storage.verify import Written


def is_partial(inventory: Inventory, written: Written) -> bool:
    """Returns whether fewer elements were written than the model has, as when an override writes only a head."""
    ignored = getattr(inventory.twin, "_keys_to_ignore_on_save", None) or ()
    keeps_frozen = not wrappers.has_adapter(inventory.twin)
    needed = {
        id(tensor): tensor.numel()
        for name, tensor in inventory.stand_ins.items()
        if isinstance(tensor, nn.Parameter) and name not in ignored and (keeps_frozen or tensor.requires_grad)
    }
    return elements(written) < max(sum(needed.values()), 1)


def holds_the_plain_model(inventory: Inventory, written: Written) -> bool:
    """Checks upstream's save of an unsharded model. Renames and conversions keep the number of elements."""
    if wrappers.has_adapter(inventory.twin):
        return True
    tied_names = ties_to_store(inventory.twin, inventory.weights)
    return not is_partial(inventory, written) and written.specs.keys() >= set(tied_names)


def ties_to_store(model: Any, state: Mapping[str, Hashable]) -> list[str]:
    """Returns the tied names that must each be saved, since the model's config tells the loader not to tie them."""
    counts = collections.Counter(state.values())
    tied = {name: tensor for name, tensor in state.items() if counts[tensor] > 1}
    is_untied = getattr(getattr(model, "config", None), "tie_word_embeddings", True) is False
    if not (tied and is_untied and isinstance(model, transformers.PreTrainedModel)):
        return []
    from hfsavefix.saving.plan import ties

    with contextlib.suppress(Exception):  # a model that cannot be built from its config is saved as on stock
        return [] if ties.is_remade(model, tied) else list(tied)
    return []


def elements(written: Written) -> int:
    return sum(spec.numel for spec in written.specs.values())
