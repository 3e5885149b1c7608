"""Saves and loads the optimizer and the schedule, for each backend that upstream does not serve or serves wrongly.

FSDP's is not among them: accelerate's own functions are wrapped, since loops without a Trainer call those too.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from transformers import Trainer

from hfsavefix.model import wrappers
from hfsavefix.options import ActiveFixes
from hfsavefix.resume import distributed_optimizer


def save(upstream: Callable[[], object], trainer: Trainer, folder: Path, fixes: ActiveFixes) -> None:
    if _is_distributed(trainer, fixes):
        distributed_optimizer.save(trainer, folder)
    elif _is_xla_fsdp_v1(trainer, fixes):
        from hfsavefix.resume import xla_optimizer

        xla_optimizer.save(upstream, trainer, folder)
    else:
        upstream()


def load(upstream: Callable[[], object], trainer: Trainer, folder: Path, fixes: ActiveFixes) -> None:
    if _is_distributed(trainer, fixes):
        distributed_optimizer.load(upstream, trainer, folder)
    elif _is_xla_fsdp_v1(trainer, fixes):
        from hfsavefix.resume import xla_optimizer

        xla_optimizer.load(upstream, trainer, folder)
    else:
        upstream()


def _is_distributed(trainer: Trainer, fixes: ActiveFixes) -> bool:
    return "safe-checkpoint" in fixes.on and distributed_optimizer.is_needed(trainer.model)


def _is_xla_fsdp_v1(trainer: Trainer, fixes: ActiveFixes) -> bool:
    return "xla-fsdp" in fixes.on and wrappers.is_a(trainer.model, "torch_xla", "XlaFullyShardedDataParallel")
