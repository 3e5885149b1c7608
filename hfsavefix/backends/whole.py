"""A model of which this rank holds everything: one process, DDP, XLA's data parallelism and its SPMD."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.model import tensors, wrappers
from hfsavefix.model.tensors import Mark, Taken, Weight

if TYPE_CHECKING:
    import torch
    from torch import nn

# Their tensor classes change how values are stored, not who holds them.
_LOCAL_TENSORS = {"torch", "torch_xla", "accelerate", "bitsandbytes", "optimum", "peft", "torchao", "transformers"}
# (package, class name, an attribute that counts the parts or None, the way of cutting)
_CUTTING_MODULES = (
    ("deepspeed", "MoE", "ep_size", "DeepSpeed's expert parallelism"),
    ("deepspeed", "AutoEPMoELayer", None, "DeepSpeed's expert parallelism"),
    ("deepspeed", "TensorParallel_Layer", "tp_world_size", "DeepSpeed's tensor parallelism"),
    ("deepspeed", "PipelineModule", "num_stages", "DeepSpeed's pipeline parallelism"),
    ("transformers", "PipelineIdentityLayer", None, "pipeline parallelism"),
)


def claim(model: nn.Module) -> Taken | None:
    return None if mark_on(model, Taken()) else Taken()


def hides_parts(model: nn.Module) -> bool:
    return any(mark.hides_parts for mark in map(mark_on_module, model.modules()) if mark)


def mark_on(model: nn.Module, taken: Taken) -> Mark | None:
    """Returns the plainest sign that this rank does not hold all of the model, apart from what is `taken`."""
    import torch.distributed as dist

    has_others = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    marks, claimed = [], taken.weights
    shards = {id(weight.tensor) for weight in claimed.values()}  # XLA FSDP keeps them under names of its own
    for module in model.modules():
        marks.append(None if id(module) in taken.modules else mark_on_module(module))
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and (id(module), name) not in claimed and not (claimed and name == "_flat_param"):
                marks.append(None if id(tensor) in shards else _mark_on_tensor(tensor, has_others))
    return max(filter(None, marks), key=lambda mark: (mark.hides_parts, mark.is_split), default=None)


def mark_on_module(module: nn.Module) -> Mark | None:
    for package, kind, parts, way in _CUTTING_MODULES:
        if wrappers.is_a(module, package, kind) and (parts is None or getattr(module, parts, 2) > 1):
            return Mark(way, hides_parts=True)
    if (vars(module).get("_tp_size") or 1) > 1:
        return Mark("tensor parallelism")
    if vars(module).get("_is_distributed_loading_by_transformers"):
        return Mark("transformers' distributed loading")
    return None


def _mark_on_tensor(tensor: torch.Tensor, has_others: bool) -> Mark | None:
    home, attributes = type(tensor).__module__, vars(tensor)
    is_flat = has_others and (attributes.get("_fsdp_flattened") or attributes.get("_is_flat_param"))
    if home.startswith("torch.distributed") or is_flat or "ds_id" in attributes or attributes.get("_is_sharded"):
        return Mark("several backends at once, or one that hfsavefix does not know")
    if has_others and attributes.get("tensor_model_parallel"):  # Megatron's mark, also set when there is one part
        return Mark("tensor parallelism", is_split=False)
    if has_others and home.partition(".")[0] not in _LOCAL_TENSORS:
        return Mark(f"tensors of the class {type(tensor).__name__}", is_split=False)
    return None


def reading(model: nn.Module, gathers: bool) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext()


def rescue(model: nn.Module, folder: Path) -> None:
    raise SaveError("this backend has none that hfsavefix can write")


def find_checkpoints(folder: Path) -> list[tuple[str, Path]]:
    names = (*folders.ADAPTER_ENTRIES, *folders.MODEL_ENTRIES, "pytorch_model_fsdp.bin")
    return [("weight files", entry) for entry in folders.present(folder, names)]


def read_checkpoint(path: Path) -> dict[str, Weight]:
    return {name: tensors.in_file(stored) for name, stored in folders.read_weights(path).items()}
