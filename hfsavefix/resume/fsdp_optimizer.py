"""Loads the optimizer of an FSDP checkpoint, where accelerate leaves it empty or refuses to read it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import broadcast_object_list
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType
from torch.optim import Optimizer

from hfsavefix.errors import SaveError
from hfsavefix.formats import torch_zip
from hfsavefix.model import optimizers
from hfsavefix.resume import optimizer_slots

if TYPE_CHECKING:
    from accelerate.utils import FullyShardedDataParallelPlugin as Plugin


def is_fsdp2(plugin: Plugin) -> bool:
    return getattr(plugin, "fsdp_version", 1) == 2


def place_of(plugin: Plugin, checkpoint: Path, index: int) -> Path:
    """Returns accelerate's file or folder for this optimizer. A caller may name the folder itself."""
    name = f"optimizer_{index}"
    if plugin.state_dict_type == StateDictType.FULL_STATE_DICT:
        return checkpoint / (f"{name}.bin" if index else "optimizer.bin")
    return checkpoint if checkpoint.name == name else checkpoint / name


def load(
    upstream: Callable[[], object],
    plugin: Plugin,
    optimizer: Optimizer,
    model: nn.Module,
    place: Path,
    holds: Callable[[str], bool],
) -> None:
    """Collective. Calls `upstream` where that does it right. `holds` says whether accelerate has a trait.

    `dcp.load` reads only what it is asked for, and accelerate asks for what a new optimizer has, which is nothing.
    """
    is_full = plugin.state_dict_type == StateDictType.FULL_STATE_DICT
    reader = None if is_full else _reader(place)
    if is_fsdp2(plugin) and (is_full or reader):
        saved = _names_in_shards(reader) if reader else _names_in_file(place)
        with optimizer_slots.only_for(saved, model, optimizers.inner(optimizer)):
            if reader and not holds("FSDP2's optimizer is initialised"):
                _load_fsdp2(optimizers.inner(optimizer), model, reader)
            else:
                upstream()
    elif reader:
        _load_fsdp1(plugin, optimizer, model, reader)
    else:
        upstream()


def _reader(folder: Path) -> dcp.FileSystemReader | None:
    if not folder.is_dir():
        return None
    reader = dcp.FileSystemReader(folder)
    # torch 2.2 stores an optimizer without tensors as one blob.
    return None if "optimizer" in reader.read_metadata().state_dict_metadata else reader


def _names_in_shards(reader: dcp.FileSystemReader) -> set[str]:
    """Returns the parameters that have state."""
    paths = reader.read_metadata().planner_data.values()
    return {path[2] for path in paths if len(path) > 2 and path[1] == "state"}


def _names_in_file(path: Path) -> list[str]:
    """Collective. Returns the parameters that have state. Only rank 0 need see the file."""
    names: list[str] = []
    if torch.distributed.get_rank() == 0:
        with contextlib.suppress(SaveError, OSError):  # accelerate reads it, or says why not
            names = [name for name, slots in torch_zip.read(path)["state"].items() if slots]
    return broadcast_object_list([names])[0]


def _load_fsdp2(optimizer: Optimizer, model: nn.Module, reader: dcp.FileSystemReader) -> None:
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    state = {"optimizer": get_optimizer_state_dict(model, optimizer)}  # which first gives it a state of zeros
    dcp.load(state, storage_reader=reader)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])


def _load_fsdp1(plugin: Plugin, optimizer: Optimizer, model: nn.Module, reader: dcp.FileSystemReader) -> None:
    # A local checkpoint's optimizer is sharded too, but its configs are of other classes.
    is_sharded = plugin.state_dict_type == StateDictType.SHARDED_STATE_DICT
    configs = (plugin.state_dict_config, plugin.optim_state_dict_config) if is_sharded else ()
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT, *configs):
        state = {"optimizer": {**FSDP.optim_state_dict(model, optimizer), "state": _room_for_state(model, reader)}}
        dcp.load(state, storage_reader=reader)
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state["optimizer"]))


def _room_for_state(model: nn.Module, reader: dcp.FileSystemReader) -> dict[str, Any]:
    """Makes a place for each entry that the checkpoint has, sharded as its parameter is."""
    metadata, room = reader.read_metadata(), dict[str, Any]()
    shards = {name.removeprefix("_orig_mod."): tensor for name, tensor in model.state_dict().items()}
    for key, entry in metadata.state_dict_metadata.items():
        _, part, *path = metadata.planner_data[key]
        if part != "state":
            continue
        value, like = None, shards.get(path[0].removeprefix("_orig_mod."))
        if isinstance(entry, dcp.TensorStorageMetadata):
            dtype = entry.properties.dtype
            fits = like is not None and len(entry.size) > 0 and (like.size(), like.dtype) == (entry.size, dtype)
            value = like.clone() if like is not None and fits else torch.empty(entry.size, dtype=dtype)
        holder = room
        for name in path[:-1]:
            holder = holder.setdefault(name, {})
        holder[path[-1]] = value
    return room
