"""Makes the plan of a save: what is fetched, in which order, and into which files it goes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hfsavefix.formats.tensors import Spec
from hfsavefix.log import logger
from hfsavefix.model import pieces, wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.pieces import Piece
from hfsavefix.model.stand_ins import probe
from hfsavefix.model.stand_ins.probe import Names
from hfsavefix.model.tensors import Tensors
from hfsavefix.options import Options
from hfsavefix.saving.plan import completeness, dtypes, layout, slicing, streamable, unfrozen
from hfsavefix.saving.plan.layout import Step
from hfsavefix.storage import verify

FILE_BYTES = 5 * 10**9  # unless `max_shard_size` is given
BATCH_BYTES = 16 * 2**20
BATCH_ITEMS = 256
FileSpecs = dict[str, dict[str, Spec]]


@dataclass(frozen=True)
class Share:
    """Holds one writer's part of a save."""

    steps: list[Step] = field(default_factory=list)
    batches: list[list[Piece]] = field(default_factory=list)  # the steps' inputs, in order
    files: FileSpecs = field(default_factory=dict)  # none if another writer is handed the tensors


@dataclass(frozen=True)
class Plan:
    shares: list[Share] = field(default_factory=lambda: [Share()])

    @functools.cached_property
    def files(self) -> FileSpecs:
        return {file: specs for share in self.shares for file, specs in share.files.items()}

    @functools.cached_property
    def outputs(self) -> dict[str, Spec]:
        return {name: spec for specs in self.files.values() for name, spec in specs.items()}


def learn_names(inventory: Inventory, folder: Path, write: probe.Write) -> Names | None:
    """Has `write` put the side files in `folder`. Returns the saved names, or None if we cannot write the same."""
    if not streamable.can_stream(inventory):
        return None
    if not inventory.weights:
        raise verify.refuse([])
    with _unless_unplannable():
        state: dict[str, Hashable] = {name: inventory.weights[name] for name in inventory.state or ()}
        state.update({name: name for name in completeness.ties_to_store(inventory.twin, state)})
        return probe.saved_names(inventory.twin, state, folder, write)
    return None


def streamed(inventory: Inventory, options: Options, file_name: str, names: Names, writers: int = 1) -> Plan | None:
    """Plans a streamed save. Returns None if upstream's conversions need the tensors' values."""
    inputs = dtypes.cast(inventory, options.dtype)
    with _unless_unplannable():
        steps = [
            _computing(part, inventory, inputs)
            for step in layout.steps_for(inventory.twin, names, inputs)
            for part in slicing.sliced(step, inventory, inputs[step.inputs[0]])
        ]
        steps = _widest_first(steps + layout.as_named({name: inputs[name] for name in inventory.as_named}))
        return shared_out(steps, inventory, options, file_name, writers)
    return None


@contextlib.contextmanager
def _unless_unplannable() -> Iterator[None]:
    try:
        yield
    except probe.UnplannableError as error:
        logger.warning(f"the model is gathered whole, because it cannot be streamed: {error}")


