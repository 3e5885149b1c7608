"""Layers that accelerate has offloaded to the disk or the host. Their tensors are on the meta device."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfsavefix.backends import whole
from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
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


def sources_in(model: nn.Module, folder: Path) -> dict[Path, set[str]]:
    """Returns the folder's files from which the model still reads its offloaded layers, with the tensors' names."""
    hooks = (vars(module).get("_hf_hook") for module in model.modules())
    maps = (getattr(each, "weights_map", None) for hook in hooks for each in getattr(hook, "hooks", [hook]))
    indexes = (getattr(getattr(each, "dataset", each), "index", None) for each in maps)
    names: dict[str, set[str]] = {}
    for index in {id(each): each for each in indexes if isinstance(each, dict)}.values():
        for name, entry in index.items():
            if entry.get("safetensors_file"):
                names.setdefault(entry["safetensors_file"], set()).add(entry.get("weight_name", name))
    return {Path(file): names[file] for file in names if Path(file).parent.resolve() == folder.resolve()}


def require_sources_kept(model: nn.Module, folder: Path, staged: Path) -> None:
    """Raises unless each of those files is replaced by one that holds the same tensors, or the save is an adapter."""
    for file, names in sources_in(model, folder).items() if folders.present(staged, folders.MODEL_ENTRIES) else ():
        if not (staged / file.name).is_file() or not names <= folders.read_weights(staged / file.name).keys():
            raise SaveError(f"the model reads its offloaded layers from {file}, which this save would take away")


def _read(offloaded: Any, name: str, is_wanted: bool) -> torch.Tensor:
    return offloaded[name]


def find_checkpoints(folder: Path) -> list[tuple[str, Path]]:
    return []
