"""Loads those weights of an FSDP checkpoint that accelerate leaves as they were, or refuses to read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType
from transformers import Trainer

from hfsavefix.backends import claiming, dtensor, fsdp1
from hfsavefix.checkpoints import prompt_encoders, saved_names
from hfsavefix.errors import SaveError
from hfsavefix.formats import torch_zip
from hfsavefix.formats.tensors import Stored
from hfsavefix.model import wrappers
from hfsavefix.model.tensors import Tensors, Weight
from hfsavefix.resume import filling, fsdp_optimizer, weight_files

_MODEL = "pytorch_model_fsdp"  # accelerate's name


def load(trainer: Trainer, model: nn.Module, checkpoint: Path, holds: Callable[[str], bool]) -> bool:
    """Collective. Returns False, having changed nothing, where transformers does it right."""
    plugin = trainer.accelerator.state.fsdp_plugin
    if wrappers.is_a(wrappers.bare(model), "peft", "PeftModel"):
        is_full = plugin.state_dict_type == StateDictType.FULL_STATE_DICT
        if any(config.is_prompt_learning for config in wrappers.bare(model).peft_config.values()):  # type: ignore[operator]
            is_gathered = fsdp_optimizer.is_fsdp2(plugin) and is_full and holds("FSDP2's adapter is gathered")
            return _load_prompts(model, checkpoint, is_gathered)
        if not fsdp_optimizer.is_fsdp2(plugin):
            is_beyond_upstream = True
        elif is_full:
            # Older releases write one rank's shards of the adapter as its full state dict.
            is_beyond_upstream = not holds("FSDP2's adapter is gathered")
        else:
            # PEFT does not find its layers inside activation checkpointing's wrappers.
            is_wrapped = wrappers.has_wrappers(wrappers.bare(model))
            is_beyond_upstream = is_wrapped or _has_weights_of_the_base(model, checkpoint)
        return is_beyond_upstream and _load_adapters(model, checkpoint, weight_files.has_its_own_way(trainer))
    local = checkpoint / f"{_MODEL}_rank{trainer.args.process_index}.bin"
    # Before torch 2.6, the file opens only by unpickling all that it names.
    if plugin.state_dict_type != StateDictType.LOCAL_STATE_DICT or not local.is_file() or torch.__version__ < "2.6":
        return False
    _load_local(model, local)
    return True


def _load_prompts(model: nn.Module, checkpoint: Path, is_gathered: bool) -> bool:
    """Only a gathered FSDP2 checkpoint holds a prompt encoder, and torch fails on PEFT's second name for a tensor."""
    if not is_gathered:
        if prompt_encoders.of(wrappers.bare(model)):
            raise SaveError(
                f"{checkpoint} holds only the output of the prompt encoder, as FSDP saves it, so it cannot be loaded "
                "into this model. For inference, use PeftModel.from_pretrained. To resume or load the best step, "
                "train with DDP, DeepSpeed, or FSDP2 with FULL_STATE_DICT and the newest accelerate."
            )
        return False
    live, stored = claiming.claim(model).inventory(model), torch_zip.read(checkpoint / f"{_MODEL}.bin")
    values = {name: each.read() for name, each in stored.items() if name in live.weights}
    if not values:
        raise SaveError(f"{checkpoint} does not fit this model's prompts. Is it another model's checkpoint?")
    filling.fill(model, live, [values], (), checkpoint)
    return True


def _has_weights_of_the_base(model: nn.Module, checkpoint: Path) -> bool:
    """Returns whether an adapter's file holds weights that were unfrozen by hand. accelerate's shards do not."""
    live = claiming.claim(model).inventory(model).weights  # PEFT renames its own tensors, but not the base's
    return any(
        live.keys() & stored.keys() for stored in saved_names.adapters_in(checkpoint, wrappers.bare(model)).values()
    )


@torch.no_grad()
def _load_local(model: nn.Module, path: Path) -> None:
    """Trainer does not look for this file, and FSDP cannot load it into original parameters."""
    with _sharded_tensors_allowed():
        stored = torch.load(path, map_location="cpu", weights_only=True)
    with FSDP.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
        live = model.state_dict()  # views of the shards
    fsdp1.free_gathered(model)

    def parts(state: dict[str, Any]) -> Tensors:
        shards = {n: t.local_shards() for n, t in state.items() if hasattr(t, "local_shards")}
        return {n: shards[n][0].tensor if n in shards else t for n, t in state.items() if shards.get(n, True)}

    mine, theirs = parts(live), parts(stored)
    if {name: part.shape for name, part in mine.items()} != {name: part.shape for name, part in theirs.items()}:
        raise SaveError(f"{path} does not fit this rank's shards. Resume with the same ranks and FSDP settings.")
    for name, part in mine.items():
        part.copy_(theirs[name])


def _sharded_tensors_allowed() -> contextlib.AbstractContextManager[object]:
    from torch.distributed._shard import sharded_tensor, sharding_spec
    from torch.distributed._shard.sharded_tensor.metadata import MEM_FORMAT_ENCODING
    from torch.distributed.remote_device import _remote_device

    def nested_class(owner: object, name: str) -> type:
        """Stands in for `getattr`, with which a pickle could reach anything."""
        if (owner, name) != (sharded_tensor.ShardedTensor, "ProcessGroupState"):
            raise SaveError(f"a file of this FSDP checkpoint asks for {name!r}, which no checkpoint needs")
        return sharded_tensor.ShardedTensor.ProcessGroupState

    tensor_parts = ("ShardedTensor", "Shard", "ShardMetadata", "ShardedTensorMetadata", "TensorProperties")
    return torch.serialization.safe_globals(
        [
            *(getattr(sharded_tensor, name) for name in tensor_parts),
            sharded_tensor.ShardedTensor.ProcessGroupState,
            sharding_spec.ChunkShardingSpec,
            sharding_spec.EnumerableShardingSpec,
            MEM_FORMAT_ENCODING,
            _remote_device,
            (nested_class, "builtins.getattr"),
        ]
    )


def _load_adapters(model: nn.Module, checkpoint: Path, is_custom: bool) -> bool:
    inventory, peft_model = claiming.claim(model).inventory(model), wrappers.bare(model)
    if not inventory.weights:
        return False
    values: Tensors = {}
    for adapter, stored in _stored_adapters(peft_model, checkpoint):
        found = saved_names.under_live_names(stored, inventory, adapter)
        values.update({name: each.read() for name, each in found.items()})
    if not values and is_custom:
        return False
    if not values:
        raise SaveError(f"{checkpoint} holds none of this model's adapter weights. Is it another model's checkpoint?")
    trained = [name for name in inventory.first_names.values() if inventory.stand_ins[name].requires_grad]
    filling.fill(model, inventory, [values], trained, checkpoint)
    return True


def _stored_adapters(model: Any, checkpoint: Path) -> Iterator[tuple[str, Mapping[str, Stored | Weight]]]:
    """Yields PEFT's own files. Stock leaves them out of a sharded checkpoint; accelerate's hold the active adapter."""
    found = {adapter: stored for adapter, stored in saved_names.adapters_in(checkpoint, model).items() if stored}
    yield from found.items()
    if model.active_adapter in found:
        return
    if (checkpoint / f"{_MODEL}_0").is_dir():
        yield model.active_adapter, dtensor.read_checkpoint(checkpoint / f"{_MODEL}_0")
    elif (checkpoint / f"{_MODEL}.bin").is_file():
        content = torch_zip.read(checkpoint / f"{_MODEL}.bin")
        yield model.active_adapter, {name: value for name, value in content.items() if isinstance(value, Stored)}
