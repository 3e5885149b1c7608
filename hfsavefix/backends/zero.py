"""DeepSpeed ZeRO. At stage 3 a parameter is a placeholder of shape [0], and `ds_tensor` holds this rank's slice."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfsavefix.backends import proofs
from hfsavefix.backends.zero_files import find_checkpoints, read_checkpoint  # noqa: F401
from hfsavefix.errors import SaveError
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import tensors, wrappers
from hfsavefix.model.tensors import Proof, Taken, Weight

if TYPE_CHECKING:
    import torch
    from deepspeed import DeepSpeedEngine
    from torch import nn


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
    """Returns whether this rank has all of it, as it has of small parameters and inside `GatheredParameters`."""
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
    """Checks the offsets on a parameter that does not divide evenly, which DeepSpeed partitions as it did `like`."""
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
    """Settles prefetches before, and brings persistent parameters back after, as DeepSpeed's own saves do."""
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
