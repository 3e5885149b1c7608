"""Loads a checkpoint's weights into a run that is sharded as it was, wherever upstream would not load all of them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.options import ActiveFixes
from hfsavefix.resume import distributed_optimizer, weight_files


def load(trainer: Trainer, model: Any, folder: Path, fixes: ActiveFixes) -> bool:
    """Serves a resume and load-best alike. Returns False if upstream is to load them."""
    if trainers.on_sagemaker() or trainer.is_deepspeed_enabled:
        return False
    if trainer.is_fsdp_enabled:
        from hfsavefix.resume import fsdp_weights  # not every build of torch has FSDP

        return "fsdp-resume" in fixes.on and fsdp_weights.load(trainer, model, folder, fixes.holds)
    # Even where upstream saves cleanly, an older checkpoint may have prefixes.
    prefixes = "ddp-unwrap" in fixes.chosen or "xla-fsdp" in fixes.on
    renames = "load-best" in fixes.on or ("safe-checkpoint" in fixes.on and distributed_optimizer.is_needed(model))
    return weight_files.load(model, folder, prefixes, renames, weight_files.has_its_own_way(trainer))
