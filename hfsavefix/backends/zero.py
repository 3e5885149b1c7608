"""DeepSpeed ZeRO. At stage 3 a parameter is a placeholder of shape [0], and `ds_tensor` holds this rank's slice."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfsavefix.backends import checkpoint_files, proofs
from hfsavefix.errors import SaveError
from hfsavefix.formats import torch_zip
from hfsavefix.formats.tensors import Spec, Stored
from hfsavefix.model import tensors, wrappers
from hfsavefix.model.tensors import Proof, Taken, Weight

if TYPE_CHECKING:
    import torch
    from deepspeed import DeepSpeedEngine
    from torch import nn

_MAX_RANKS = 2**16


def engine_of(model: nn.Module) -> DeepSpeedEngine | None:
    return next((m for m in wrappers.layers(model) if wrappers.is_a(m, "deepspeed", "DeepSpeedEngine")), None)


def claim(model: nn.Module) -> Taken | None:
    partitioned = {
        (id(module), name): parameter
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if getattr(parameter, "ds_tensor", None) is not None
    }
    weights = {
        id(parameter): dataclasses.replace(_weight(parameter), is_gathered=_is_gathered(parameter))
        for parameter in partitioned.values()
    }
    claims = {place: weights[id(parameter)] for place, parameter in partitioned.items()}
    return Taken(claims) if claims or engine_of(model) is not None else None


def _is_gathered(parameter: Any) -> bool:
    """As small ones always are, and any inside `GatheredParameters`."""
    return parameter.ds_status.name == "AVAILABLE" and parameter.shape == parameter.ds_shape


def _weight(parameter: Any) -> Weight:
    import torch.distributed as dist

    spec = Spec(tuple(parameter.ds_shape), Spec.of(parameter).dtype)
    shard, group = parameter.ds_tensor, parameter.ds_process_group or dist.group.WORLD
    holders, own_gather = tuple(dist.get_process_group_ranks(group)), partial(gather, parameter)
    step = -(-spec.numel // len(holders))
    if getattr(shard, "final_location", None) == "nvme" or shard.dtype != parameter.dtype or shard.ds_numel != step:
        why = "ZeRO-3 keeps them on NVMe, quantized or padded"
        return Weight(spec, parameter, is_split=True, gather=own_gather, why_gathered=why)
    local = shard.detach().reshape(-1)[: max(spec.numel - holders.index(dist.get_rank()) * step, 0)]
    cut = tensors.cut_evenly((spec.numel,), 0, step, holders)
    proof = Proof(group, partial(_proof_holds, parameter, len(holders)), own_gather)
    return Weight(spec, parameter, is_split=True, cut=cut, local=(local,), group=group, proof=proof)


def _proof_holds(like: Any, ranks: int) -> bool:
    """On a parameter that does not divide evenly, which DeepSpeed partitions as it did `like`."""
    import torch

    small: Any = torch.nn.Parameter(proofs.pattern((3 * ranks + 1,), like.dtype, "cpu"), False)
    small.ds_zero_partition_process_group = like.ds_process_group  # experts have their own
    like.convert_to_zero_parameters([small])
    whole = gather(small)
    return proofs.holds(_weight(small), whole)


def gather(parameter: torch.Tensor, is_wanted: bool = True) -> torch.Tensor:
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().clone() if is_wanted else parameter.new_empty(0)


@contextlib.contextmanager
def reading(model: nn.Module, gathers: bool) -> Iterator[None]:
    """Settle prefetches before, and bring persistent parameters back after, as DeepSpeed's own saves do."""
    is_split = any(hasattr(parameter, "ds_tensor") for parameter in model.parameters())
    optimizer = getattr(engine_of(model), "optimizer", None) if is_split else None
    getattr(optimizer, "checkpoint_event_prologue", lambda: None)()
    try:
        yield
    finally:
        getattr(optimizer, "checkpoint_event_epilogue", lambda: None)()


def rescue(model: nn.Module, folder: Path) -> None:
    from hfsavefix.model.stand_ins.twin import shallow_copy

    live, errors = engine_of(model), []
    if live is None:
        raise SaveError("the model is in no DeepSpeed engine")

    def carrying_on(write: Callable[..., object]) -> Callable[..., None]:
        def run(*args: object, **kwargs: object) -> None:
            try:
                write(*args, **kwargs)
            except Exception as error:  # leaving now would strand the other ranks at DeepSpeed's barrier
                errors.append(error)

        return run

    engine, files = shallow_copy(live), shallow_copy(live.checkpoint_engine)
    vars(files).update(save=carrying_on(files.save), makedirs=carrying_on(files.makedirs))
    vars(engine).update(checkpoint_engine=files, _copy_recovery_script=carrying_on(engine._copy_recovery_script))
    engine.save_checkpoint(str(folder), save_latest=False)
    if errors:
        raise errors[0]
    (folder / "latest").write_text(f"global_step{engine.global_steps}")


