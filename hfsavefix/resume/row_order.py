"""Before accelerate 0.29, one process shuffles by a seed, and several by the global generator.

A run that is moved between the two keeps the way that it had, or the rest of its epoch would have other rows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import compare_versions
from torch.utils.data import RandomSampler
from transformers import Trainer

from hfsavefix import hooks
from hfsavefix.checkpoints import record as records
from hfsavefix.formats import checkpoints
from hfsavefix.model import wrappers


def was_seeded(checkpoint: Path) -> bool:
    if record := records.read(checkpoint):
        return not any(name.startswith("epoch_start_rng_") for name in record.files)
    return checkpoints.saved_arguments(checkpoint).ranks == 1


def kept(trainer: Trainer, is_seeded: bool) -> contextlib.AbstractContextManager[None]:
    """Surrounds `train()`."""
    if compare_versions("accelerate", ">=", "0.29.0"):
        return contextlib.nullcontext()
    return hooks.wrapping(trainer, get_train_dataloader=partial(_loader, is_seeded=is_seeded))


def _loader(get_train_dataloader: Callable[[], Any], is_seeded: bool) -> Any:
    loader = get_train_dataloader()
    outer = getattr(loader, "batch_sampler", None)
    seeded = getattr(outer, "sampler", None)  # on several ranks, accelerate has put it where nothing draws from it
    if outer is not None and wrappers.is_a(seeded, "accelerate", "SeedableRandomSampler"):
        inner: Any = getattr(outer, "batch_sampler", outer)
        if is_seeded or inner is outer:
            inner.sampler = seeded if is_seeded else RandomSampler(outer.sampler.data_source)
    return loader
