"""transformers' pipeline stages. Each holds some layers, and has stand-ins without weights for the others."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfsavefix.backends import dtensor
from hfsavefix.errors import SaveError, some
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import tensors, wrappers
from hfsavefix.model.tensors import Taken, Tensors, UnknownShardingError, Weight

if TYPE_CHECKING:
    from torch import nn

reading, rescue, read_checkpoint = dtensor.reading, dtensor.rescue, dtensor.read_checkpoint


def claim(model: nn.Module) -> Taken | None:
    import torch.distributed as dist

    staged: Any = next((module for module in model.modules() if "_pp_stage" in vars(module)), None)
    if staged is None:
        return None
    if dtensor.claim(model):
        raise UnknownShardingError("pipeline stages that are sharded again")
    whole = _blank(staged)
    taken = Taken(modules={id(staged): staged})
    for path, module in staged.named_modules():
        if wrappers.is_a(module, "transformers", "PipelineIdentityLayer"):
            taken.modules[id(module)] = whole.get_submodule(path)
    held, expected = _tensors(staged), _tensors(whole)
    if extra := held.keys() - expected.keys():
        raise SaveError(f"this pipeline stage holds {some(extra)}, which the model's config does not describe")
    layers, stage = len(getattr(whole, whole.base_model_prefix).layers), staged._pp_stage
    holders = dist.get_process_group_ranks(stage.pp_group)
    dtypes = {_in_any_layer(name): tensor.dtype for name, tensor in held.items()}
    weights: dict[int, Weight] = {}
    for name, blank in expected.items():
        if id(blank) not in weights:
            owner = stage.find_rank_for_key(name, layers, whole.base_model_prefix) or 0
            if owner == stage.pp_rank:
                tensor, spec = held[name], Spec.of(held[name])
            else:
                dtype = dtypes.get(_in_any_layer(name), staged.dtype if blank.is_floating_point() else blank.dtype)
                tensor, spec = blank, Spec(tuple(blank.shape), str(dtype).removeprefix("torch."))
            local = (tensor,) if owner == stage.pp_rank else ()
            cut = tensors.all_on(spec.shape, holders[owner])
            weights[id(blank)] = Weight(spec, tensor, True, cut, local, stage.pp_group)
        path, _, attribute = name.rpartition(".")
        taken.weights[id((staged if name in held else whole).get_submodule(path)), attribute] = weights[id(blank)]
    return taken


def _blank(staged: Any) -> Any:
    from hfsavefix.model.stand_ins import twin

    whole = twin.blank(staged)
    for name, config in getattr(staged, "peft_config", {}).items():
        import peft

        peft.inject_adapter_in_model(config, whole, name, low_cpu_mem_usage=True)
    return whole


def _tensors(model: nn.Module) -> Tensors:
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if hasattr(value, "dtype")}


def _in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name, count=1)


def find_checkpoints(folder: Path) -> list[tuple[str, Path]]:
    """Returns none, since they have FSDP2's format and its backend finds them."""
    return []
