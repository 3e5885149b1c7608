"""Before accelerate 0.29, one process shuffles by a seed, and several by the global generator.

A run that is moved between the two keeps the way that it had, or the rest of its epoch would have other rows.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from accelerate.utils import compare_versions
from torch.utils.data import RandomSampler

from hfsavefix.checkpoints import record as records
from hfsavefix.formats import checkpoints
from hfsavefix.model import wrappers


def was_seeded(checkpoint: Path) -> bool:
    if record := records.read(checkpoint):
        return not any(name.startswith("epoch_start_rng_") for name in record.files)
    return checkpoints.saved_arguments(checkpoint).ranks == 1


def keep(loader: Any, is_seeded: bool) -> None:
    """Gives Trainer's new loader the sampler that the checkpoint's run had."""
    if compare_versions("accelerate", ">=", "0.29.0"):
        return
    outer = getattr(loader, "batch_sampler", None)
    seeded = getattr(outer, "sampler", None)  # on several ranks, accelerate has put it where nothing draws from it
    if outer is not None and wrappers.is_a(seeded, "accelerate", "SeedableRandomSampler"):
        inner: Any = getattr(outer, "batch_sampler", outer)
        if is_seeded or inner is outer:
            inner.sampler = seeded if is_seeded else RandomSampler(outer.sampler.data_source)
