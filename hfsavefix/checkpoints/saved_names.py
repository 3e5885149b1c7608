"""Matches the names in a checkpoint's weight files with those of the live model."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import transformers

from hfsavefix.formats import folder as folders
from hfsavefix.formats.tensors import Spec, Stored
from hfsavefix.model import names as tensor_names
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.stand_ins import probe
from hfsavefix.saving.plan import layout
from hfsavefix.saving.plan.layout import Step

T = TypeVar("T")
PEFT_PREFIX = "base_model.model."


def conversions(model: Inventory, state: Mapping[str, Spec]) -> list[Step]:
    """Returns what `save_pretrained` makes of these tensors. They keep their names where that is not known."""
    if isinstance(model.twin, transformers.PreTrainedModel) and not wrappers.has_adapter(model.twin):
        with contextlib.suppress(probe.UnplannableError):
            return layout.of(model.twin, {name: model.weights[name] for name in state}, state)
    return layout.as_named(state)


def adapters_in(folder: Path, model: Any) -> dict[str, dict[str, Stored]]:
    """Returns the stored tensors of each of the model's adapters.

    PEFT puts an adapter in a folder of its name, unless that is `default`. transformers saves the active one.
    """
    is_peft = wrappers.is_a(model, "peft", "PeftModel")
    places = {name: folder / name for name in model.peft_config if is_peft and (folder / name).is_dir()}
    active = model.active_adapter if is_peft else model.active_adapters()[0]
    places.setdefault("default" if active in places else active, folder)
    entries = {name: folders.present(place, folders.ADAPTER_ENTRIES) for name, place in places.items()}
    return {
        name: folders.read_weights(found[0]) for name, found in entries.items() if found and name in model.peft_config
    }


def under_live_names(stored: Mapping[str, T], inventory: Inventory, adapter: str) -> dict[str, T]:
    """Returns an adapter's tensors under the model's names. PEFT shows those, by picking from the stand-ins."""
    import peft

    name_of = {id(tensor): name for name, tensor in inventory.stand_ins.items()}
    picked = peft.get_peft_model_state_dict(
        inventory.twin, dict(inventory.stand_ins), adapter, save_embedding_layers=False
    )
    renamed = {saved: name_of[id(tensor)] for saved, tensor in picked.items() if id(tensor) in name_of}
    names = {**{name: name for name in inventory.stand_ins}, **renamed}
    clean = tensor_names.without_wrappers(stored, names.keys())
    return {names[name]: clean[name] for name in clean.keys() & names.keys()}
