"""Gives the entries of a saved optimizer to the live model's weights, by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import Trainer

from hfsavefix.checkpoints.record import Record
from hfsavefix.errors import SaveError, some
from hfsavefix.model import names as tensor_names
from hfsavefix.model import optimizers, overrides
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.stand_ins import twin
from hfsavefix.model.tensors import Weight
from hfsavefix.reshard.parts import Stepped
from hfsavefix.reshard.saved_state import SavedState

Groups = Sequence[Sequence[Any]]


def by_weight(
    saved: SavedState, record: Record | None, trainer: Trainer, live: Inventory, stepped: list[Stepped]
) -> SavedState:
    """Returns it with a live `Weight` in place of each name or position. Raises unless the same ones are trained."""
    keys = [key for group in saved.groups for key in group["params"]]
    names = keys
    if not all(isinstance(key, str) for key in keys):
        groups = record.parameters if record and record.parameters else _derived(saved, trainer, live, stepped)
        names = [str(name) for group in groups for name in group]
    if len(names) != len(keys):
        raise SaveError("its record does not list the optimizer's parameters")
    key_of = tensor_names.without_wrappers(dict(zip(names, keys)), live.weights.keys())
    weight_of = {key: live.weights[name] for name, key in key_of.items() if name in live.weights}
    trained = {weight for each in stepped for weight in each.runs}
    # An optimizer may list frozen parameters, which have no state.
    lost = [name for name, key in key_of.items() if saved.slots.get(key) and weight_of.get(key) not in trained]
    unsaved = trained - set(weight_of.values())
    new = [name for weight, name in live.first_names.items() if weight in unsaved]
    new = [name for name in new if live.stand_ins[name].requires_grad]
    if lost or new:
        sides = [f"only {who} trains {some(each)}" for who, each in (("it", lost), ("this run", new)) if each]
        raise SaveError(f"it has other parameters: {'; '.join(sides)}")
    slots = {weight_of[key]: each for key, each in saved.slots.items() if each and key in weight_of}
    members = [[weight_of[key] for key in group["params"] if key in weight_of] for group in saved.groups]
    return dataclasses.replace(
        saved, slots=slots, groups=[{**group, "params": each} for group, each in zip(saved.groups, members)]
    )


def _derived(saved: SavedState, trainer: Trainer, live: Inventory, stepped: list[Stepped]) -> Groups:
    """Stock's `optimizer.pt` has positions. They follow Trainer's groups, or else those of the script's optimizer."""
    assert live.twin is not None
    trainers = _as_the_trainer_groups(trainer, live.twin)
    scripts: dict[int, list[str]] = {}
    names = live.first_names
    for each in stepped:
        scripts.setdefault(each.group, []).extend(names[weight] for weight in each.runs)
    candidates = {tuple(tuple(group) for group in groups if group) for groups in (trainers, scripts.values())}
    fitting = [groups for groups in candidates if _fits(groups, saved, live)]
    if len(fitting) != 1:
        why = "two orders of this run's fit them" if fitting else "their number or shapes are not this run's"
        raise SaveError(f"it may have other parameters: optimizer.pt does not name them, and {why}")
    return fitting[0]


def _as_the_trainer_groups(trainer: Trainer, model: nn.Module) -> Groups:
    """An override of `create_optimizer` is asked, on a copy. Under DeepSpeed's own optimizer, nothing calls it."""
    trained = {id(parameter): name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if overrides.are_stock_methods(trainer, "create_optimizer"):
        decayed = set(trainer.get_decay_parameter_names(model))
        return [[name for name in trained.values() if (name in decayed) is decays] for decays in (True, False)]
    asked = twin.shallow_copy(trainer, model=model, model_wrapped=model, optimizer=None)
    try:
        made = asked.create_optimizer() or asked.optimizer
        name_of = {id(parameter): name for name, parameter in model.named_parameters()}
        return [[name_of[id(parameter)] for parameter in group] for group in optimizers.groups_of(made)]
    except Exception:  # it needs the live model, so the live optimizer has to tell
        return []


def _fits(groups: Groups, saved: SavedState, live: Inventory) -> bool:
    positions = [group["params"] for group in saved.groups if group["params"]]
    return list(map(len, groups)) == list(map(len, positions)) and all(
        slot.spec.shape in ((), live.weights[name].spec.shape)
        for names, keys in zip(groups, positions)
        for name, key in zip(names, keys)
        for slot in saved.slots.get(key, {}).values()
        if isinstance(slot, Weight)
    )
