"""DTensors, from FSDP2 and tensor and expert parallelism, and the checkpoints of `torch.distributed.checkpoint`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfsavefix.backends import checkpoint_files, placements, proofs
from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats import pickles, torch_zip
from hfsavefix.formats.tensors import Spec, Stored, are_counts, opened_for_pieces
from hfsavefix.model import tensors, wrappers
from hfsavefix.model.tensors import Proof, Shape, Taken, UnknownShardingError, Weight

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
    from torch.distributed.tensor import DTensor

_SHARDS = "pytorch_model_fsdp_0"  # accelerate's name


def claim(model: nn.Module) -> Taken | None:
    held: dict[tuple[int, str], Any] = {}
    modules: list[Any] = list(model.modules())
    for module in modules:
        held.update({(id(module), n): tensor for n, tensor in (*module._parameters.items(), *module._buffers.items())})
    for module in modules:
        if wrappers.is_a(module, "torch", "FSDPModule"):
            held.update(_shards_behind_gathered_parameters(module._get_fsdp_state()))
    dtensors = {place: tensor for place, tensor in held.items() if wrappers.is_a(tensor, "torch", "DTensor")}
    if not dtensors:
        return None
    # transformers 4 leaves the shards of its "local" styles as plain tensors, which look whole.
    planned = [module for module in modules if vars(module).get("_tp_size")]
    if any("local" in str(style) for module in planned if module._tp_size > 1 for style in module._tp_plan.values()):
        raise UnknownShardingError("tensor parallelism without DTensors")
    layout_of = functools.cache(placements.layout)  # layers repeat their shapes
    weights = {id(tensor): weight_of(tensor, layout_of) for tensor in dtensors.values()}
    return Taken({place: weights[id(tensor)] for place, tensor in dtensors.items()}, {id(m): m for m in planned})


def _shards_behind_gathered_parameters(state: FSDPState) -> dict[tuple[int, str], torch.Tensor]:
    """Returns the shards of parameters for which a forward pass has left low-precision copies in the modules.

    Resharding them would be simpler, but done on one rank alone it puts the ranks' next all-gathers out of step.
    """
    shards: dict[tuple[int, str], torch.Tensor] = {}
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for parameter in (parameter for group in groups if group for parameter in group.fsdp_params):
        if parameter.sharded_state.name != "SHARDED":
            info = parameter._module_info
            for module, name in zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names]):
                shards[id(module), name] = parameter.sharded_param
    return shards


def weight_of(tensor: DTensor, layout_of: Callable[..., placements.ShardLayout | None] = placements.layout) -> Weight:
    import torch

    spec, local = Spec.of(tensor), tensor._local_tensor
    gather = functools.partial(_full_tensor, tensor)
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter)
    layout = layout_of(spec.shape, tensor.placements, tensor.device_mesh) if is_plain else None
    if layout is None:
        why = f"only torch can read a {type(local).__name__} that is sharded as {tensor.placements}"
        return Weight(spec, tensor, is_split=True, gather=gather, why_gathered=why)
    if layout.local_boxes and local.shape != layout.local_shape:
        raise SaveError(f"a shard of shape {list(local.shape)} does not fit {spec} sharded as {tensor.placements}")
    held = tuple(local.detach()[box] for box in layout.local_boxes)
    kind = layout.small_shape, tensor.placements, tensor.device_mesh
    proof = Proof(kind, functools.partial(_proof_holds, *kind), gather)
    return Weight(spec, tensor, is_split=True, cut=layout.cut, local=held, group=layout.group, proof=proof)


def _proof_holds(shape: Shape, placed: tuple[Any, ...], mesh: Any) -> bool:
    import torch
    import torch.distributed as dist
    from torch.distributed._tensor import empty  # its only name before torch 2.5

    small = empty(shape, dtype=torch.float32, device_mesh=mesh, placements=placed)
    local = small._local_tensor
    local.copy_(proofs.pattern(tuple(local.shape), local.dtype, local.device) + 256 * dist.get_rank())
    whole = _full_tensor(small, True)  # first, since the next line may raise on one rank alone
    return proofs.holds(weight_of(small), whole)


def _full_tensor(tensor: Any, is_wanted: bool) -> torch.Tensor:
    whole = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return whole.wait() if wrappers.is_a(whole, "torch", "AsyncCollectiveTensor") else whole


def reading(model: nn.Module, gathers: bool) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext()


def rescue(model: nn.Module, folder: Path) -> None:
    import torch.distributed.checkpoint as dcp

    state = {name: placements.as_one_box(value) for name, value in model.state_dict().items()}
    try:
        dcp.save({"model": state}, storage_writer=dcp.FileSystemWriter(folder / _SHARDS))
    except dcp.CheckpointException as error:  # raised on all ranks, and not an Exception
        raise SaveError(str(error).strip().splitlines()[-1]) from error


def find_checkpoints(folder: Path) -> list[tuple[str, Path]]:
    places = [path for path in (folder / _SHARDS, folder) if any(path.glob("*.distcp")) or any(path.glob(".metadata"))]
    return [("an FSDP sharded checkpoint", place) for place in places]


def read_checkpoint(path: Path) -> dict[str, Weight]:
    # accelerate saves {"model": state_dict}.
    leaves = _leaves(path, _metadata(path), only_tensors=True)
    return {name.removeprefix("model."): weight for name, weight in leaves.items()}


def read_nested(path: Path) -> dict[str, Any]:
    """Returns an optimizer's checkpoint as it was before torch flattened it, with a `Weight` for each tensor."""
    metadata, nested = _metadata(path), dict[str, Any]()
    leaves = _leaves(path, metadata, only_tensors=False)
    with checkpoint_files.understood(path, "an FSDP checkpoint"):
        for name, leaf in leaves.items():
            *parents, last = metadata.planner_data[name]
            functools.reduce(lambda holder, key: holder.setdefault(key, {}), parents, nested)[last] = leaf
    return _with_lists(nested)


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value and value.keys() == set(range(len(value))):
        return [_with_lists(value[index]) for index in range(len(value))]
    return {key: _with_lists(each) for key, each in value.items()}


