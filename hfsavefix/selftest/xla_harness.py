"""Real torch-xla on several CPU processes. Its own CPU collectives deadlock, so three of them go over gloo.

Tensors, the compiler, `mark_step`, `xm.save`, `xm.rendezvous` and XLA FSDP itself are torch-xla's.
"""

from __future__ import annotations

import datetime
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from hfsavefix.selftest.setups import Setup, version


def _compile_quickly() -> None:
    """Turns XLA's optimisations off, since they take far longer than running a tiny model."""
    flags = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    if version("torch-xla")[:2] == (2, 9):  # an unknown flag is fatal
        flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"


def start(setup: Setup, rank: int, scratch: Path) -> None:
    _compile_quickly()
    if setup.backend == "xla-spmd":
        os.environ["CPU_NUM_DEVICES"] = "2"
        xr.use_spmd()
        return
    local_rank = rank % (setup.ranks_per_node or setup.ranks)
    os.environ["LOCAL_RANK"] = str(local_rank)
    xr.world_size = lambda: setup.ranks
    xr.global_ordinal = lambda: rank
    xr.local_ordinal = lambda: local_rank
    collectives = _OverGloo(rank, setup.ranks, scratch / "store")
    xm.all_gather = collectives.all_gather
    xm.all_reduce = collectives.all_reduce
    xm.reduce_scatter = collectives.reduce_scatter
    if setup.backend == "neuron":
        from hfsavefix.selftest import neuron_stand_ins

        neuron_stand_ins.install(setup, rank, scratch)


class _OverGloo:
    def __init__(self, rank: int, size: int, store: Path) -> None:
        self.rank, self.size = rank, size
        self.group: Any = dist.ProcessGroupGloo(
            dist.FileStore(str(store), size), rank, size, datetime.timedelta(minutes=2)
        )

    def _of_all_ranks(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        mine = tensor.detach().cpu().contiguous()
        received = [torch.empty_like(mine) for _ in range(self.size)]
        self.group.allgather([received], [mine]).wait()
        return received

    def _reduced(self, operation: str, tensor: torch.Tensor, scale: float) -> torch.Tensor:
        reduce: Any = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[operation]
        total = reduce(torch.stack(self._of_all_ranks(tensor)), 0)
        return (total * scale if scale != 1 else total).to(tensor.dtype)

    def all_gather(self, value: torch.Tensor, dim: int = 0, *_: Any, **__: Any) -> torch.Tensor:
        return torch.cat(self._of_all_ranks(value), dim).to(value.device)

    def all_reduce(self, reduce_type: str, inputs: Any, scale: float = 1.0, *_: Any, **__: Any) -> Any:
        if isinstance(inputs, torch.Tensor):
            return self._reduced(reduce_type, inputs, scale).to(inputs.device)
        xm.mark_step()  # or each tensor would compile a graph of its own
        for tensor in inputs:
            tensor.detach().copy_(self._reduced(reduce_type, tensor, scale).to(tensor.device))
        return inputs

    def reduce_scatter(
        self, reduce_type: str, input: torch.Tensor, scale: float, scatter_dim: int, shard_count: int, **_: Any
    ) -> torch.Tensor:
        xm.mark_step()
        parts = self._reduced(reduce_type, input, scale).chunk(shard_count, scatter_dim)
        return parts[self.rank].clone().to(input.device)
