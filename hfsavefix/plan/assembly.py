"""Runs a plan's steps on the pieces as they arrive."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import torch

from hfsavefix.model import inventory as inventories
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.pieces import Batch
from hfsavefix.model.tensors import Tensors
from hfsavefix.plan.layout import Step
from hfsavefix.storage.writer import Parts


def outputs(steps: Iterable[Step], inventory: Inventory, batches: Iterable[Batch]) -> Iterator[Parts]:
    """For each batch, what can be written now. Pieces pass straight through, unless a step needs whole tensors."""
    remaining, step = iter(steps), None
    wholes: Tensors = {}
    for batch in batches:
        ready: Parts = []
        for piece, values in batch:
            step = step or next(remaining)
            weight = inventory.weights[piece.name]
            spec = dataclasses.replace(weight.spec, dtype=piece.dtype)
            if not (step.convert or weight.stride):
                ready += [(name, values) for name in step.outputs]
            elif piece.spec.numel == spec.numel and not inventories.is_view(values):  # so it will not be overwritten
                wholes[piece.name] = values
            else:
                if piece.start == 0:
                    wholes[piece.name] = torch.empty(spec.numel, dtype=spec.torch_dtype, device="cpu")
                wholes[piece.name][piece.start : piece.stop] = values
            if piece.name == step.inputs[-1] and piece.stop == spec.numel:
                ready += _converted(step, wholes, inventory) if wholes else []
                step, wholes = None, {}
        yield ready


def _converted(step: Step, flat: Tensors, inventory: Inventory) -> Parts:
    shaped = {}
    for name, values in flat.items():
        shape, stride = inventory.weights[name].spec.shape, inventory.weights[name].stride
        shaped[name] = values.as_strided(shape, stride) if stride else values.view(shape)
    return [(name, tensor.contiguous()) for name, tensor in step.apply(shaped).items()]
