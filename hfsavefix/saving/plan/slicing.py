"""Lets a conversion that only picks elements, as that of fused experts does, run on slices of its input."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hfsavefix.formats.tensors import Spec, extent
from hfsavefix.model import pieces
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors
from hfsavefix.saving.plan.layout import Step


def sliced(step: Step, inventory: Inventory, spec: Spec) -> list[Step]:
    """Returns one step for each output, or the step itself if it needs its input whole. `spec` is the input's."""
    weight = inventory.weights[step.inputs[0]]
    comes_in_slices = not (weight in inventory.computed or weight.stride or pieces.comes_whole(weight))
    if step.convert is None or len(step.inputs) > 1 or not comes_in_slices:
        return [step]
    steps = []
    for name, view in _outputs_as_views(step, spec).items():
        output = {name: step.outputs[name]}
        if view.is_contiguous():  # one expert's matrix
            start = int(view.storage_offset())
            steps.append(Step(step.inputs, output, span=(start, start + view.numel())))
        elif _keeps_rows(view, spec):  # all experts, each transposed
            steps.append(Step(step.inputs, output, convert_rows=partial(_rows_of, view)))
    return steps if len(steps) == len(step.outputs) else [step]


class _WithoutCopies(TorchFunctionMode):
    """Leaves a view as it is where upstream would copy it, so that its strides still say where its elements are."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is torch.Tensor.contiguous else function(*args, **(kwargs or {}))


@torch.inference_mode(False)  # which keeps no record of views
def _outputs_as_views(step: Step, spec: Spec) -> Tensors:
    """Runs the conversion on a meta tensor, and returns the outputs that hold elements of it, unchanged."""
    whole = torch.empty(spec.shape, dtype=spec.torch_dtype, device="meta")
    try:
        with _WithoutCopies():
            outputs = step.apply({step.inputs[0]: whole})
    except RuntimeError:  # it needed the copy
        return {}
    is_unchanged = whole._version == 0
    return {
        n: view for n, view in outputs.items() if is_unchanged and view._base is whole and view.dtype == whole.dtype
    }


def _keeps_rows(view: torch.Tensor, spec: Spec) -> bool:
    """Returns whether each row of the view lies within the same row of the input."""
    row = math.prod(spec.shape[1:])
    end_of_first_row = view.storage_offset() + extent(view.shape[1:], view.stride()[1:])
    return len(view) == spec.shape[0] and view.stride(0) == row and end_of_first_row <= row


def _rows_of(view: torch.Tensor, tensors: Tensors, first_row: int) -> torch.Tensor:
    (rows,) = tensors.values()
    return rows.as_strided((len(rows), *view.shape[1:]), view.stride(), rows.storage_offset() + view.storage_offset())
