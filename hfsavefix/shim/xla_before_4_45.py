"""Resuming XLA FSDP v1 before transformers 4.45 and accelerate 0.34. The files are the ones that 4.45 writes."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hfsavefix.errors import SaveError
from hfsavefix.model import wrappers


def _is_v1(trainer: Any) -> bool:
    return wrappers.is_a(trainer.model, "torch_xla", "XlaFullyShardedDataParallel")


def _needs_us(trainer: Any) -> bool:
    return _is_v1(trainer) and not hasattr(trainer, "is_fsdp_xla_v1_enabled")


def _shard_file(trainer: Any, folder: str) -> Path:
    return Path(folder, f"rank{trainer.args.process_index}-of-{trainer.args.world_size}-optimizer.pt")


def save_optimizer(wrapped: Callable, trainer: Any, output_dir: str) -> None:
    if not _needs_us(trainer):
        return wrapped(trainer, output_dir)
    import torch_xla.core.xla_model as xm

    state = trainer.optimizer.state_dict()
    for group, names in zip(state["param_groups"], _names_by_group(trainer)):
        group["param_names"] = names  # torch's own key, from 2.6
    shard = {"optimizer": state, "shard_metadata": trainer.model.get_shard_metadata()}
    xm.save(shard, str(_shard_file(trainer, output_dir)), master_only=False)
    xm.save(trainer.lr_scheduler.state_dict(), str(Path(output_dir, "scheduler.pt")))
    xm.rendezvous("saved_optimizer_states")  # the older checkpoint may be rotated out next
    return None


def _names_by_group(trainer: Any) -> list[list[str | None]]:
    names = {id(parameter): name for name, parameter in trainer.model.named_parameters()}
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in trainer.optimizer.param_groups]


def _regrouped(trainer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Later releases exempt more parameters from weight decay, and torch matches optimizer state by position."""
    saved, wanted = state["param_groups"], _names_by_group(trainer)
    index = {name: number for group in saved for name, number in zip(group.get("param_names", ()), group["params"])}
    if len(saved) != len(wanted) or None in index or index.keys() != {name for names in wanted for name in names}:
        return state
    groups = [
        {**group, "params": [index[name] for name in names], "param_names": names}
        for group, names in zip(saved, wanted)
    ]
    return {**state, "param_groups": groups}


def load_optimizer(wrapped: Callable, trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is None or not _is_v1(trainer) or not any(Path(checkpoint).glob("rank*-of-*-optimizer.pt")):
        return wrapped(trainer, checkpoint)
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # inside accelerate's
    with optimizer.register_load_state_dict_pre_hook(lambda _, state: _regrouped(trainer, state)):
        if _needs_us(trainer):
            return _load_shard(trainer, checkpoint)
        return wrapped(trainer, checkpoint)


def _load_shard(trainer: Any, checkpoint: str) -> None:
    path = _shard_file(trainer, checkpoint)
    if not path.is_file():
        raise SaveError(f"{path} is missing. Resume on as many ranks as wrote the checkpoint, with each rank's file.")
    trainer.optimizer.load_state_dict(torch.load(path, map_location="cpu", weights_only=True)["optimizer"])
    trainer.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt"), weights_only=True))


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
