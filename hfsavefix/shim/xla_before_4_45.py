"""Resuming XLA FSDP v1 before transformers 4.45 and accelerate 0.34."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from hfsavefix.model import wrappers
from hfsavefix.resume import xla_state


def _needs_us(trainer: Any) -> bool:
    return xla_state.is_v1(trainer) and not hasattr(trainer, "is_fsdp_xla_v1_enabled")


def save_optimizer(wrapped: Callable, trainer: Any, output_dir: str) -> None:
    save = xla_state.save if _needs_us(trainer) else wrapped
    save(trainer, output_dir)


def load_optimizer(wrapped: Callable, trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is None or not (xla_state.is_v1(trainer) and xla_state.is_in(checkpoint)):
        wrapped(trainer, checkpoint)
        return
    load = xla_state.load if _needs_us(trainer) else wrapped
    with xla_state.matched_by_name(trainer):
        load(trainer, checkpoint)


def _is_old_xla_loader(dataloader: Any) -> bool:
    return wrappers.is_a(dataloader, "accelerate", "MpDeviceLoaderWrapper") and not hasattr(dataloader, "dataloader")


def get_sampler(wrapped: Callable, dataloader: Any) -> Any:
    """Shown no sampler, a resuming Trainer starts each past epoch, and so draws the seeds that the first run drew."""
    sampler = wrapped(dataloader)
    return None if _is_old_xla_loader(dataloader) and type(sampler) is torch.utils.data.RandomSampler else sampler


def skip_first_batches(wrapped: Callable, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_old_xla_loader(dataloader):
        return wrapped(dataloader, *args, **kwargs)
    return type(dataloader)(wrapped(dataloader._loader, *args, **kwargs), dataloader._device)
