"""XLA FSDP v1, and agreement between XLA ranks. FSDP v2 needs only its wrappers removed."""

from __future__ import annotations

import json
import threading
from functools import partial
from typing import Any

import torch
from torch import nn

from hfsavefix.formats.tensors import Spec
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.arena import Allocate
from hfsavefix.model.weights import Claims, Transfer, Weight
from hfsavefix.ranks import ranks as agreement
from hfsavefix.ranks.ranks import Ranks


class XlaRanks(Ranks):
    """A rendezvous cannot time out, nor say who is missing. So the roll call goes through a c10d store, if any."""

    def __init__(self, rank: int, size: int, roll_call: Ranks | None) -> None:
        super().__init__(rank, size)
        self._roll_call, self._have_met = roll_call, False

    def roll_call(self) -> bool:
        return self._roll_call is not None and self._roll_call.roll_call()

    def _all_to_all(self, message: Any) -> dict[int, Any]:
        all_are_here = self._have_met or self.roll_call()
        self._have_met = True
        if all_are_here:
            return self._rendezvous(message)
        waiting = f"rank {self.rank} is waiting for the other ranks to call save_model(), and XLA cannot time out"
        report = threading.Timer(agreement.REPORT_AFTER_SECONDS, logger.warning, [waiting])
        report.start()
        try:
            return self._rendezvous(message)
        finally:
            report.cancel()

    @staticmethod
    def _rendezvous(message: Any) -> dict[int, Any]:
        import torch_xla.core.xla_model as xm

        text = b"" if message is None else json.dumps(message).encode()
        if text:  # each length is a graph to compile
            text = text.ljust(max(1024, 1 << len(text).bit_length()))
        return {rank: json.loads(reply or b"null") for rank, reply in enumerate(xm.rendezvous("hfsavefix", text))}


def settle() -> None:
    """Run the pending graph. It may hold collectives, so every rank must, whether it writes or not."""
    import torch_xla.core.xla_model as xm

    xm.mark_step()


def wait_for_device() -> None:
    """Let the graphs that have been started finish. Starts none."""
    import torch_xla.core.xla_model as xm

    xm.wait_device_ops()


class _Gatherer:
    """Gathers one shard at a time, and keeps the flat parameters of the current unit, which hold many tensors each.

    The graph is a bare all-gather, so shards of equal size share one compilation. Slicing happens on the host.
    """

    def __init__(self) -> None:
        self.unit: Any = None
        self.flat: dict[int, torch.Tensor | None] = {}

    def read(self, ranks: Ranks, weight: _Sharded) -> torch.Tensor | None:
        if weight.unit is not self.unit:
            self.unit, self.flat = weight.unit, {}
        if id(weight.tensor) in self.flat:
            whole = self.flat[id(weight.tensor)]
        else:
            shard, multiple = weight.tensor.detach(), self.unit._shard_size_multiple
            # As in XLA FSDP's forward: a 2-D gather avoids padding on TPUs.
            gathered = self.unit.all_gather_op(
                shard if multiple == 1 else shard.view(-1, multiple), groups=self.unit.sharding_groups
            )
            settle()
            whole = gathered.cpu().reshape(-1) if ranks.writes else None
            if self.unit.flatten_parameters:
                self.flat[id(weight.tensor)] = whole
        if whole is None:
            return None
        tensor = whole[weight.offset : weight.offset + weight.spec.numel].view(weight.spec.shape)
        return tensor.clone() if self.unit.flatten_parameters else tensor


class _Sharded(Weight):
    is_split = True
    can_store = True

    def __init__(self, shard: Any, shape: torch.Size, offset: int, unit: Any, gatherer: _Gatherer) -> None:
        super().__init__(shard, Spec(tuple(shape), Spec.of(shard).dtype))
        self.offset, self.unit, self.gatherer = offset, unit, gatherer

    def start(self, ranks: Ranks, allocate: Allocate) -> Transfer:
        return Transfer(partial(self.gatherer.read, ranks, self))

    def store(self, value: torch.Tensor) -> None:
        local = self.tensor.detach().cpu().reshape(-1).clone()
        first = self.unit.rank * local.numel()
        begin, end = max(self.offset, first), min(self.offset + self.spec.numel, first + local.numel())
        if begin < end:
            local[begin - first : end - first] = value.reshape(-1)[begin - self.offset : end - self.offset]
        super().store(local.view(self.tensor.shape))
        self.unit._free_full_params()  # the root unit keeps gathered copies


def claim(model: nn.Module) -> Claims:
    claims: Claims = {}
    gatherer = _Gatherer()
    for module in model.modules():
        if wrappers.is_a(module, "torch_xla", "XlaFullyShardedDataParallel"):
            claims.update(_unit(module, gatherer))
        for name, buffer in module._buffers.items():
            if hasattr(buffer, "_orig_dtype"):
                dtype = str(buffer._orig_dtype).removeprefix("torch.")
                claims[id(module), name] = Weight(buffer, Spec(tuple(buffer.shape), dtype))
    return claims


def _unit(unit: Any, gatherer: _Gatherer) -> Claims:
    claims: Claims = {}
    ties = list(unit.shared_full_param_infos)
    for (_, module, name), full, shard in zip(unit.full_param_infos, unit.full_params, unit.sharded_params):
        if not unit.flatten_parameters:
            claims[id(module), name] = _Sharded(shard, shard._orig_size, 0, unit, gatherer)
            continue
        offset = 0
        for (_, owner, attribute), shape in zip(full._param_infos, full._param_shapes):
            claims[id(owner), attribute] = _Sharded(shard, shape, offset, unit, gatherer)
            offset += shape.numel()
        ties += full._shared_param_infos
    for _, _, module, name, first_module, first_name in ties:
        claims[id(module), name] = claims[id(first_module), first_name]
    return claims