def shared_out(steps: list[Step], inventory: Inventory, options: Options, file_name: str, writers: int) -> Plan:
    """Gives each writer whole files, of about as many bytes as the others. With few tensors, some get none."""
    specs, inputs = layout.specs_of(steps), dtypes.cast(inventory, options.dtype)
    total, position = sum(spec.nbytes for spec in specs.values()) + 1, 0
    owned: dict[int, list[str]] = {}
    for name, spec in specs.items():
        owned.setdefault((position + spec.nbytes // 2) * writers // total, []).append(name)
        position += spec.nbytes
    shards = [_files(names, specs, options.max_shard_bytes or FILE_BYTES) for names in owned.values()]
    count, numbers = sum(map(len, shards)), itertools.count(1)
    share_of = {name: number for number, names in enumerate(owned.values()) for name in names}
    own_steps: list[list[Step]] = [[] for _ in shards]
    for step in steps:
        for number, part in _split(step, lambda name: share_of[name]).items():
            own_steps[number].append(part)
    shares = []
    for runs, own in zip(shards, own_steps):
        names = [f"model-{next(numbers):05d}-of-{count:05d}.safetensors" if count > 1 else file_name for _ in runs]
        files = {file: {name: specs[name] for name in run} for file, run in zip(names, runs)}
        shares.append(Share(own, _batched(own, inventory, inputs), files))
    return Plan(shares + [Share()] * (writers - len(shares)))


def gathered(inventory: Inventory, options: Options, wants_base: bool) -> Plan:
    """Plans for a writer that takes the tensors in memory. An adapter's frozen base stays where it is."""
    specs = dtypes.cast(inventory, options.dtype)
    names = inventory.weights if wants_base or not wrappers.has_adapter(inventory.twin) else of_adapters(inventory)
    once = {inventory.weights[name]: name for name in names}.values()  # of each tie
    steps = [_computing(Step((name,), {name: specs[name]}, dict), inventory, specs) for name in once]
    return Plan([Share(steps, _batched(steps, inventory, specs))])


def _computing(step: Step, inventory: Inventory, specs: Mapping[str, Spec]) -> Step:
    """Returns the step, changed to fetch what its inputs are computed from."""
    computed = {name: found for name in step.inputs if (found := inventory.computed.get(inventory.weights[name]))}
    if not computed:
        return step

    def value(name: str, tensors: Tensors, first_row: int = 0) -> torch.Tensor:
        return computed[name].compute(tensors, first_row).to(specs[name].torch_dtype)

    def convert(tensors: Tensors) -> Tensors:
        return step.apply({name: value(name, tensors) if name in computed else tensors[name] for name in step.inputs})

    inputs = tuple({each: None for n in step.inputs for each in (computed[n].inputs if n in computed else [n])})
    if step.convert is None and computed[step.inputs[0]].by_rows and not inventory.weights[inputs[-1]].stride:
        return Step(inputs, step.outputs, convert_rows=functools.partial(value, step.inputs[0]))
    return Step(inputs, step.outputs, convert)


def of_adapters(inventory: Inventory) -> list[str]:
    import peft

    model: Any = inventory.twin
    selected = {
        tensor.untyped_storage().data_ptr()
        for adapter in model.peft_config
        for tensor in peft.get_peft_model_state_dict(model, dict(inventory.stand_ins), adapter).values()
    }
    of_the_base = set(unfrozen.names(model))
    # Some methods compute what they save from their trainable tensors.
    return [
        name
        for name, tensor in inventory.stand_ins.items()
        if tensor.untyped_storage().data_ptr() in selected
        or name in of_the_base
        or tensor.requires_grad
        or "prompt_encoder" in name
    ]


def _widest_first(steps: list[Step]) -> list[Step]:
    """Orders the steps by element size, since readers map tensors in place and each must be aligned."""
    parts: dict[int, list[Step]] = {8: [], 4: [], 2: [], 1: []}
    for step in steps:
        for itemsize, part in _split(step, lambda name: step.outputs[name].itemsize).items():  # noqa: B023
            parts[itemsize].append(part)
    return [step for part in parts.values() for step in part]


def _split(step: Step, kind_of: Callable[[str], int]) -> dict[int, Step]:
    """Returns one step for each kind of output. Each of them fetches all the inputs."""
    outputs: dict[int, dict[str, Spec]] = {}
    for name, spec in step.outputs.items():
        outputs.setdefault(kind_of(name), {})[name] = spec
    return {kind: dataclasses.replace(step, outputs=part) for kind, part in outputs.items()}


def _batched(steps: list[Step], inventory: Inventory, inputs: Mapping[str, Spec]) -> list[list[Piece]]:
    """Divides the inputs into full batches, since writers take theirs in step and the largest sets the pace."""
    batches: list[list[Piece]] = []
    room = 0
    for step, name in ((each, name) for each in steps for name in each.inputs):
        spec = inputs[name]
        start, end = step.span or (0, spec.numel)
        unit = math.prod(spec.shape[1:]) if step.convert_rows else 1  # of elements that stay together
        unit = max(spec.numel if pieces.comes_whole(inventory.weights[name]) else unit, 1)
        while True:
            if room < unit * spec.itemsize or len(batches[-1]) == BATCH_ITEMS:
                batches.append([])
                room = BATCH_BYTES
            stop = min(start + max(room // spec.itemsize // unit, 1) * unit, end)
            batches[-1].append(Piece(name, start, stop, spec.dtype))
            room, start = room - (stop - start) * spec.itemsize, stop
            if stop == end:
                break
    return batches


def _files(names: list[str], specs: Mapping[str, Spec], max_bytes: int) -> list[list[str]]:
    """Divides the names into consecutive runs within the limit. An oversized tensor stands alone."""
    files: list[list[str]] = []
    total = 0
    for name in names:
        total += specs[name].nbytes
        if not files or total > max_bytes:
            files.append([])
            total = specs[name].nbytes
        files[-1].append(name)
    return files