def find_checkpoints(folder: Path) -> list[tuple[str, Path]]:
    tags = {path.parent for pattern in ("*_states.pt", "*/*_states.pt") for path in folder.glob(pattern)}
    by_step = sorted(tags, key=lambda tag: [int(number) for number in re.findall(r"\d+", tag.name)], reverse=True)
    return [
        ("a DeepSpeed ZeRO checkpoint", tag)
        for tag in by_step
        if not tag.name.startswith(("checkpoint-", "checkpoint_"))
    ]


def read_checkpoint(path: Path) -> dict[str, Weight]:
    if any(path.glob("*mp_rank_01_*")) or any(path.glob("*expert*")) or any(path.glob("layer_*")):
        way_out = "resume it and call save_model() after hfsavefix.apply(), or use DeepSpeed's ds_to_universal.py"
        raise checkpoint_files.not_read(path, "a tensor-, pipeline- or expert-parallel DeepSpeed checkpoint", way_out)
    with checkpoint_files.understood(path, "a ZeRO checkpoint"):
        optimizers = _optimizer_states(path)
        is_stage_3 = "fp32_flat_groups" in optimizers[0]
        names = [f"zero_pp_rank_{rank}_" for rank in range(len(optimizers))] if is_stage_3 else [""]
        files = [path / f"{name}mp_rank_00_model_states.pt" for name in names]
        checkpoint_files.require(files)
        models = [torch_zip.read(file) for file in files]
        if len({model["global_steps"] for model in models}) > 1:
            raise SaveError(f"the files in {path} are from different steps.")

        # Stage 1 keeps frozen weights only here. At stage 3 this has the buffers, and placeholders for the rest.
        module = {name: value for name, value in models[0]["module"].items() if isinstance(value, Stored)}
        weights = {name: tensors.in_file(stored) for name, stored in module.items()}
        dtypes = {name: stored.spec.dtype for name, stored in module.items()}
        if is_stage_3:
            weights.update(_stage_3(models, optimizers, dtypes))
        else:
            weights.update(_stage_1_or_2(models[0], optimizers, dtypes))
        for alias, name in models[0]["shared_params"].items():
            if name in weights:
                weights[alias] = weights[name]
        return weights


def _optimizer_states(folder: Path) -> list[Any]:
    found = sorted(folder.glob("*zero_pp_rank_*_optim_states.pt"))
    if not found:
        checkpoint_files.require([folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt"])
    count = torch_zip.read(found[0])["optimizer_state_dict"]["partition_count"]
    count = max(count) if isinstance(count, list) else count
    if not 0 < count <= _MAX_RANKS:
        raise ValueError(f"it claims {count} ranks")
    paths = [folder / re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", found[0].name) for rank in range(count)]
    checkpoint_files.require(paths)
    return [torch_zip.read(path)["optimizer_state_dict"] for path in paths]


def _stage_3(models: list[Any], optimizers: list[Any], dtypes: dict[str, str]) -> dict[str, Weight]:
    """Each rank holds ceil(n / ranks) elements of every parameter, end to end across its flat groups."""
    weights, offset = {}, 0
    for name, shape in (item for group in models[0]["param_shapes"] for item in group.items()):
        share = -(-math.prod(shape) // len(optimizers))
        runs = [run for state in optimizers for run in tensors.stretch(state["fp32_flat_groups"], offset, share)]
        weights[name] = tensors.in_runs(name, shape, runs, dtypes.get(name))
        offset += share
    for state in optimizers:
        if sum(group.spec.numel for group in state["fp32_flat_groups"]) != offset:
            raise SaveError(f"{state['fp32_flat_groups'][0].path} is not the size of this model's share.")
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        fragments = [model["frozen_param_fragments"][name] for model in models]
        weights[name] = tensors.in_runs(name, shape, tensors.stretch(fragments, 0, math.prod(shape)))
    return weights


def _stage_1_or_2(model: Any, optimizers: list[Any], dtypes: dict[str, str]) -> dict[str, Weight]:
    """Each parameter group is one flat buffer, cut over the ranks."""
    weights = {}
    paddings = optimizers[0].get("param_alignment_paddings")
    for group, shapes in enumerate(model["param_shapes"]):
        parts, offset = [state["single_partition_of_fp32_groups"][group] for state in optimizers], 0
        for index, (name, shape) in enumerate(shapes.items()):
            runs = tensors.stretch(parts, offset, math.prod(shape))
            weights[name] = tensors.in_runs(name, shape, runs, dtypes.get(name))
            offset += math.prod(shape) + (paddings[group][index] if paddings else 0)
    return weights
