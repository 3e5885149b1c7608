"""Resuming XLA FSDP v1 before transformers 4.45 and accelerate 0.34. The files are the ones that 4.45 writes."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hfsavefix.errors import SaveError
from hfsavefix.sources import wrappers


def _needs_us(trainer: Any) -> bool:
    is_v1 = wrappers.is_a(trainer.model, "torch_xla", "XlaFullyShardedDataParallel")
    return is_v1 and not hasattr(trainer, "is_fsdp_xla_v1_enabled")


def _shard_file(trainer: Any, folder: str) -> Path:
    return Path(folder, f"rank{trainer.args.process_index}-of-{trainer.args.world_size}-optimizer.pt")


def save_optimizer(wrapped: Callable, trainer: Any, output_dir: str) -> None:
    if not _needs_us(trainer):
        return wrapped(output_dir)
    import torch_xla.core.xla_model as xm

    shard = {"optimizer": trainer.optimizer.state_dict(), "shard_metadata": trainer.model.get_shard_metadata()}
    xm.save(shard, str(_shard_file(trainer, output_dir)), master_only=False)
    xm.save(trainer.lr_scheduler.state_dict(), str(Path(output_dir, "scheduler.pt")))
    xm.rendezvous("saved_optimizer_states")  # the older checkpoint may be rotated out next
    return None


def load_optimizer(wrapped: Callable, trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is None or not _needs_us(trainer) or not any(Path(checkpoint).glob("rank*-of-*-optimizer.pt")):
        return wrapped(checkpoint)
    path = _shard_file(trainer, checkpoint)
    if not path.is_file():
        raise SaveError(f"{path} is missing. Resume on as many ranks as wrote the checkpoint, with each rank's file.")
    trainer.optimizer.load_state_dict(torch.load(path, map_location="cpu", weights_only=True)["optimizer"])
    trainer.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt"), weights_only=True))
    return None


def _is_old_xla_loader(dataloader: Any) -> bool:
    return wrappers.is_a(dataloader, "accelerate", "MpDeviceLoaderWrapper") and not hasattr(dataloader, "dataloader")


def get_dataloader_sampler(wrapped: Callable, dataloader: Any) -> Any:
    """Shown no sampler, a resuming Trainer starts each past epoch, and so draws the seeds that the first run drew."""
    sampler = wrapped(dataloader)
    return None if _is_old_xla_loader(dataloader) and type(sampler) is torch.utils.data.RandomSampler else sampler


def skip_first_batches(wrapped: Callable, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_old_xla_loader(dataloader):
        return wrapped(dataloader, *args, **kwargs)
    return type(dataloader)(wrapped(dataloader._loader, *args, **kwargs), dataloader._device)
