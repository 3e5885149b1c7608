"""What the installed `from_pretrained` makes of tied tensors. A model's constructor does not show that."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
import transformers

from hfsavefix.model.stand_ins import twin
from hfsavefix.saving.plan import architecture


def left_empty(model: Any, stored: Collection[str]) -> dict[str, str]:
    """Returns the names that the loader would not fill, each with the stored name that it is tied to.

    From 4.51 to 4.57 it puts each stored tensor into its own module, and then calls `tie_weights`. That copies in one
    direction only, and knows nothing of ties that a constructor made. Other releases fill a tie from any of its names.
    """
    if not (4, 51) <= architecture.release() < (5,):
        return {}
    state, find = architecture.state_of(model), architecture.finder(model, stored)
    groups = [group for group in architecture.aliases(state) if len(group) > 1 and any(map(find, group))]
    sources = {name: next(filter(None, map(find, group))) for group in groups for name in group}
    before = [(module, dict(module._parameters)) for module in model.modules()]
    try:
        for name in filter(find, sources):
            path, _, leaf = name.rpartition(".")
            loaded = torch.zeros((), dtype=state[name].dtype, device="cpu").expand(state[name].shape)
            model.get_submodule(path)._parameters[leaf] = torch.nn.Parameter(loaded, requires_grad=False)
        model.tie_weights()
        after = architecture.state_of(model)
    finally:
        for module, parameters in before:
            module._parameters.clear()
            module._parameters.update(parameters)
    return {name: source for name, source in sources.items() if after[name].is_meta}


def is_remade(model: Any, tied: Mapping[str, Hashable]) -> bool:
    """Returns whether the loader fills all these names if each tensor is stored under the first of its names only."""
    blank, first_names = twin.blank(model), {tied[name]: name for name in reversed(list(tied))}
    made = {name: group for group in architecture.aliases(architecture.state_of(blank)) for name in group}
    parted = [name for name in tied if first_names[tied[name]] not in made[name]]
    return not (parted or left_empty(blank, first_names.values()))


def overwritten(model: transformers.PreTrainedModel, stored: Collection[str]) -> list[list[str]]:
    """Returns the groups of stored tensors of which the loader keeps one. transformers 5 unties those that differ."""
    if architecture.release() >= (5,):
        return []
    find, groups = architecture.finder(model, stored), []
    for group in architecture.aliases(architecture.state_of(model)):
        found = sorted(set(filter(None, map(find, group))))
        # Where the loader does not make the tie, each name keeps its own values.
        if len(found) > 1 and not all(left_empty(model, [name]) for name in found):
            groups.append(found)
    return groups
