"""The ways of sharding a model. Each is one module that meets `Backend`, and one row of `_SIGNS`.

A backend is imported only for a model that shows its sign. Importing any of them imports no torch.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from hfsavefix.model import wrappers
from hfsavefix.model.tensors import Taken, Weight

if TYPE_CHECKING:
    from torch import nn


class Backend(Protocol):
    def claim(self, model: nn.Module) -> Taken | None:
        """Returns what this backend has taken, if it runs the model. Changes nothing, and is not collective."""

    def reading(self, model: nn.Module, gathers: bool) -> AbstractContextManager[object]:
        """Surrounds reading the weights, on every rank. `gathers` is set if some come from its own gather."""

    def rescue(self, model: nn.Module, folder: Path) -> None:
        """Writes the backend's own checkpoint, after a failed save. Called on every rank."""

    def find_checkpoints(self, folder: Path) -> list[tuple[str, Path]]:
        """Returns a description and the path of each of this backend's checkpoints in `folder`, the best first."""

    def read_checkpoint(self, path: Path) -> dict[str, Weight]:
        """Returns the tensors of one of those checkpoints, read no further than their headers."""


def _has_module(model: nn.Module, package: str, *class_names: str) -> bool:
    return any(wrappers.is_a(module, package, name) for module in model.modules() for name in class_names)


def _has_attribute(model: nn.Module, name: str) -> bool:
    return any(name in vars(module) for module in model.modules())


def _has_tensor(model: nn.Module, is_marked: Callable[[object], bool]) -> bool:
    slots = (slots for module in model.modules() for slots in (module._parameters, module._buffers))
    return any(is_marked(tensor) for each in slots for _, tensor in each.items())


def _has_dtensors(model: nn.Module) -> bool:
    return _has_module(model, "torch", "FSDPModule") or _has_tensor(
        model, lambda t: wrappers.is_a(t, "torch", "DTensor")
    )


def _has_zero(model: nn.Module) -> bool:
    return _has_module(model, "deepspeed", "DeepSpeedEngine") or _has_tensor(model, lambda t: hasattr(t, "ds_tensor"))


# Each backend's module, and a sign without which its `claim` would return None. The first to claim a model has it.
_SIGNS: dict[str, Callable[[nn.Module], bool]] = {
    "fsdp1": lambda model: _has_module(model, "torch", "FullyShardedDataParallel"),
    "pipeline": lambda model: _has_attribute(model, "_pp_stage"),
    "dtensor": _has_dtensors,
    "deepspeed_layers": lambda model: _has_module(model, "deepspeed", "TensorParallel_Layer", "MoE", "AutoEPMoELayer"),
    "zero": _has_zero,
    "xla": lambda model: _has_module(model, "torch_xla", "XlaFullyShardedDataParallel"),
    "neuron": lambda model: _has_module(model, "optimum", "NeuronModelMixin"),
    "offloaded": lambda model: _has_attribute(model, "_hf_hook"),
    "whole": lambda model: True,
}


def candidates_for(model: nn.Module) -> Iterator[Backend]:
    """Yields the backends that may claim the model, in order, and imports each only when its turn comes."""
    for name, shows_its_sign in _SIGNS.items():
        try:
            is_ruled_out = not shows_its_sign(model)
        except Exception:  # the backend will meet the same error, and the claim then reports it
            is_ruled_out = False
        if not is_ruled_out:
            yield _load(name)


def load_all() -> list[Backend]:
    return [_load(name) for name in _SIGNS]


def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
