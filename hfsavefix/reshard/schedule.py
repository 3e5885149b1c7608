"""Carries what belongs to no one parameter: the groups' settings, the scheduler and the loss scale."""

from __future__ import annotations

from typing import Any

import torch
from transformers import Trainer

from hfsavefix.errors import SaveError
from hfsavefix.reshard.parts import Stepped
from hfsavefix.reshard.saved_state import LossScale, SavedState, number

# These say how a step is computed on this run's devices, and not what it computes.
_OF_THIS_RUN = {"params", "param_names", "step", "fused", "foreach", "capturable", "differentiable"}
_RATES = {"lr", "initial_lr"}


class Groups:
    """The live optimizer's groups, each with the saved ones that its parameters were in. Backends regroup them."""

    def __init__(self, optimizer: Any, stepped: list[Stepped], saved: SavedState) -> None:
        self.live, self.saved = optimizer.param_groups, saved
        self.undecided: set[str] = set()  # settings in which the parameters of one live group have differed
        group_of = {weight: index for index, group in enumerate(saved.groups) for weight in group["params"]}
        found: list[set[int]] = [set() for _ in self.live]
        for each in stepped:
            found[each.group].update(group_of[weight] for weight in each.runs if weight in group_of)
        self.sources = [sorted(indices) or [min(own, len(saved.groups) - 1)] for own, indices in enumerate(found)]
        self.settings = [self._agreed(group, indices) for group, indices in zip(self.live, self.sources)]

    def _agreed(self, group: dict[str, Any], indices: list[int]) -> dict[str, Any]:
        sources = [self.saved.groups[index] for index in indices]
        keys = {key for key in group.keys() - _OF_THIS_RUN if key[:1] != "_" and all(key in each for each in sources)}
        values = {key: [number(each[key]) for each in sources] for key in keys}
        differing = {key for key in keys if any(value != values[key][0] for value in values[key])}
        if differing & _RATES:
            raise SaveError("its parameters have different learning rates, and this run has them in one group")
        self.undecided |= differing
        return {key: values[key][0] for key in keys - differing}

    def load(self, scheduler: Any) -> None:
        """Loads the settings and the scheduler. Between DeepSpeed's and torch's, that is stepped as often instead."""
        state, own = self.saved.scheduler, scheduler.state_dict()
        is_other_kind = ("last_batch_iteration" in state) != ("last_batch_iteration" in own)
        for group, settings in zip(self.live, self.settings):
            for key, value in settings.items():
                if not (is_other_kind and key in _RATES):
                    group[key] = group[key].new_tensor(value) if torch.is_tensor(group[key]) else value
        if not is_other_kind:
            scheduler.load_state_dict(self._regrouped(state, own))
            return
        for _ in range(state["last_epoch"] if "last_epoch" in state else state["last_batch_iteration"] + 1):
            scheduler.step()

    def _regrouped(self, state: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """A scheduler has lists with an entry for each group, and may have schedulers inside it."""
        result = dict(state)
        for key in (key for key, value in state.items() if isinstance(value, list) and own.get(key)):
            if key == "_schedulers":
                result[key] = list(map(self._regrouped, state[key], own[key]))
            elif "lr" in key or "momentum" in key:
                # DeepSpeed drops an empty group, of which a scheduler may know.
                indices = [each[0] for each in self.sources] + [0] * len(own[key])
                result[key] = [state[key][min(index, len(state[key]) - 1)] for index in indices[: len(own[key])]]
        return result


def load_loss_scale(trainer: Trainer, saved: LossScale) -> None:
    of_torch = getattr(trainer.accelerator, "scaler", None)
    if of_torch is not None and of_torch.is_enabled():
        state = of_torch.state_dict()
        steps = saved.steps_since_overflow % state["growth_interval"]
        of_torch.load_state_dict({**state, "scale": float(saved.value), "_growth_tracker": steps})
    of_zero: Any = getattr(getattr(trainer.deepspeed, "optimizer", None), "loss_scaler", None)
    if hasattr(of_zero, "last_overflow_iter"):
        of_zero.cur_scale, of_zero.last_overflow_iter = saved.value, of_zero.cur_iter - saved.steps_since_overflow - 1
