"""Reads a base's weights as QLoRA training saw them: quantized by bitsandbytes, and dequantized again."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats.tensors import FLOATS, Spec
from hfsavefix.model.tensors import Weight
from hfsavefix.saving.plan import architecture, dequantizing
from hfsavefix.saving.plan.dequantizing import Rounding

Weights = dict[str, Weight]
Groups = list[tuple[Rounding, list[str]]]
_KINDS = ("nf4", "fp4", "int8")
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")


def is_packed(config: Mapping[str, Any], base: Path) -> bool:
    """Returns whether the base's own files are quantized. Raises if they are so by another library."""
    settings = config.get("quantization_config")
    if not settings:
        return False
    if not (isinstance(settings, dict) and (settings.get("load_in_4bit") or settings.get("load_in_8bit"))):
        raise SaveError(f"{base} is quantized, and not by bitsandbytes. Pass --base with the full-precision model.")
    return True


def _require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise SaveError("this adapter's base was quantized by bitsandbytes, so the merge needs it. Install it.")


def unpacked(stored: Weights, model: Any, used_as: str, dtype: str) -> Weights:
    """Returns the tensors of a quantized model's files, as those of the plain `model`."""
    _require_bitsandbytes()
    from bitsandbytes.functional import QuantState

    find, weights = architecture.finder(model, stored), dict(stored)
    transposed = {find(f"{path}.weight") for path, layer in model.named_modules() if isinstance(layer, Conv1D)}
    for name, packed in stored.items():
        layer = name.removesuffix(".weight")
        if any(f"{name}.{state}" in stored for state in _STATES):
            parts = {part: weights.pop(f"{name}.{part}") for part in (*_PARTS, *_STATES) if f"{name}.{part}" in stored}
            read_state = partial(_state, QuantState, parts)
            shape, values = tuple(read_state().shape), partial(_from_4_bits, packed, read_state, used_as)
        elif name.endswith(".weight") and f"{layer}.SCB" in stored:
            shape, values = packed.spec.shape, partial(_from_8_bits, packed, weights.pop(f"{layer}.SCB"))
        else:
            continue
        weights[name] = _computed(values, shape, dtype, name in transposed)
    return weights


def _state(kind: Any, parts: Weights) -> Any:
    try:
        return kind.from_dict({name: part.read() for name, part in parts.items()}, torch.device("cpu"))
    except (LookupError, ValueError, TypeError, AssertionError, AttributeError) as error:
        path = next(iter(parts.values())).stored[0][1].path
        raise SaveError(f"the scales in {path} cannot be read ({describe(error)}). Copy it again.") from error


def _from_4_bits(packed: Weight, read_state: Any, used_as: str) -> torch.Tensor:
    return dequantizing.from_4_bits(packed.read(), read_state(), used_as)


def _from_8_bits(packed: Weight, scales: Weight) -> torch.Tensor:
    return dequantizing.from_8_bits(packed.read(), scales.read())


def rounded(weights: Weights, model: nn.Module, groups: Groups, dtype: str | None) -> Weights:
    """Returns the weights of the layers that the adapter's manifest lists as quantized, rounded as they were then."""
    results = {}
    for rounding, layers in groups:
        _require_bitsandbytes()
        if absent := [layer for layer in layers if f"{layer}.weight" not in weights]:
            raise SaveError(
                f"{some(absent)} were quantized in training, and this {type(model).__name__} has no such weights. "
                "Merge with the base, and the release of transformers, that training used."
            )
        for layer in layers:
            weight, is_transposed = weights[f"{layer}.weight"], isinstance(model.get_submodule(layer), Conv1D)
            shape = weight.spec.shape[::-1] if is_transposed else weight.spec.shape
            values = partial(_round_trip, weight, rounding, is_transposed)
            results[f"{layer}.weight"] = _computed(values, shape, dtype or rounding.used_as, is_transposed)
    return results


def groups_in(record: Mapping[str, Any]) -> Groups:
    """Returns each way of quantizing that an adapter's manifest lists, with its layers."""
    with contextlib.suppress(LookupError, TypeError):
        listed = record.get("quantization") or ()
        groups = [(Rounding(*(each[name] for name in Rounding._fields)), list(each["layers"])) for each in listed]
        if all(way.kind in _KINDS and way.loaded_as in FLOATS and way.used_as in FLOATS for way, _ in groups):
            return groups
    raise SaveError("base.quantization in the adapter's hfsavefix.json cannot be read. Copy that file again.")


def _round_trip(weight: Weight, rounding: Rounding, is_transposed: bool) -> torch.Tensor:
    from bitsandbytes import functional

    values = weight.read().to(getattr(torch, rounding.loaded_as))
    values = (values.T if is_transposed else values).contiguous()
    if rounding.kind == "int8":
        packed, scales, _ = functional.int8_vectorwise_quant(values.half())
        return dequantizing.from_8_bits(packed, scales)
    settings = {
        "blocksize": rounding.block_size,
        "compress_statistics": rounding.is_nested,
        "quant_type": rounding.kind,
    }
    packed, state = functional.quantize_4bit(values, **settings)
    return dequantizing.from_4_bits(packed, state, rounding.used_as)


def _computed(values: Any, shape: tuple[int, ...], dtype: str, is_transposed: bool) -> Weight:
    """Returns a weight with these values, which have a `Linear`'s shape."""
    spec = Spec(shape[::-1] if is_transposed else shape, dtype)
    return Weight(spec, gather=lambda _: (values().T if is_transposed else values()).to(spec.torch_dtype).contiguous())