def _metadata(path: Path) -> Any:
    index_file = path / ".metadata"
    checkpoint_files.require([index_file])
    if index_file.stat().st_size > pickles.MAX_BYTES:
        raise SaveError(f"{index_file} is too large to be a checkpoint's metadata.")
    return pickles.loads(index_file.read_bytes(), index_file)


def _leaves(path: Path, metadata: Any, only_tensors: bool) -> dict[str, Any]:
    """Returns the entries by name, with a `Weight` for each tensor."""
    with checkpoint_files.understood(path, "an FSDP checkpoint"):
        shapes = {name: entry.size for name, entry in metadata.state_dict_metadata.items() if hasattr(entry, "size")}
        places = [(i, place) for i, place in metadata.storage_data.items() if i.fqn in shapes or not only_tensors]
        blocks: dict[str, list[tuple[tuple[int, ...], Stored]]] = {name: [] for name in shapes}
        others = {}
        for index, item in _items(path, places):
            if index.fqn in shapes:
                blocks[index.fqn].append((index.offset, item))
            else:
                others[index.fqn] = item
        return {**{name: tensors.in_blocks(shapes[name], blocks[name]) for name in shapes}, **others}


def _items(path: Path, places: list[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """Yields each index with what is stored for it. A file is opened once, since a network mount asks its server."""
    by_name: dict[str, list[tuple[Any, Any]]] = {}
    for index, place in places:
        by_name.setdefault(place.relative_path, []).append((index, place))
    by_file = {folders.inside(path, name, path / ".metadata"): held for name, held in by_name.items()}
    checkpoint_files.require(by_file)
    for file, held in by_file.items():
        with opened_for_pieces(file) as opened:
            for index, place in held:
                if not are_counts([place.offset, place.length]):
                    raise ValueError(f"an entry of {place.relative_path} has a damaged offset")
                yield index, torch_zip.read_part(opened, place.offset, place.length)
