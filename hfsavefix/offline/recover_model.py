"""Gives a full model's stored tensors the names of the architecture in its config, if they fit it."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hfsavefix.errors import SaveError, some
from hfsavefix.formats.folder import NAMED_WEIGHTS
from hfsavefix.log import logger
from hfsavefix.model import names
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Weight
from hfsavefix.saving.plan import architecture, ties


class MisfitError(SaveError):
    """The tensors do not fit the config. The message completes "the checkpoint ..."."""


def as_named(tensors: dict[str, Weight], model: nn.Module | None = None) -> Inventory:
    return Inventory(tensors, model, state=[], as_named=list(tensors))


def inventory(tensors: dict[str, Weight], config: dict[str, Any], is_borrowed: bool, scratch: Path) -> Inventory:
    """Lists the tensors, and fixes `config` in place. A borrowed config must account for every tensor."""
    config.pop(NAMED_WEIGHTS, None)
    if isinstance(config.get("architectures"), list):  # FSDP2 gives the model a class of its own
        config["architectures"] = [str(name).removeprefix("FSDP") for name in config["architectures"]]
    try:
        model = architecture.build(config)
        clean = names.without_wrappers(tensors, architecture.state_of(model))
        prefix, found = architecture.reading(model, {name: weight.spec for name, weight in clean.items()}, scratch)
        clean = {name.removeprefix(prefix): weight for name, weight in clean.items()}
        if size := architecture.follow_vocabulary(model, {n: w.spec.shape for n, w in clean.items()}, config):
            logger.warning(
                f"vocab_size is set to {size}, as in the embeddings; the tokenizer may not have the new tokens"
            )
            model = architecture.build(config)
            _, found = architecture.reading(model, {name: weight.spec for name, weight in clean.items()}, scratch)
    except architecture.NotBuiltError as reason:
        if is_borrowed:
            _require_layers(tensors, config.get("num_hidden_layers"))
        logger.warning(f"the tensors keep their names and were not compared with the architecture: {reason}")
        return as_named(names.without_wrappers(tensors))
    if found.missing:
        instead = f", and has {some(found.unused, 2)}" if found.unused else ""
        raise _misfit(f"is missing {some(found.missing)}{instead}", model)
    if found.wrong_shape:
        raise _misfit(f"has another shape for {some(found.wrong_shape)}", model)
    if dropped := found.unused if is_borrowed else found.surplus:
        raise _misfit(f"has {len(dropped)} tensors that the model would drop: {some(dropped)}", model)
    if found.unused:
        logger.warning(f"{some(found.unused)} are kept, but {type(model).__name__} does not use them")
    return _in_the_models_names(model, clean, is_borrowed)


def _misfit(problem: str, model: nn.Module) -> MisfitError:
    return MisfitError(f"is not a {type(model).__name__}: it {problem}")


def _require_layers(tensors: dict[str, Weight], count: object) -> None:
    """Checks the number of layers, if there is a single stack. Nothing else can be compared without the model."""
    layers = {match.groups() for name in tensors if (match := re.match(r"(.*?\b(?:layers?|h|blocks))\.(\d+)\.", name))}
    if isinstance(count, int) and len({stack for stack, _ in layers}) == 1 and len(layers) != count:
        raise MisfitError(f"has {len(layers)} layers, not {count}")


def _in_the_models_names(model: nn.Module, tensors: dict[str, Weight], is_borrowed: bool) -> Inventory:
    """Lists the tensors for `save_pretrained`'s layout, if they have the model's in-memory names."""
    state, weights = architecture.state_of(model), {}
    for group in architecture.aliases(state):
        stored = [name for name in group if name in tensors and tensors[name].spec.shape == state[name].shape]
        if not stored:
            return as_named(tensors, model)
        is_tied = all(are_same(tensors[stored[0]], tensors[name]) for name in stored[1:])
        if is_borrowed and not is_tied:
            raise _misfit(f"has different values for {some(stored)}, which that config ties", model)
        weights.update({name: tensors[name if name in stored and not is_tied else stored[0]] for name in group})
    # A name that the loader would not fill from its tie needs a copy of its own.
    firsts = [group[0] for group in architecture.aliases(state)]
    weights |= {name: dataclasses.replace(weights[name]) for name in ties.left_empty(model, firsts)}
    others = [name for name in tensors if name not in state]
    return Inventory({**tensors, **weights}, model, list(state), as_named=others)


def are_same(first: Weight, second: Weight) -> bool:
    """Returns whether two weights are equal. FSDP stores a tie under each name, and training may have untied it."""
    return first.cut == second.cut or torch.equal(first.read(), second.read())
