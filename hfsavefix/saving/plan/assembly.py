"""Runs a plan's steps on the pieces as they arrive."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import torch

from hfsavefix.model import inventory as inventories
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.pieces import Batch
from hfsavefix.model.tensors import Tensors
from hfsavefix.saving.plan.layout import Step
from hfsavefix.storage.writer import Parts


def outputs(steps: Iterable[Step], inventory: Inventory, batches: Iterable[Batch]) -> Iterator[Parts]:
    """Yields, for each batch, what can be written now. Pieces pass straight through unless a step needs them whole."""
    remaining, step = iter(steps), None
    wholes: Tensors = {}
    for batch in batches:
        ready: Parts = []
        for piece, values in batch:
            step = step or next(remaining)
            weight = inventory.weights[piece.name]
            spec = dataclasses.replace(weight.spec, dtype=piece.dtype)
            is_last = piece.name == step.inputs[-1]
            if step.convert_rows and is_last:
                rows = values.view(-1, *spec.shape[1:])
                first_row = piece.start * len(rows) // max(len(values), 1)
                result = step.convert_rows({**_shaped(wholes, inventory), piece.name: rows}, first_row)
                ready += [(name, result) for name in step.outputs]
            elif not (step.convert or step.convert_rows or weight.stride):
                ready += [(name, values) for name in step.outputs]
            elif piece.spec.numel == spec.numel and not inventories.is_view(values):  # so it will not be overwritten
                wholes[piece.name] = values
            else:
                if piece.start == 0:
                    wholes[piece.name] = torch.empty(spec.numel, dtype=spec.torch_dtype, device="cpu")
                wholes[piece.name][piece.start : piece.stop] = values
            _, end = step.span or (0, spec.numel)
            if is_last and piece.stop == end:
                if wholes and not step.convert_rows:
                    ready += step.apply(_shaped(wholes, inventory)).items()
                step, wholes = None, {}
        yield ready


def _shaped(flat: Tensors, inventory: Inventory) -> Tensors:
    shaped = {}
    for name, values in flat.items():
        shape, stride = inventory.weights[name].spec.shape, inventory.weights[name].stride
        shaped[name] = (
            values.as_strided(shape, stride) if stride else values if values.shape == shape else values.view(shape)
        )
    return shaped
