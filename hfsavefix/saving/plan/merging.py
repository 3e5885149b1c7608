"""The plain model that answers as an adapted one does, listed without any data. PEFT does the arithmetic later."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hfsavefix.errors import SaveError
from hfsavefix.model import inventory as inventories
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Computed, Inventory
from hfsavefix.model.stand_ins import twin
from hfsavefix.model.tensors import Mark, Taken, Tensors, Weight
from hfsavefix.saving.plan import architecture, base_settings, dequantizing, layout, unbuilt, untying

OFFLINE = "Save the adapter, and run `hfsavefix recover ADAPTER DST --base FULL_PRECISION_BASE --merge-lora`"
CHANGE_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga")  # ways to initialise LoRA
_INPUT = "unmerged:"  # before the names of the tensors that go into a merge
_PEFTS_LAYERS = ("BaseTunerLayer", "ModulesToSaveWrapper", "AuxiliaryTrainingWrapper")


def require_mergeable(model: Any) -> None:
    if not wrappers.has_adapter(model) and any(map(wrappers.has_adapter, model.modules())):
        raise SaveError(
            f"only a part of this {type(model).__name__} has the adapter, so it cannot be merged as it is. Save it, "
            "and run `hfsavefix recover FOLDER DST --merge-lora`"
        )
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
        # PEFT has a module for each quantizer, such as peft.tuners.lora.gptq.
        is_packed = base is not None and not type(module).__module__.endswith((".layer", ".bnb"))
        quantizer = vars(module).get("hf_quantizer")
        is_unknown = type(module).__module__.startswith("bitsandbytes.") and not dequantizing.is_served(module)
        if is_packed or is_unknown or (quantizer and not type(quantizer).__name__.startswith("Bnb")):
            raise SaveError(
                f"the base is quantized{name and f' ({name})'}, and not with bitsandbytes' linear layers. {OFFLINE}, "
                "which comes only near the trained model"
            )


def require_claimed(unclaimed: Mark | None) -> None:
    if unclaimed:
        raise SaveError(f"hfsavefix does not handle {unclaimed.way}. {OFFLINE}")


def units_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost layers that PEFT has put into the model."""
    for child in module.children():
        yield from [child] if _is_pefts(child) else units_of(child)


def _is_pefts(module: nn.Module) -> bool:
    return any(wrappers.is_a(module, "peft", kind) for kind in _PEFTS_LAYERS)


def base_of(adapted: Any) -> Any:
    return adapted.get_base_model() if wrappers.is_a(adapted, "peft", "PeftModel") else adapted


def without_the_adapter(adapted: nn.Module) -> Any:
    """Returns a twin of the plain model, with the same tensors."""
    base = base_of(adapted)
    # Copies, since a layer that PEFT has wrapped in one place may be used bare in another.
    layers = filter(_is_pefts, base.modules())
    model = twin.build(base, substitutes={id(layer): twin.shallow_copy(_unloaded(layer)) for layer in layers})
    for attribute in ("peft_config", "_peft_config", "_hf_peft_config_loaded"):
        vars(model).pop(attribute, None)
    return model


def merged(inventory: Inventory, base_folder: Path | None = None, dtype: str | None = None) -> Inventory:
    """Lists the merged model. `base_folder` has the base's files, if the model was not loaded from them.

    A quantized layer is merged in `dtype`, or else in the one in which the model computes with it.
    """
    if any(map(dequantizing.is_served, base_of(inventory.twin).modules())):
        inventory = dequantizing.dequantized(inventory, base_of(inventory.twin), dtype)
    base = base_of(inventory.twin)
    model, name_of = without_the_adapter(base), {id(tensor): name for name, tensor in inventory.stand_ins.items()}
    held = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    weights = {name: inventory.weights[name_of[id(tensor)]] for name, tensor in held if id(tensor) in name_of}

    inputs = {name: inventory.weights[name] for each in inventory.computed.values() for name in each.inputs}
    computed = dict(inventory.computed)
    # Tied layers stay tied if they share their adapter's tensors too.
    results: dict[tuple[int, frozenset[int]], Weight] = {}
    paths = {id(module): path for path, module in base.named_modules()}
    units = list(dict.fromkeys(units_of(base)))
    for unit in units:
        for attribute, tensor in _changed(unit).items():
            needed = [*(id(each) for each in _needed(unit) if each is not tensor), id(tensor)]  # it may come in rows
            names = {key: _INPUT + name_of[key] for key in needed}
            inputs.update({name: inventory.weights[name_of[key]] for key, name in names.items()})
            result = results.setdefault((id(tensor), frozenset(needed)), Weight(inputs[names[id(tensor)]].spec))
            axes = _row_axes(unit, id(tensor))
            merge = partial(_merge, unit, names, axes or {}, id(tensor))
            computation = Computed(tuple(names.values()), merge, by_rows=axes is not None)
            for name in names.values():
                if unpacking := inventory.computed.get(inputs[name]):
                    computation = computation.after(unpacking, name)
            computed.setdefault(result, computation)
            _replace(model, weights, f"{paths[id(unit)]}.{attribute}", result)

    name_counts = collections.Counter(map(id, inventory.stand_ins.values()))
    originals = (unit._modules.get("original_module") or _unloaded(unit) for unit in units)
    if any(name_counts[id(tensor)] > 1 for layer in originals for tensor in layer.parameters()):
        _untie(model, weights, computed, inputs)
    plain = inventories.take(model, Taken({_place(model, name): weight for name, weight in weights.items()}))
    base_folder = base_folder or base_settings.base_folder(model)
    listed = dataclasses.replace(
        plain,
        weights={**plain.weights, **inputs},
        computed=computed,
        live=None,
        base_folder=base_folder,
        dtype=inventory.dtype,
    )
    return _like_its_base(listed, base_folder) if base_folder else listed


