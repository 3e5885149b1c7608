"""DeepSpeed's parallel layers, over any stage of ZeRO: AutoTP, AutoEP and MoE. Their shards look whole."""

from __future__ import annotations

import dataclasses
import itertools
import math
import types
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfsavefix.backends import proofs, zero
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import tensors, wrappers
from hfsavefix.model.tensors import Chunk, Cut, Proof, Shape, Taken, UnknownShardingError, Weight

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist
    from torch import nn

# These permute or transpose what they cut, and their metadata does not say so.
_IRREGULAR = ("conv_LinearLayer", "Conv_LinearALlreduce", "Yuan_LinearAllreduce", "Yuan_LinearLayer")
# A live parameter, and which of its values, in which shape, are one of this rank's chunks.
ChunkSource = tuple["torch.Tensor", Callable[["torch.Tensor"], "torch.Tensor"]]
reading, rescue, read_checkpoint = zero.reading, zero.rescue, zero.read_checkpoint


def claim(model: nn.Module) -> Taken | None:
    def layers(kind: str, parts: str | None = None) -> list[Any]:
        found = [module for module in model.modules() if wrappers.is_a(module, "deepspeed", kind)]
        return [module for module in found if parts is None or getattr(module, parts, 2) > 1]

    cut, moe, auto_ep = (
        layers("TensorParallel_Layer", "tp_world_size"),
        layers("MoE", "ep_size"),
        layers("AutoEPMoELayer"),
    )
    if not (cut or moe or auto_ep):
        return None
    taken = zero.claim(model) or Taken()
    weights: dict[int, Weight] = {}
    for layer in cut:
        taken.modules[id(layer)] = layer
        for name, parameter in layer.named_parameters(recurse=False):
            if weight := weights.get(id(parameter)) or _tensor_parallel(layer, name, parameter):
                weights[id(parameter)] = weight
    for module in model.modules():  # a cut parameter may be tied to one in an ordinary layer
        taken.weights.update(
            {(id(module), n): weights[id(p)] for n, p in module._parameters.items() if id(p) in weights}
        )
    for layer in moe:
        _take_moe(layer, taken)
    if auto_ep:
        _take_auto_ep(model, taken)
    return taken


def _ranks(group: dist.ProcessGroup | None, way: str) -> list[int]:
    import torch.distributed as dist

    if group is None:
        raise UnknownShardingError(f"{way} before DeepSpeed has started")
    return dist.get_process_group_ranks(group)


def _weight(
    shape: Shape, cut: Cut, sources: Sequence[ChunkSource], group: dist.ProcessGroup, like: torch.Tensor
) -> Weight:
    spec = Spec(shape, Spec.of(like).dtype)
    if any(hasattr(parameter, "ds_tensor") for parameter, _ in sources):
        gather, why = partial(_gather_twice, spec, cut, sources, group), "ZeRO-3 has sharded their shards again"
        return Weight(spec, like, is_split=True, gather=gather, why_gathered=why)
    return Weight(spec, like, True, cut, tuple(view(parameter.detach()) for parameter, view in sources), group)


def _gather_twice(
    spec: Spec, cut: Cut, sources: Sequence[ChunkSource], group: dist.ProcessGroup, _: bool
) -> torch.Tensor:
    """Gathers a tensor whose shards ZeRO-3 has sharded again over other ranks."""
    import torch
    import torch.distributed as dist

    parts = [view(zero.gather(parameter)) for parameter, view in sources]
    whole = parts[0].new_zeros(cut.shape)
    for chunk, part in zip(cut.held_by(dist.get_rank()), (part for part in parts if part.numel())):
        whole[chunk.box] = part
    dist.all_reduce(whole.view(-1).view(torch.uint8), group=group)
    return whole.view(spec.shape)


