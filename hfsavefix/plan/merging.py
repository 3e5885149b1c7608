"""The model that PEFT's `merge_and_unload` would leave, listed without any data. PEFT does the arithmetic later."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from hfsavefix.errors import SaveError
from hfsavefix.model import inventory as inventories
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Computed, Inventory
from hfsavefix.model.stand_ins import twin
from hfsavefix.model.tensors import Claims, Taken, Tensors, Weight

OFFLINE = "Save the adapter, and run `hfsavefix recover ADAPTER DST --base FULL_PRECISION_BASE --merge-lora`"
_INPUT = "unmerged:"  # before the names of the tensors that go into a merge
_PEFTS_LAYERS = ("BaseTunerLayer", "ModulesToSaveWrapper", "AuxiliaryTrainingWrapper")


def require_mergeable(model: Any) -> None:
    if not wrappers.has_adapter(model):
        raise SaveError(f"merge_lora=True needs a model with a LoRA adapter, and this {type(model).__name__} has none")
    for name, config in model.peft_config.items():
        if not wrappers.is_a(config, "peft", "LoraConfig") or wrappers.is_a(config, "peft", "AdaLoraConfig"):
            raise SaveError(f"the adapter {name!r} has a {type(config).__name__}, and only LoRA can be merged")
        for setting in ("layer_replication", "alora_invocation_tokens", "arrow_config", "megatron_config"):
            if getattr(config, setting, None):
                raise SaveError(f"the adapter {name!r} uses {setting}, which cannot be merged into the weights")
    for name, module in model.named_modules():
        base = getattr(module, "base_layer", None) if wrappers.is_a(module, "peft", "BaseTunerLayer") else None
        is_packed = base is not None and not type(module).__module__.endswith(".layer")  # as in peft.tuners.lora.bnb
        if is_packed or vars(module).get("hf_quantizer"):
            raise SaveError(f"the base is quantized{name and f' ({name})'}, so a merge would not be exact. {OFFLINE}")


def units_of(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost layers that PEFT has put into the model."""
    for child in module.children():
        yield from [child] if _is_pefts(child) else units_of(child)


def _is_pefts(module: nn.Module) -> bool:
    return any(wrappers.is_a(module, "peft", kind) for kind in _PEFTS_LAYERS)


def merged(inventory: Inventory) -> Inventory:
    adapted: Any = inventory.twin
    base = adapted.get_base_model() if wrappers.is_a(adapted, "peft", "PeftModel") else adapted
    name_of = {id(tensor): name for name, tensor in inventory.stand_ins.items()}
    units = list(dict.fromkeys(units_of(base)))
    changed_by: dict[int, list[nn.Module]] = {}
    for unit in units:
        for tensor in _changed(unit):
            changed_by.setdefault(id(tensor), []).append(unit)  # by two, if it is tied

    layers = filter(_is_pefts, base.modules())
    model: Any = twin.build(base, substitutes={id(layer): _unloaded(layer) for layer in layers})
    for attribute in ("peft_config", "_peft_config", "_hf_peft_config_loaded"):
        vars(model).pop(attribute, None)
    _untie_config(model)
    weights = {key: inventory.weights[name] for key, name in name_of.items()}
    weights.update({key: Weight(weights[key].spec) for key in changed_by})
    claims: Claims = {
        (id(module), name): weights[id(tensor)]
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if id(tensor) in weights
    }
    result = inventories.take(model, Taken(claims))

    computed, inputs = {}, {}
    for key, touching in changed_by.items():
        held = {id(tensor): None for unit in touching for tensor in _needed(unit) if id(tensor) != key}
        names = {each: _INPUT + name_of[each] for each in (*held, key)}  # the base last: it may come in rows
        inputs.update({name: inventory.weights[name.removeprefix(_INPUT)] for name in names.values()})
        axes = _row_axes(touching, key)
        merge = partial(_merge, touching, names, axes or {}, key)
        computed[weights[key]] = Computed(tuple(names.values()), merge, by_rows=axes is not None)
    return dataclasses.replace(result, weights={**result.weights, **inputs}, computed=computed, live=None)


