"""Loads a checkpoint's ordinary weight files where upstream's `load_state_dict(strict=False)` would skip tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from hfsavefix import bugs, trainers
from hfsavefix.backends import claiming, shards
from hfsavefix.checkpoints import prompt_encoders, saved_names
from hfsavefix.errors import SaveError, UnknownFormatError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.tensors import Spec, Stored
from hfsavefix.model import inventory as inventories
from hfsavefix.model import names as tensor_names
from hfsavefix.model import overrides, wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors
from hfsavefix.resume import filling
from hfsavefix.saving.plan import layout
from hfsavefix.saving.plan.layout import Step

_SAVERS_AND_LOADERS = ("_save", "save_model", "_save_checkpoint", "_load_from_checkpoint", "_load_best_model")
_TORCH = "torch.nn.modules.module"


def has_its_own_way(trainer: transformers.Trainer) -> bool:
    """Returns whether the script saves or loads weights in its own way, so that their files may hold anything."""
    model = wrappers.bare(trainers.model_of(trainer))
    return not (
        overrides.are_stock_methods(trainer, *_SAVERS_AND_LOADERS)
        and all(overrides.is_code_of(model, name, _TORCH) for name in ("state_dict", "load_state_dict"))
        and overrides.saves_as_stock(model)
        and not _has_load_hooks(model)
    )


def _has_load_hooks(model: torch.nn.Module) -> bool:
    """Returns whether any code but a backend's, a quantizer's or PEFT's takes part in `load_state_dict`."""
    for module in wrappers.bare(model).modules():
        for hook in (module._load_from_state_dict, *module._load_state_dict_pre_hooks.values()):
            if not str(hook.__module__).startswith(("torch.", "torch_xla.", "bitsandbytes.", "peft.")):
                return True
    return False


@torch.no_grad()
def load(model: torch.nn.Module, folder: Path, prefixes: bool, renames: bool, is_custom: bool) -> bool:
    """Returns False if upstream can load this checkpoint itself, or has more to load.

    `prefixes`: remove wrappers' names, in the checkpoint or in the model. `renames`: undo `save_pretrained`'s layout
    of names and folders, and shard tensors as `DistributedConfig` has the model's. `is_custom`: the script has
    its own way, so a file in which we find nothing is left to it.
    """
    bare = wrappers.bare(model)
    renames = renames and overrides.is_code_of(bare, "load_state_dict", _TORCH)
    has_adapter = wrappers.has_adapter(bare)
    # Trainer prefers either single file to an index.
    entry = min(folders.present(folder, folders.MODEL_ENTRIES), key=folders.is_index, default=None)
    if entry is None and not has_adapter:
        return False
    claim = claiming.claim(model)
    # PEFT loads an adapter into the model itself, so a quantized base, which has no twin, is no obstacle.
    source = inventories.without_twin(bare) if has_adapter and claim.is_plain else claim.inventory(model)
    split = [weight for weight in source.weights.values() if weight.is_split and not weight.store]
    if not source.weights or not all(renames and wrappers.is_a(w.tensor, "torch", "DTensor") for w in split):
        return False
    shards.free_gathered(model)
    try:
        if entry is None or (has_adapter and folders.present(folder, folders.ADAPTER_ENTRIES)):
            is_hidden = renames and entry is not None and _has_nothing_of(source, entry)
            return _restore_adapters(model, source, folder, prefixes, renames and entry is None, is_hidden)
        stored = folders.read_weights(entry)
    except SaveError as error:
        if is_custom or isinstance(error, UnknownFormatError):
            return False
        raise

    if source.state is None:
        return False
    state = {name: source.weights[name].spec for name in source.state}
    steps = saved_names.conversions(source, state)
    converted = layout.specs_of(steps).keys()
    clean = tensor_names.without_wrappers(stored, state.keys() | converted)
    # On 4.x a wrapped model was written without save_pretrained, and so without its renames.
    if clean.keys() & (state.keys() - converted) and not clean.keys() & (converted - state.keys()):
        steps = layout.as_named(state)
    found = [step for step in steps if step.outputs.keys() <= clean.keys()]
    is_wrapped = prefixes and (clean.keys() != stored.keys() or wrappers.has_wrappers(model))
    if not found and not is_custom and (renames or is_wrapped):
        raise SaveError(f"{entry} holds none of this model's tensors, such as {some(state)}. Is it another model's?")
    is_renamed = any(step.convert or step.inputs != tuple(step.outputs) for step in found)
    # 4.39's load-best does not look for an index.
    is_beyond_upstream = is_renamed or split or (folders.is_index(entry) and not _has_load_hooks(model))
    if not found or not (is_wrapped or (renames and is_beyond_upstream)):
        return False

    tensors = (_inputs_of(step, state, clean, entry) for step in found)
    filling.fill(bare, source, tensors, [name for step in steps for name in step.inputs], entry)
    return True


