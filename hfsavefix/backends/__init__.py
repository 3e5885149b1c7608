"""The ways of cutting a model: one file each, which meets `Backend`. Importing them imports no torch."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from hfsavefix.backends import deepspeed_layers, dtensor, fsdp1, neuron, offloaded, pipeline, whole, xla, zero
from hfsavefix.model.tensors import Taken, Weight

if TYPE_CHECKING:
    from torch import nn


class Backend(Protocol):
    def claim(self, model: nn.Module) -> Taken | None:
        """What this backend has taken, if it runs the model. Changes nothing, and is not collective."""

    def reading(self, model: nn.Module, gathers: bool) -> AbstractContextManager[object]:
        """Whatever must surround reading them. Entered on every rank. `gathers`: some come from its own gather."""

    def rescue(self, model: nn.Module, folder: Path) -> None:
        """Write the backend's own checkpoint, after a failed save. Called on every rank."""

    def find_checkpoints(self, folder: Path) -> list[tuple[str, Path]]:
        """What to call each of this backend's checkpoints in `folder`, and where it is. The best comes first."""

    def read_checkpoint(self, path: Path) -> dict[str, Weight]:
        """The tensors of one of those, read no further than their headers."""


# The first to claim a model has it.
ALL: tuple[Backend, ...] = (fsdp1, pipeline, dtensor, deepspeed_layers, zero, xla, neuron, offloaded, whole)
