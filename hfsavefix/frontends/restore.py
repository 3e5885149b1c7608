"""Loads a checkpoint into a live model where upstream's `load_state_dict(strict=False)` would skip tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
import transformers

from hfsavefix.backends import claiming
from hfsavefix.errors import SaveError, UnknownFormatError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.tensors import Spec, Stored
from hfsavefix.frontends import trainers
from hfsavefix.log import logger
from hfsavefix.model import names as tensor_names
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors, Weight
from hfsavefix.plan import layout
from hfsavefix.plan.layout import Step


@torch.no_grad()
def restore(trainer: transformers.Trainer, folder: Path, prefixes: bool, renames: bool) -> bool:
    """Returns False, having changed nothing, if upstream can load this checkpoint itself.

    `prefixes`: mend wrapper names, in the checkpoint or in the model. `renames`: undo `save_pretrained`'s layout.
    """
    entry, model = folders.entry_point(folder), trainers.model_of(trainer)
    if entry is None or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return False
    source = claiming.claim(model).inventory(model)
    if not source.weights or any(weight.is_split and not weight.store for weight in source.weights.values()):
        return False
    try:
        stored = folders.read_weights(entry)
    except UnknownFormatError:
        return False
    if entry.name in folders.ADAPTER_ENTRIES:
        return prefixes and _restore_adapter(model, source, stored, entry)

    if source.state is None:
        return False
    state = {name: source.weights[name].spec for name in source.state}
    as_saved = converted = layout.as_named(state)
    if isinstance(source.twin, transformers.PreTrainedModel) and not wrappers.has_adapter(source.twin):
        with contextlib.suppress(layout.UnplannableError):
            converted = layout.of(source.twin, {name: source.weights[name] for name in state}, state)
    clean = tensor_names.without_wrappers(stored, state.keys() | layout.specs_of(converted).keys())
    # On 4.x a wrapped model was written without save_pretrained, and so without its renames.
    steps = max(converted, as_saved, key=lambda steps: _share_found(steps, clean))
    is_wrapped = clean.keys() != stored.keys() or wrappers.has_wrappers(model)
    is_renamed = any(step.convert or step.inputs != tuple(step.outputs) for step in steps)
    # 4.39's load-best does not look for an index.
    if not (prefixes and is_wrapped) and not (renames and (is_renamed or folders.is_index(entry))):
        return False

    loaded = set()
    for step in steps:
        if step.outputs.keys() <= clean.keys():
            for name, tensor in _inputs_of(step, state, clean, entry).items():
                _store(source.weights[name], tensor)
                loaded.add(source.weights[name])
    missing = [name for step in steps for name in step.inputs if source.weights[name] not in loaded]
    if not loaded:
        raise SaveError(f"{entry} holds none of this model's tensors, such as {some(missing)}. Is it another model's?")
    if missing:
        logger.warning(f"{entry} lacks {some(missing)}, which keep their present values")
    return True


def _store(weight: Weight, value: torch.Tensor) -> None:
    assert weight.tensor is not None
    (weight.store or weight.tensor.copy_)(value)


def _share_found(steps: list[Step], stored: Collection[str]) -> float:
    return sum(all(name in stored for name in step.outputs) for step in steps) / max(len(steps), 1)


def _inputs_of(step: Step, state: Mapping[str, Spec], stored: Mapping[str, Stored], entry: Path) -> Tensors:
    wrong = [name for name, spec in step.outputs.items() if stored[name].spec.shape != spec.shape]
    if wrong:
        raise SaveError(f"{entry}: the shape of {some(wrong)} is not the model's. Is it another model's checkpoint?")
    outputs = {name: stored[name].read() for name in step.outputs}
    if step.convert is None:
        return dict(zip(step.inputs, outputs.values()))

    # A conversion only moves elements about. Convert their positions, and we know where each came from.
    sizes = [state[name].numel for name in step.inputs]

    def cut(flat: torch.Tensor) -> Tensors:
        return {name: part.view(state[name].shape) for name, part in zip(step.inputs, flat.split(sizes))}

    positions = step.convert(cut(torch.arange(sum(sizes), dtype=torch.int32 if sum(sizes) < 2**31 else torch.int64)))
    flat = torch.zeros(sum(sizes), dtype=next(iter(outputs.values())).dtype)
    for name, tensor in outputs.items():
        flat[positions.pop(name)] = tensor.to(flat.dtype)
    again = step.convert(cut(flat))
    if not all(torch.equal(again[name].nan_to_num(), tensor.nan_to_num()) for name, tensor in outputs.items()):
        raise SaveError(f"{entry}: the conversion of {some(step.inputs)} cannot be undone. Use from_pretrained.")
    return cut(flat)


def _restore_adapter(wrapped: torch.nn.Module, source: Inventory, stored: Mapping[str, Stored], entry: Path) -> bool:
    model = wrappers.bare(wrapped)
    if not wrappers.is_a(model, "peft", "PeftModel"):
        return False
    if not stored:
        raise SaveError(f"{entry} holds no tensors, so the adapter's weights are not in it. Use another checkpoint.")
    clean = tensor_names.without_wrappers(stored, source.weights.keys())
    if clean.keys() == stored.keys() and not wrappers.has_wrappers(model):
        return False
    import peft

    # PEFT knows its own names; let it load into a twin that shares the live tensors.
    twin = source.sharing
    peft.set_peft_model_state_dict(twin, {name: tensor.read() for name, tensor in clean.items()}, model.active_adapter)
    return True
