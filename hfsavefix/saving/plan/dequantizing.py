"""QLoRA's base as training saw it. An adapter has learnt to undo the rounding, so it fits no other weights."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hfsavefix.formats.tensors import FLOATS, Spec
from hfsavefix.model import inventory as inventories
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Computed, Inventory
from hfsavefix.model.stand_ins import twin
from hfsavefix.model.tensors import Taken, Tensors, Weight

_PACKED = "packed:"  # before the names of the tensors that are dequantized
_OF_A_QUANTIZED_MODEL = (
    "hf_quantizer",
    "is_quantized",
    "quantization_method",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
)


class Rounding(NamedTuple):
    """How bitsandbytes has quantized a layer."""

    kind: str  # "nf4", "fp4" or "int8"
    loaded_as: str  # the dtype from which it was quantized
    used_as: str  # the one in which the model computes with it
    block_size: int = 0
    is_nested: bool = False  # its scales are quantized too


def is_served(module: nn.Module) -> bool:
    return any(wrappers.is_a(module, "bitsandbytes", kind) for kind in ("Linear4bit", "Linear8bitLt"))


def rounding_of(layer: Any, model: Any) -> Rounding | None:
    """Returns None for a layer that holds its weights as they were loaded."""
    if not is_served(layer):
        return None
    if state := _state_of(layer):
        loaded_as, is_nested = (vars(state).get(f"original_{name}", vars(state)[name]) for name in ("dtype", "nested"))
        # Full precision is of no use if either the layer or its input has less.
        dtypes = (layer.compute_dtype or loaded_as, _dtype_of_inputs(model) or loaded_as)
        used_as = min(dtypes, key=lambda dtype: dtype.itemsize)
        return Rounding(state.quant_type, _name_of(loaded_as), _name_of(used_as), state.blocksize, is_nested)
    dtype = dtype_in(getattr(getattr(model, "config", None), "__dict__", {}))
    return None if _scales_of(layer) is None else Rounding("int8", dtype, dtype)


def _dtype_of_inputs(model: nn.Module) -> torch.dtype | None:
    return next((module.weight.dtype for module in model.modules() if isinstance(module, nn.Embedding)), None)


def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_in(config: Mapping[str, Any]) -> str:
    """Returns the dtype in which a quantized model with this config was loaded."""
    dtype = _name_of(config.get("dtype") or config.get("torch_dtype"))
    return dtype if dtype in FLOATS else "float16"


def _state_of(layer: Any) -> Any:
    """Returns a 4-bit layer's scales. The layer has them too, since FSDP replaces its parameter."""
    return getattr(layer.weight, "quant_state", None) or getattr(layer, "quant_state", None)


def _scales_of(layer: Any) -> torch.Tensor | None:
    """Returns an 8-bit layer's scales, which its first forward pass moves."""
    scales = getattr(layer.weight, "SCB", None)
    return getattr(getattr(layer, "state", None), "SCB", None) if scales is None else scales


def dequantized(inventory: Inventory, base: Any, dtype: str | None) -> Inventory:
    """Lists the adapted `base` with plain layers, whose weights are computed from the packed ones."""
    weight_of = {id(tensor): inventory.weights[name] for name, tensor in inventory.stand_ins.items()}
    plain: dict[int, nn.Module] = {}
    inputs: dict[str, Weight] = {}
    computed: dict[Weight, Computed] = {}
    for path, layer in base.named_modules():
        if is_served(layer):
            plain[id(layer)] = _plain(layer)
        elif wrappers.is_a(layer, "peft", "LoraLayer") and is_served(layer.get_base_layer()):
            plain.update(_plain_lora(layer))
        if rounding := rounding_of(layer, base):
            shape = (layer.out_features, layer.in_features)
            weight = Weight(Spec(shape[::-1] if _was_conv1d(layer) else shape, dtype or rounding.used_as))
            inputs[_PACKED + path] = weight_of[id(layer.weight)]
            values = partial(_values, layer, _PACKED + path, rounding.used_as, weight.spec)
            computed[weight] = Computed((_PACKED + path,), values, by_rows=False)
            stand_in = plain[id(layer)]._parameters["weight"] = nn.Parameter(torch.empty(0, device="cpu"), False)
            weight_of[id(stand_in)] = weight

    model, taken = twin.build(base, substitutes=plain), Taken()
    for module in model.modules():
        _forget_the_quantizer(module)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if id(tensor) in weight_of:
                taken.weights[id(module), name] = weight_of[id(tensor)]
    listed, dtype = inventories.take(model, taken), next((weight.spec.dtype for weight in computed), None)
    return dataclasses.replace(listed, weights={**listed.weights, **inputs}, computed=computed, dtype=dtype)


def _was_conv1d(layer: nn.Module) -> bool:
    """Returns whether transformers has transposed this layer's weight, to quantize it as a `Linear`."""
    return issubclass(vars(layer).get("source_cls", nn.Linear), Conv1D)


def _plain(layer: nn.Module) -> nn.Module:
    kind = Conv1D if _was_conv1d(layer) else nn.Linear
    return twin.shallow_copy(layer, kind, _parameters=dict(layer._parameters), nf=layer.out_features)


def _plain_lora(layer: Any) -> dict[int, nn.Module]:
    """Returns, by id, what stands in for the layer and for its DoRA parts."""
    from peft.tuners.lora.layer import Linear

    is_transposed = _was_conv1d(layer.get_base_layer())
    parts = (part for part in layer.modules() if "fan_in_fan_out" in vars(part))
    return {
        **{id(part): twin.shallow_copy(part, fan_in_fan_out=is_transposed) for part in parts},
        id(layer): twin.shallow_copy(
            layer, Linear, fan_in_fan_out=is_transposed, is_target_conv_1d_layer=is_transposed
        ),
    }


def _forget_the_quantizer(module: nn.Module) -> None:
    if vars(module).get("hf_quantizer"):
        for attribute in (*_OF_A_QUANTIZED_MODEL, "_weight_conversions"):  # the quantizer has added its own to those
            vars(module).pop(attribute, None)
    for setting in ("quantization_config", "_pre_quantization_dtype"):
        getattr(vars(module).get("config"), "__dict__", {}).pop(setting, None)


def _values(layer: Any, name: str, used_as: str, spec: Spec, tensors: Tensors, first_row: int) -> torch.Tensor:
    state = _state_of(layer)
    values = from_4_bits(tensors[name], state, used_as) if state else from_8_bits(tensors[name], _scales_of(layer))
    return (values.T if _was_conv1d(layer) else values).to("cpu", spec.torch_dtype).contiguous()


def from_4_bits(packed: torch.Tensor, state: Any, dtype: str) -> torch.Tensor:
    """Dequantizes on the device of the scales, with the kernel that training used."""
    from bitsandbytes import functional

    state = copy.copy(state)
    if getattr(state, "packing_format_for_cpu", False):  # an evaluation on a CPU has rearranged both
        state.absmax, state.original_nested = state.absmax.T.flatten().float(), False
        packed, state = functional._convert_weight_packed_for_cpu_inverse(packed, state)
    state.dtype = getattr(torch, dtype)
    return functional.dequantize_4bit(packed.view(-1, 1).to(state.absmax.device), state)


def from_8_bits(packed: torch.Tensor, scales: Any) -> torch.Tensor:
    from bitsandbytes import functional

    return functional.int8_vectorwise_dequant(packed.view(len(scales), -1).to(scales.device), scales)
