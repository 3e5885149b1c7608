"""Carries an optimizer's state: for each parameter, tensors of its shape and a few numbers, such as the step."""

from __future__ import annotations

import collections
from typing import Any

import torch

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats.tensors import FLOATS
from hfsavefix.model import attributes, wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Weight
from hfsavefix.reshard import parts
from hfsavefix.reshard.parts import Stepped
from hfsavefix.reshard.saved_state import SavedState, number

_PROBE = (64, 65)  # large enough to be quantized, and a matrix, so that it would be factored
_ADAMS = {"Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"}  # DeepSpeed's config picks one of these by itself
Example = dict[str, Any]  # the slots that the live optimizer makes for a parameter of that shape


class Slots:
    def __init__(self, optimizer: Any, stepped: list[Stepped]) -> None:
        self.optimizer, self.stepped = optimizer, stepped
        alike = {self._kind(each): each for each in stepped}
        self.examples = {kind: _example(optimizer, each) for kind, each in alike.items()}

    @staticmethod
    def _kind(each: Stepped) -> tuple[object, ...]:
        return each.group, each.tensor.dtype, parts.local(each.tensor).device

    def require_same_optimizer(self, saved: SavedState, saved_class: str, step: int) -> None:
        own_class = type(self.optimizer).__name__
        if saved_class not in ("", own_class) and not {saved_class, own_class} <= _ADAMS:
            raise SaveError(f"it has the state of another optimizer: {saved_class}, and this run uses {own_class}")
        for slot, value in (item for example in self.examples.values() for item in example.items()):
            if not (_is_per_element(value) or _is_number(value)):
                raise SaveError(f"{own_class} keeps {slot} quantized or factored, which cannot be resharded")
        theirs = {slot for each in saved.slots.values() for slot in each}
        own = {slot for example in self.examples.values() for slot in example}
        if theirs != own and (theirs or (step and not saved_class)):
            slots = f"{some(theirs) or 'nothing'}, and this run's {own_class} keeps {some(own) or 'nothing'}"
            raise SaveError(f"it has the state of another optimizer, which keeps {slots}")

    def require_same_shapes(self, saved: SavedState, live: Inventory) -> None:
        for each in self.stepped:
            example = self.examples[self._kind(each)]
            for weight in each.runs.keys() & saved.slots.keys():
                for slot, like in example.items():
                    if not _fits(saved.slots[weight].get(slot), like, weight):
                        name = live.first_names[weight]
                        raise SaveError(f"its {slot} of {name} is absent, of another shape, or laid out by shard")

    def load(self, saved: SavedState) -> None:
        """Makes all slots before it reads any. Buffers that were freed between them would stay in the heap."""
        self.optimizer.state.clear()
        for each in self.stepped:
            known = {weight: saved.slots[weight] for weight in each.runs if weight in saved.slots}
            # FSDP1 gives no gradient, and so no state, to a parameter of which this rank has nothing.
            if known and (each.tensor.numel() or wrappers.is_a(each.tensor, "torch", "DTensor")):
                example = self.examples[self._kind(each)]
                self.optimizer.state[each.tensor] = {slot: _made(each, slot, example[slot], known) for slot in example}
        for each in self.stepped:
            for slot, made in self.optimizer.state.get(each.tensor, {}).items():
                is_per_element = _is_per_element(self.examples[self._kind(each)][slot])
                for weight in (weight for weight in each.runs if is_per_element and weight in saved.slots):
                    parts.fill(each.part_in(made, weight), saved.slots[weight][slot])


def _example(optimizer: Any, like: Stepped) -> Example:
    """Optimizers make their state in their first step. This one takes that on a parameter of ours."""
    held = parts.local(like.tensor)
    probe = torch.nn.Parameter(torch.ones(_PROBE, dtype=held.dtype, device=held.device))
    probe.grad = torch.ones_like(probe)
    state: dict[torch.Tensor, Example] = collections.defaultdict(dict)
    apart = {"state": state, "param_groups": [{**optimizer.param_groups[like.group], "params": [probe]}]}
    try:
        with attributes.replaced(optimizer, **apart, _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={}):
            type(optimizer).step(optimizer)  # a scheduler counts the calls of the instance's method
    except Exception as error:
        raise SaveError(f"{type(optimizer).__name__} does not show what state it keeps ({describe(error)})") from error
    return {slot: value for slot, value in state[probe].items() if value is not None}


def _is_per_element(value: Any) -> bool:
    return torch.is_tensor(value) and value.shape == _PROBE and value.is_floating_point() and value.element_size() > 1


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or (torch.is_tensor(value) and value.dim() == 0)


def _fits(value: Any, like: Any, weight: Weight) -> bool:
    if _is_per_element(like):
        return isinstance(value, Weight) and value.spec.shape == weight.spec.shape and value.spec.dtype in FLOATS
    return isinstance(value, (int, float)) or (isinstance(value, Weight) and value.spec.numel == 1)


def _made(each: Stepped, slot: str, like: Any, known: dict[Weight, dict[str, Any]]) -> Any:
    if not _is_per_element(like):
        # In a flat buffer, a parameter that has missed steps shares the count of the others.
        value = max(number(slots[slot]) for slots in known.values())
        return like.new_tensor(value) if torch.is_tensor(like) else type(like)(value)
    return torch.zeros_like(each.tensor, dtype=like.dtype, device=like.device)