def _tensor_parallel(layer: Any, name: str, parameter: torch.Tensor) -> Weight | None:
    """Returns the parameter's weight, or None if every rank has it whole."""
    meta = getattr(parameter, "ds_autotp_universal_checkpoint_meta", None)
    if not meta or meta["conversion"].get("unsupported_reason") or type(layer).__name__ in _IRREGULAR:
        raise UnknownShardingError(f"DeepSpeed's tensor parallelism in a {type(layer).__name__}")
    shape, logical, axis = tuple(meta["original_shape"]), tuple(meta["logical_shape"]), meta["partition_dim"]
    if meta["replicated"] or axis is None:
        return None
    widths = meta["sub_param_shard_widths"] or [meta["partition_sizes"]]  # of each packed part, on each rank
    gather = partial(_gather_layer, layer, name, parameter)
    if None in widths:
        why = f"a {type(layer).__name__} does not say how wide its shards are"
        return Weight(Spec(shape, Spec.of(parameter).dtype), parameter, True, gather=gather, why_gathered=why)
    holders, chunks, start = _ranks(layer.mp_group, "tensor parallelism"), [], 0
    for width, holder in (pair for part in widths for pair in zip(part, holders)):
        offsets = tuple(start if dim == axis else 0 for dim in range(len(logical)))
        chunks += [Chunk(offsets, (*logical[:axis], width, *logical[axis + 1 :]), holder)] if width else []
        start += width
    own = [part[layer.tp_index] for part in widths]

    def packed(number: int, held: torch.Tensor) -> torch.Tensor:
        return held.reshape(*logical[:axis], sum(own), *logical[axis + 1 :]).split(own, axis)[number]

    sources = [(parameter, partial(packed, number)) for number in range(len(own))]
    weight = _weight(shape, Cut(logical, tuple(chunks)), sources, layer.mp_group, parameter)
    kind = type(layer).__name__, name, axis, len(widths)
    proof = Proof(kind, partial(_proof_holds, layer, name, parameter), gather)
    return dataclasses.replace(weight, proof=proof)


def _proof_holds(layer: Any, name: str, like: Any) -> bool:
    """Checks the offsets on a byte for each element, since a layer gathers only tensors of its own shape."""
    import torch

    shape = tuple(getattr(like, "ds_shape", like.shape))
    small: Any = proofs.pattern(shape, torch.uint8, like.device, 50 * layer.tp_index)
    small.ds_autotp_universal_checkpoint_meta = like.ds_autotp_universal_checkpoint_meta
    whole, weight = _gather_layer(layer, name, small, True), _tensor_parallel(layer, name, small)
    return weight is not None and proofs.holds(weight, whole)


def _gather_layer(layer: Any, name: str, parameter: torch.Tensor, _: bool) -> torch.Tensor:
    """Runs DeepSpeed's own gather on a copy of the layer, since it replaces a parameter's data."""
    from torch import nn

    from hfsavefix.model.stand_ins.twin import shallow_copy

    copy = nn.Parameter(zero.gather(parameter), requires_grad=False)
    shallow_copy(layer, _parameters={**layer._parameters, name: copy}).gather_params([copy])
    return copy


def _take_moe(layer: Any, taken: Taken) -> None:
    """Claims all ranks' experts, numbered as with `ep_size=1`. Each rank numbers its own from 0."""
    import torch.distributed as dist
    from torch import nn

    from hfsavefix.model.stand_ins import twin

    if layer.enable_expert_tensor_parallelism:
        raise UnknownShardingError("DeepSpeed's tensor parallelism inside experts")
    group, held = layer.deepspeed_moe.ep_group, layer.deepspeed_moe.experts.deepspeed_experts
    everyones = nn.ModuleList()
    for holder, expert in itertools.product(_ranks(group, "expert parallelism"), held):
        everyones.append(twin.build(expert))
        weights: dict[int, Weight] = {}
        for module in everyones[-1].modules():
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                local = (tensor,) if holder == dist.get_rank() else ()
                weight = Weight(
                    Spec.of(tensor), tensor, True, tensors.all_on(tuple(tensor.shape), holder), local, group
                )
                taken.weights[id(module), name] = weights.setdefault(id(tensor), weight)
    taken.modules.update({id(layer): layer, id(held): everyones})


def _take_auto_ep(model: nn.Module, taken: Taken) -> None:
    """Puts back the architecture's blocks of experts, which load, in place of AutoEP's own."""
    from deepspeed.module_inject.auto_ep import AutoEP

    from hfsavefix.model.stand_ins import twin

    engine, live = zero.engine_of(model), wrappers.bare(model)
    if engine is None or not wrappers.is_a(live, "transformers", "PreTrainedModel"):
        raise UnknownShardingError("DeepSpeed's AutoEP in this model")
    blank = twin.blank(live)
    for spec in AutoEP(blank, engine._config.expert_parallel_config).ep_parser():
        layer: Any = live.get_submodule(spec.moe_module_name)
        block = taken.modules[id(layer)] = blank.get_submodule(spec.moe_module_name)
        for name, kept in (
            (spec.shared_experts_name, "shared_experts"),
            (spec.shared_experts_gate_name, "shared_experts_gate"),
        ):
            if getattr(layer, kept) is not None:
                block._modules[name] = getattr(layer, kept)
        if not _repacks_as_expected(layer, block.get_submodule(spec.experts_name), spec):
            raise UnknownShardingError("DeepSpeed's AutoEP in this release")
        _take_experts(layer, block.get_submodule(spec.experts_name), spec, taken)
        routers = {f"{spec.router_name}.{name}": (layer.router.gate, name) for name in ("weight", "bias")}
        for path, tensor in block.state_dict(keep_vars=True).items():
            owner, _, name = path.rpartition(".")
            place = id(block.get_submodule(owner)), name
            if tensor.is_meta and place not in taken.weights:
                module, attribute = routers.get(path, (layer.router, name))
                held = getattr(module, attribute, None)
                if held is None or layer.expert_bias is not None:
                    raise UnknownShardingError(
                        f"DeepSpeed's AutoEP with a router that {type(live).__name__} does not have"
                    )
                taken.weights[place] = taken.weights.get((id(module), attribute)) or Weight(Spec.of(held), held)