def _has_nothing_of(source: Inventory, entry: Path) -> bool:
    with contextlib.suppress(SaveError):  # upstream may not need this file
        return source.weights.keys().isdisjoint(folders.read_weights(entry))
    return False


def require_weights(trainer: transformers.Trainer, best: Path) -> None:
    """Raises if the best checkpoint has no weights, where upstream only warns. Other ranks may have another disk."""
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainers.on_sagemaker()
    if is_sharded or not trainer.args.should_save or has_its_own_way(trainer):
        return
    if folders.entry_point(best) is None and not any(best.glob("*/adapter_model.*")):
        raise SaveError(
            f"the best checkpoint, {best}, holds no weights, so the model still has those of the last step. "
            "Catch this error and call save_model() to keep them."
        )


def _inputs_of(step: Step, state: Mapping[str, Spec], stored: Mapping[str, Stored], entry: Path) -> Tensors:
    wrong = [name for name, spec in step.outputs.items() if stored[name].spec.shape != spec.shape]
    if wrong:
        raise filling.other_shapes(entry, wrong)
    return step.undo({name: stored[name].read() for name in step.outputs}, state)


def _restore_adapters(
    wrapped: torch.nn.Module, source: Inventory, folder: Path, prefixes: bool, renames: bool, is_hidden: bool
) -> bool:
    """Returns False if upstream has more to load. `is_hidden`: it would take a useless file for the adapter's."""
    model: Any = wrappers.bare(wrapped)
    if not wrappers.has_adapter(model):
        return False
    import peft

    found, is_peft = saved_names.adapters_in(folder, model), wrappers.is_a(model, "peft", "PeftModel")
    clean = {name: tensor_names.without_wrappers(stored, source.weights.keys()) for name, stored in found.items()}
    has_wrappers = wrappers.has_wrappers(model)
    is_wrapped = has_wrappers or any(clean[name].keys() != found[name].keys() for name in found)
    encoders = {name: prompt_encoders.read(folder, model, name) for name in found}
    stored_names = {config.parent.name for config in folder.glob(f"[!_]*/{folders.ADAPTER_CONFIG}")}
    # Upstream loads right only a PeftModel's adapter that is alone in the folder itself, and takes any names for it.
    is_alone = is_peft and not stored_names and not any((folder / name).is_dir() for name in found)
    is_beyond_upstream = not is_alone or any(encoders[name] or _is_foreign(clean[name], source) for name in found)
    replaces_upstream = (prefixes and is_wrapped) or (renames and is_beyond_upstream)
    if not found or not (replaces_upstream or is_hidden):
        return False
    # PEFT knows its own names; let it load into a twin that shares the live tensors.
    target = source.sharing if has_wrappers else model
    for adapter, stored in clean.items():
        values = {
            name if is_peft else name.removeprefix(saved_names.PEFT_PREFIX): each.read()
            for name, each in stored.items()
        }
        values.update(encoders[adapter])
        with bugs.theirs():
            result: Any = values and peft.set_peft_model_state_dict(target, values, adapter)
        if replaces_upstream and (not values or len(result.unexpected_keys) >= len(values)):
            raise SaveError(f"{folder} holds no tensors of the adapter {adapter!r}. Use another checkpoint.")
    # A resume on stock also adds the adapters that the script has not built.
    return replaces_upstream and (not is_peft or is_wrapped or stored_names <= model.peft_config.keys())


def _is_foreign(stored: Collection[str], source: Inventory) -> bool:
    """Returns whether no stored tensor belongs to a module of this model. A name omits only the adapter's."""
    modules = {name.rsplit(".", depth)[0] for name in source.weights for depth in (1, 2)}
    return "prompt_embeddings" not in stored and not any(name.rpartition(".")[0] in modules for name in stored)