def _like_its_base(listed: Inventory, base: Path) -> Inventory:
    """Gives a merged model the prefixes in its base's files, and the tensors that only those have."""
    with contextlib.suppress(SaveError, OSError, architecture.NotBuiltError):  # a live model needs no files
        stored = unbuilt.stored_in(base)
        named = dataclasses.replace(listed, twin=layout.as_loaded_from(stored, listed.twin))
        return unbuilt.carried_over(named, base, stored)
    return listed


def _place(model: nn.Module, name: str) -> tuple[int, str]:
    path, _, attribute = name.rpartition(".")
    return id(model.get_submodule(path)), attribute


def _replace(model: nn.Module, weights: dict[str, Weight], name: str, weight: Weight) -> None:
    """Replaces the weight under each name by which its module is reached."""
    leaf, place, replaced = name.rpartition(".")[2], _place(model, name), weights[name]
    aliases = [each for each, old in weights.items() if old is replaced and each.endswith(leaf)]
    weights.update({each: weight for each in aliases if _place(model, each) == place})


def _untie(
    model: Any, weights: dict[str, Weight], computed: dict[Weight, Computed], inputs: dict[str, Weight]
) -> None:
    apart, factor = untying.untie(model, weights)
    for names in apart:
        old, own = weights[names[0]], dataclasses.replace(weights[names[0]])
        weights.update(dict.fromkeys(names, own))
        if old in computed:
            computed[own] = computed[old]
    if factor != 1:
        head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
        name = f"{head}.weight"
        unscaled = computed.get(weights[name])
        if unscaled is None:
            inputs[_INPUT + name] = weights[name]
            unscaled = Computed((_INPUT + name,), lambda tensors, _: tensors[_INPUT + name], by_rows=True)
        weights[name] = Weight(weights[name].spec)
        computed[weights[name]] = dataclasses.replace(
            unscaled, compute=lambda *given: unscaled.compute(*given) * factor
        )


def _active(unit: Any) -> Any:
    """Returns the module that runs. One that is trained whole stands in place of the original."""
    if not wrappers.is_a(unit, "peft", "ModulesToSaveWrapper"):
        return unit
    active = [unit.active_adapter] if isinstance(unit.active_adapter, str) else unit.active_adapter
    return next((unit.modules_to_save[name] for name in active if name in unit.modules_to_save), unit.original_module)


def _unloaded(unit: Any) -> nn.Module:
    layer = _active(unit)
    layer = layer._modules.get("token_adapter", layer)
    return layer.get_base_layer() if wrappers.is_a(layer, "peft", "BaseTunerLayer") else layer


def _changed(unit: nn.Module) -> Tensors:
    layer, base = _active(unit), _unloaded(unit)
    if layer is base:
        if any(units_of(base)):
            raise SaveError(
                f"a {type(base).__name__} is in modules_to_save and has LoRA layers too, so it cannot be merged"
            )
        return {}
    if wrappers.is_a(layer, "peft", "MultiheadAttention"):
        raise SaveError("LoRA on torch's MultiheadAttention cannot be merged from its shards")
    has_bias = any(vars(layer).get("lora_bias", {}).values())
    names = {vars(module).get("parameter_name") for module in layer.modules()} - {None}  # as on fused experts
    changed = names or (("weight", "bias") if has_bias else ("weight",))
    return {name: tensor for name, tensor in base.named_parameters() if name in changed}


def _needed(unit: nn.Module) -> list[torch.Tensor]:
    layer = _active(unit)
    layer = layer._modules.get("token_adapter", layer)
    return [tensor for tensor in layer.state_dict(keep_vars=True).values() if torch.is_tensor(tensor)]


def _row_axes(unit: Any, key: int) -> dict[int, int] | None:
    """Returns the axis along which each tensor follows the base's rows, or None if rows depend on each other."""
    variants = {type(variant).__name__ for variant in vars(unit).get("lora_variant", {}).values()}
    is_lora = type(unit).__module__ == "peft.tuners.lora.layer" and type(unit).__name__ in ("Linear", "Embedding")
    if not is_lora or id(unit.get_base_layer().weight) != key or variants - {"DoraLinearVariant"}:
        return None
    is_transposed = type(unit).__name__ == "Embedding" or unit.fan_in_fan_out
    if is_transposed and (any(vars(unit).get("use_dora", {}).values()) or len(_changed(unit)) > 1):
        return None
    return {
        id(tensor): int(is_transposed)
        for name, tensor in unit.named_parameters()
        if id(tensor) != key and name.startswith(("lora_A.", "lora_embedding_A.")) == is_transposed
    }


@torch.no_grad()
def _merge(
    unit: nn.Module, names: dict[int, str], axes: dict[int, int], key: int, tensors: Tensors, first_row: int
) -> torch.Tensor:
    """Lets a copy of the layer, which holds these values, merge itself."""
    values = {each: tensors[name] for each, name in names.items()}
    for each, axis in axes.items():
        values[each] = values[each].narrow(axis, first_row, len(values[key]))
    changed = set(map(id, _changed(unit).values()))
    # PEFT merges in place, and these may be the live model's own memory.
    made = {each: nn.Parameter(value.clone() if each in changed else value, False) for each, value in values.items()}

    def fill(module: nn.Module) -> tuple[twin.Slots, twin.Slots]:
        return tuple(
            {name: made.get(id(t), t) for name, t in held.items()} for held in (module._parameters, module._buffers)
        )  # type: ignore[return-value]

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