def _active(unit: Any) -> Any:
    """A module that is trained whole stands in place of the original."""
    if not wrappers.is_a(unit, "peft", "ModulesToSaveWrapper"):
        return unit
    active = [unit.active_adapter] if isinstance(unit.active_adapter, str) else unit.active_adapter
    return next((unit.modules_to_save[name] for name in active if name in unit.modules_to_save), unit.original_module)


def _unloaded(unit: Any) -> nn.Module:
    layer = _active(unit)
    layer = layer._modules.get("token_adapter", layer)
    return layer.get_base_layer() if wrappers.is_a(layer, "peft", "BaseTunerLayer") else layer


def _changed(unit: nn.Module) -> list[torch.Tensor]:
    layer, base = _active(unit), _unloaded(unit)
    if layer is base:
        if any(units_of(base)):
            raise SaveError(f"a {type(base).__name__} is in modules_to_save and has LoRA layers too. {OFFLINE}")
        return []
    if wrappers.is_a(layer, "peft", "MultiheadAttention"):
        raise SaveError("LoRA on torch's MultiheadAttention cannot be merged from its shards")
    has_bias = any(vars(layer).get("lora_bias", {}).values())
    names = {vars(module).get("parameter_name") for module in layer.modules()} - {None}  # as on fused experts
    return [
        tensor for name, tensor in base.named_parameters() if name in (names or ("weight", "bias")[: 1 + has_bias])
    ]


def _needed(unit: nn.Module) -> list[torch.Tensor]:
    layer = _active(unit)
    layer = layer._modules.get("token_adapter", layer)
    return [tensor for tensor in layer.state_dict(keep_vars=True).values() if torch.is_tensor(tensor)]


def _untie_config(model: Any) -> None:
    """With the head in `modules_to_save`, a config that still tied it would make the loader drop it."""
    if getattr(getattr(model, "config", None), "tie_word_embeddings", False) and model.get_output_embeddings():
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        model.config.tie_word_embeddings = is_tied


def _row_axes(units: list[Any], key: int) -> dict[int, int] | None:
    """For each tensor that runs along the base's rows, its axis. None if a row's result depends on other rows."""
    axes = {}
    for unit in units:
        variants = {type(variant).__name__ for variant in vars(unit).get("lora_variant", {}).values()}
        is_lora = type(unit).__module__ == "peft.tuners.lora.layer" and type(unit).__name__ in ("Linear", "Embedding")
        if not is_lora or id(unit.get_base_layer().weight) != key or variants - {"DoraLinearVariant"}:
            return None
        is_transposed = type(unit).__name__ == "Embedding" or unit.fan_in_fan_out
        if is_transposed and (any(vars(unit).get("use_dora", {}).values()) or len(_changed(unit)) > 1):
            return None
        for name, tensor in unit.named_parameters():
            is_first_factor = name.startswith(("lora_A.", "lora_embedding_A."))
            if id(tensor) != key and is_first_factor == is_transposed:
                axes[id(tensor)] = int(is_transposed)
    return axes


@torch.no_grad()
def _merge(
    units: list[nn.Module], names: dict[int, str], axes: dict[int, int], key: int, tensors: Tensors, first_row: int
) -> torch.Tensor:
    """Let copies of the layers, which hold these values, merge themselves."""
    values = {each: tensors[name] for each, name in names.items()}
    for each, axis in axes.items():
        values[each] = values[each].narrow(axis, first_row, len(values[key]))
    changed = {id(tensor) for unit in units for tensor in _changed(unit)}
    # PEFT merges in place, and these may be the live model's own memory.
    made = {each: nn.Parameter(value.clone() if each in changed else value, False) for each, value in values.items()}

    def fill(module: nn.Module) -> tuple[twin.Slots, twin.Slots]:
        return tuple(
            {name: made.get(id(t), t) for name, t in held.items()} for held in (module._parameters, module._buffers)
        )  # type: ignore[return-value]

    for unit in units:
        layer: Any = twin.build(_active(unit), fill)
        for module in layer.modules():  # a merge is recorded in these
            vars(module).update(
                {n: copy.copy(vars(module)[n]) for n in ("merged_adapters", "_caches") if n in vars(module)}
            )
        if hasattr(layer, "unload_and_optionally_merge_module"):
            layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            layer.merge()
    return made[key].detach()
