"""Layers that accelerate has offloaded to the disk or the host. Their tensors are on the meta device."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfsavefix.backends import whole
from hfsavefix.formats.tensors import Spec
from hfsavefix.model.tensors import Claims, Taken, Weight

if TYPE_CHECKING:
    import torch
    from torch import nn

reading, rescue, read_checkpoint = whole.reading, whole.rescue, whole.read_checkpoint


def claim(model: nn.Module) -> Taken | None:
    claims: Claims = {}
    weights: dict[int, Weight] = {}
    for holder in model.modules():
        hook = vars(holder).get("_hf_hook")
        for offloading in (each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)):
            modules = holder.named_modules() if offloading.place_submodules else [("", holder)]
            for path, module in modules:
                for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                    if tensor is not None and tensor.is_meta:
                        read = partial(_read, offloading.weights_map, f"{path}.{name}".lstrip("."))
                        weight = Weight(Spec.of(tensor), tensor, gather=read)
                        claims[id(module), name] = weights.setdefault(id(tensor), weight)
    is_quantized = any(vars(module).get("hf_quantizer") for module in model.modules())  # its scales lie elsewhere
    return Taken(claims) if claims and not is_quantized else None


def _read(offloaded: Any, name: str, is_wanted: bool) -> torch.Tensor:
    return offloaded[name]


def find_checkpoints(folder: Path) -> list[tuple[str, Path]]:
    return []
