"""The base's own tensors that a run with an adapter has changed. PEFT loads them from its file, but saves none."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.model import optimizers, wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors
from hfsavefix.saving.plan import base_settings

_PEFT_PREFIX = "base_model.model."
_TOWARDS_THE_BASE = ("base_model", "model", "base_layer", "token_adapter")  # the children of PEFT's modules that are


def _of_the_base(module: nn.Module, prefix: str = "") -> Tensors:
    is_pefts = type(module).__module__.startswith("peft.") or wrappers.is_a(module, "peft", "BaseTunerLayer")
    own = {} if is_pefts else {**module._parameters, **module._buffers}
    found = {prefix + name: tensor for name, tensor in own.items() if tensor is not None}
    for name, child in module._modules.items():
        if child is not None and (not is_pefts or name in _TOWARDS_THE_BASE):
            found.update(_of_the_base(child, f"{prefix}{name}."))
    return found


def trained(inventory: Inventory, optimizer: Any) -> set[str]:
    """Returns the base's trained parameters. The optimizer knows them, since scripts freeze and unfreeze later."""
    assert inventory.twin is not None
    held = {id(parameter) for group in optimizers.groups_of(optimizer) for parameter in group}
    with_state = optimizers.with_state(optimizer)
    live = {name: inventory.weights[name] for name, t in inventory.stand_ins.items() if isinstance(t, nn.Parameter)}
    members = {name for name, weight in live.items() if id(weight.tensor) in held}

    def was_trained(name: str) -> bool:
        weight, stand_in = live[name], inventory.stand_ins[name]
        if not members:  # it is another model's optimizer, or there is none
            return stand_in.requires_grad
        # An optimizer may have been given frozen parameters too. A rank has state only for what it has a part of.
        is_chosen = len(members) < len(live) and (weight.is_split or not with_state)
        has_moved = stand_in.requires_grad or id(weight.tensor) in with_state or is_chosen
        return name in members and has_moved and stand_in.is_floating_point()

    return set(filter(was_trained, live.keys() & _of_the_base(inventory.twin).keys()))


def mark(inventory: Inventory, changed: Collection[str]) -> None:
    """Notes them on a twin as `requires_grad`, which reaches the saves that an override makes of it."""
    assert inventory.twin is not None
    of_the_base = _of_the_base(inventory.twin)
    ids = {id(of_the_base[name]) for name in changed}
    for tensor in of_the_base.values():
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            tensor.requires_grad_(id(tensor) in ids)


def names_of(model: nn.Module, parameters: Collection[torch.Tensor]) -> set[str]:
    ids = set(map(id, parameters))
    return {name for name, tensor in _of_the_base(model).items() if id(tensor) in ids}


def names(model: Any, with_embeddings: bool = True, changed_parameters: Collection[str] | None = None) -> list[str]:
    """Returns the base's tensors to save: trained or marked ones, resized embeddings, and batch norm's statistics.

    A tie has all its names, since transformers 5 undoes it when it loads an adapter.
    """
    if not wrappers.has_adapter(model):
        return []
    base = model.get_base_model() if wrappers.is_a(model, "peft", "PeftModel") else model
    tensors, embeddings = _of_the_base(model), _embeddings(base)
    if changed_parameters is None:
        changed_parameters = [name for name, tensor in tensors.items() if tensor.requires_grad]
    changed = {id(tensors[name]) for name in changed_parameters}
    for module in model.modules():
        if getattr(module, "track_running_stats", False):  # they move in training, frozen or not
            changed |= set(map(id, module.buffers(recurse=False)))
    if not with_embeddings:
        changed -= embeddings
    elif _is_resized(base):
        changed |= embeddings
    return [name for name, tensor in tensors.items() if id(tensor) in changed]


def of_the_embeddings(model: Any) -> list[str]:
    """Returns the names of the embeddings of a `PeftModel`'s base."""
    embeddings = _embeddings(model.get_base_model())
    return [name for name, tensor in _of_the_base(model).items() if id(tensor) in embeddings]


def _embeddings(base: Any) -> set[int]:
    found: set[int] = set()
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            found |= set(map(id, getattr(base, getter)().parameters()))
    return found


def _is_resized(base: Any) -> bool:
    folder = base_settings.base_folder(base)
    with contextlib.suppress(SaveError, OSError):
        if folder:
            stored = folders.read_json(folder / folders.CONFIG)
            text = stored.get("text_config") or {}
            now = getattr(getattr(base.config, "text_config", base.config), "vocab_size", None)
            return now is not None and text.get("vocab_size", stored.get("vocab_size", now)) != now
    return False


def add_to_the_adapters(folder: Path, model: Any, wanted: list[str], state: Mapping[str, Any]) -> None:
    """Rewrites each adapter file in a staging folder with those of these tensors that `state` holds."""
    tensors = _of_the_base(model) if wanted else {}
    values = {name: state[name] for name in wanted if getattr(state.get(name), "shape", None) == tensors[name].shape}
    for adapter in model.peft_config if values else ():
        own = {_name_under(adapter, name, model): value for name, value in values.items()}
        place = folder / adapter if folders.present(folder / adapter, folders.ADAPTER_ENTRIES) else folder
        for entry in folders.present(place, folders.ADAPTER_ENTRIES):
            stored = folders.read_weights(entry)
            # transformers' own add_adapter() has no PeftModel around the model, but saves under such names.
            is_prefixed = min(stored, default="").startswith("base_")
            prefix = _PEFT_PREFIX if is_prefixed and not wrappers.is_a(model, "peft", "PeftModel") else ""
            named = {prefix + name: value for name, value in own.items()}
            if stored and (added := {name: named[name].detach().cpu() for name in named.keys() - stored.keys()}):
                _write(entry, {**{name: tensor.read() for name, tensor in stored.items()}, **added})


def _name_under(adapter: str, name: str, model: Any) -> str:
    """Returns the name for one adapter's file. When it is loaded alone, the layers that only others wrap are bare."""
    path, wrapped, rest = name.partition(".base_layer.")
    if not wrapped:
        return name
    layer = model.get_submodule(path)
    if layer.merged and (rest != "bias" or any(vars(layer).get("lora_bias", {}).values())):
        raise SaveError(
            f"{path} was trained, and has its adapter merged in, which a load would apply again. Call "
            "unmerge_adapter() first, or save with merge_lora=True"
        )
    is_its_own = any(adapter in each.split(".") for each, _ in layer.named_parameters())
    return name if is_its_own else f"{path}.{rest}"


def _write(entry: Path, tensors: Tensors) -> None:
    # Copies, since a view would be refused, or saved with all of its storage.
    own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    if entry.suffix == ".safetensors":
        safetensors.torch.save_file(own, entry, {"format": "pt"})
    else:
        torch.save(own, entry)
