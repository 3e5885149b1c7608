"""Makes the plan of a save: what is fetched, in which order, and into which files it goes."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from hfsavefix.formats.tensors import Spec
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.options import Options
from hfsavefix.plan import dtypes, layout
from hfsavefix.plan.layout import Step
from hfsavefix.storage import verify

BATCH_BYTES = 16 * 2**20
BATCH_ITEMS = 64  # bounds the number of transfers that one batch starts
T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    inputs: dict[str, Spec] = field(default_factory=dict)  # the model's tensors, in the dtype in which they are saved
    batches: list[list[Step]] = field(default_factory=list)
    files: dict[str, dict[str, Spec]] = field(default_factory=dict)  # none if another writer is handed the tensors

    @property
    def requests(self) -> list[list[str]]:
        return [list(dict.fromkeys(name for step in batch for name in step.inputs)) for batch in self.batches]

    @functools.cached_property
    def outputs(self) -> dict[str, Spec]:
        return {name: spec for specs in self.files.values() for name, spec in specs.items()}


def streamed(inventory: Inventory, options: Options, file_name: str, folder: Path, write: layout.Write) -> Plan | None:
    """None unless we can write the very tensors that upstream would. `write` puts the side files in `folder`."""
    if not can_stream(inventory):
        return None
    inputs = cast(inventory, options.dtype)
    if not inputs:
        raise verify.refuse([])
    state = {name: inventory.weights[name] for name in inventory.state or ()}
    try:
        steps = layout.plan(inventory.twin, state, inputs, folder, write)
    except layout.UnplannableError as error:
        logger.warning(f"the model is gathered whole, because it cannot be streamed: {error}")
        return None
    steps = _widest_first(steps + layout.as_named({name: inputs[name] for name in inventory.as_named}))
    specs = layout.specs_of(steps)
    shards = _runs(specs, lambda name: specs[name].nbytes, options.max_shard_bytes, math.inf)
    names = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
    files = zip(names if len(shards) > 1 else [file_name], shards)
    return Plan(inputs, _batched(steps), {file: {name: specs[name] for name in shard} for file, shard in files})


def gathered(inventory: Inventory, options: Options, wants_base: bool) -> Plan:
    """For a writer that takes the tensors in memory. Of an adapter, the frozen base stays where it is."""
    specs = cast(inventory, options.dtype)
    names = inventory.weights if wants_base or not wrappers.has_adapter(inventory.twin) else _of_adapters(inventory)
    inputs = {name: specs[name] for name in {inventory.weights[name]: name for name in names}.values()}  # ties once
    return Plan(inputs, _batched(layout.as_named(inputs)))


def can_stream(inventory: Inventory) -> bool:
    model = inventory.twin
    if inventory.state is None or model is None:
        return inventory.state is not None
    is_special = wrappers.has_adapter(model) or getattr(model, "hf_quantizer", None) is not None
    return is_code_of(model, "save_pretrained", "transformers.modeling_utils") and not is_special


def saves_as_stock(model: nn.Module | None) -> bool:
    homes = ("transformers.modeling_utils", "peft.peft_model")
    return not hasattr(model, "save_pretrained") or any(is_code_of(model, "save_pretrained", home) for home in homes)


def is_code_of(owner: object, method: str, module: str) -> bool:
    """Judged by where the code lies: `functools.wraps` copies names, but not that. Our own wrapper is a proxy."""
    code = getattr(getattr(owner, method, None), "__code__", None)
    return code is not None and code.co_filename == getattr(sys.modules.get(module), "__file__", None)


def cast(inventory: Inventory, dtype: str | None) -> dict[str, Spec]:
    target = dtypes.cast_policy(inventory.twin, dtype)
    specs = {w: Spec(w.spec.shape, target(name, w.spec.dtype)) for w, name in inventory.first_names.items()}
    return {name: specs[weight] for name, weight in inventory.weights.items()}


def _of_adapters(inventory: Inventory) -> list[str]:
    import peft

    model: Any = inventory.twin
    selected = {
        tensor.untyped_storage().data_ptr()
        for adapter in model.peft_config
        for tensor in peft.get_peft_model_state_dict(model, dict(inventory.stand_ins), adapter).values()
    }
    # Some methods compute what they save from their trainable tensors.
    return [
        name
        for name, tensor in inventory.stand_ins.items()
        if tensor.untyped_storage().data_ptr() in selected or tensor.requires_grad or "prompt_encoder" in name
    ]


def _widest_first(steps: list[Step]) -> list[Step]:
    """Readers map tensors in place, so each must start at a multiple of its element size."""
    parts: dict[int, list[Step]] = {8: [], 4: [], 2: [], 1: []}
    for step in steps:
        for itemsize in {spec.itemsize for spec in step.outputs.values()}:
            outputs = {name: spec for name, spec in step.outputs.items() if spec.itemsize == itemsize}
            parts[itemsize].append(dataclasses.replace(step, outputs=outputs))
    return [step for part in parts.values() for step in part]


def _batched(steps: list[Step]) -> list[list[Step]]:
    return _runs(steps, lambda step: sum(spec.nbytes for spec in step.outputs.values()), BATCH_BYTES, BATCH_ITEMS)


def _runs(items: Iterable[T], size: Callable[[T], int], max_size: int, max_items: float) -> list[list[T]]:
    """Cut `items` into consecutive runs within the limits. An oversized item stands alone."""
    result: list[list[T]] = []
    total = 0
    for item in items:
        total += size(item)
        if not result or total > max_size or len(result[-1]) >= max_items:
            result.append([])
            total = size(item)
        result[-1].append(item)
    return result