def _repacks_as_expected(layer: Any, experts: nn.Module, spec: Any) -> bool:
    """Has AutoEP, which has no gather, pack small experts with known values, and checks that we find them again."""
    import torch
    import torch.distributed as dist
    from deepspeed.moe.ep_repack import repack_expert_weights

    from hfsavefix.model.stand_ins import twin

    # Sizes that are equal stay so, since DeepSpeed tells the layout by them.
    factor, firsts = math.gcd(*(size for each in experts.parameters() for size in each.shape[-2:])), itertools.count()

    def shrunk(tensor: torch.Tensor) -> torch.Tensor:
        shape = (*tensor.shape[:-2], *(2 * size // factor for size in tensor.shape[-2:]))
        return proofs.pattern(shape, torch.float32, "cpu", next(firsts))

    small = twin.build(experts, lambda m: ({name: shrunk(p) for name, p in m.named_parameters(recurse=False)}, {}))
    place = dist.get_rank(layer.ep_group), dist.get_world_size(layer.ep_group)
    packed = types.SimpleNamespace(**dict(zip(("w1", "w2", "w3"), repack_expert_weights(small, spec, *place))))
    found = Taken()
    _take_experts(twin.shallow_copy(layer, experts=packed), small, spec, found)
    modules = {id(module): module for module in small.modules()}
    return all(proofs.holds(weight, getattr(modules[owner], name)) for (owner, name), weight in found.weights.items())


def _take_experts(layer: Any, experts: Any, spec: Any, taken: Taken) -> None:
    import torch
    import torch.distributed as dist

    holders, count = _ranks(layer.ep_group, "expert parallelism"), layer.num_local_experts
    w1, w2, w3 = layer.experts.w1, layer.experts.w2, layer.experts.w3
    names = {spec.expert_w1_name: [w1] if spec.expert_w3_name else [w1, w3], spec.expert_w2_name: [w2]}
    names.update({spec.expert_w3_name: [w3]} if spec.expert_w3_name else {})
    if spec.expert_storage == "module_list":
        for (number, expert), (name, (source,)) in itertools.product(enumerate(experts), names.items()):
            linear, holder = expert.get_submodule(name), holders[number // count]
            shape, is_own = tuple(linear.weight.shape), holder == dist.get_rank()
            view = partial(torch.select, dim=0, index=number % count) if is_own else torch.Tensor.flatten
            sources = [(source, view)] if is_own or hasattr(source, "ds_tensor") else []
            cut = tensors.all_on(shape, holder)
            taken.weights[id(linear), "weight"] = _weight(shape, cut, sources, layer.ep_group, source)
        return
    # Llama 4 and GPT-OSS keep each expert's matrices transposed.
    down = getattr(experts, spec.expert_w2_name).shape
    is_transposed = spec.expert_w3_name is None and getattr(experts, spec.expert_w1_name).shape[1:] != (
        2 * down[2],
        down[1],
    )
    for name, parts in names.items():
        shape, axis = tuple(getattr(experts, name).shape), 2 if is_transposed else 1
        sizes = tuple(
            count if dim == 0 else size // len(parts) if dim == axis else size for dim, size in enumerate(shape)
        )
        chunks = [
            Chunk(
                tuple(number * count if dim == 0 else part * sizes[dim] * (dim == axis) for dim in range(3)),
                sizes,
                holder,
            )
            for (number, holder), part in itertools.product(enumerate(holders), range(len(parts)))
        ]
        sources = [(part, partial(torch.transpose, dim0=1, dim1=axis)) for part in parts]
        taken.weights[id(experts), name] = _weight(shape, Cut(shape, tuple(chunks)), sources, layer.ep_group, parts[0])


def find_checkpoints(folder: Path) -> list[tuple[str, Path]]:
    """Returns none, since ZeRO's backend finds them."""
    return []
