"""The optimizer of XLA FSDP v1, in the files that transformers writes from 4.45: one for each rank."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from hfsavefix.errors import SaveError


def _has_these_files(trainer: Any) -> bool:
    """Returns whether transformers writes and reads them by itself."""
    return hasattr(trainer, "is_fsdp_xla_v1_enabled")


def _shard_file(trainer: Any, folder: Path) -> Path:
    return Path(folder, f"rank{trainer.args.process_index}-of-{trainer.args.world_size}-optimizer.pt")


def save(upstream: Callable[[], object], trainer: Any, output_dir: Path) -> None:
    if _has_these_files(trainer):
        upstream()
        return
    import torch_xla.core.xla_model as xm

    state = trainer.optimizer.state_dict()
    for group, names in zip(state["param_groups"], _names_by_group(trainer)):
        group["param_names"] = names  # torch's own key, from 2.6
    shard = {"optimizer": state, "shard_metadata": trainer.model.get_shard_metadata()}
    xm.save(shard, str(_shard_file(trainer, output_dir)), master_only=False)
    xm.save(trainer.lr_scheduler.state_dict(), str(Path(output_dir, "scheduler.pt")))
    xm.rendezvous("saved_optimizer_states")  # the older checkpoint may be rotated out next


def load(upstream: Callable[[], object], trainer: Any, checkpoint: Path) -> None:
    if not any(checkpoint.glob("rank*-of-*-optimizer.pt")):
        upstream()
        return
    with _matched_by_name(trainer):
        if _has_these_files(trainer):
            upstream()
        else:
            _load(trainer, checkpoint)


def _load(trainer: Any, checkpoint: Path) -> None:
    path = _shard_file(trainer, checkpoint)
    if not path.is_file():
        raise SaveError(f"{path} is missing. Resume on as many ranks as wrote the checkpoint, with each rank's file.")
    trainer.optimizer.load_state_dict(torch.load(path, map_location="cpu", weights_only=True)["optimizer"])
    trainer.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt"), weights_only=True))


def _matched_by_name(trainer: Any) -> AbstractContextManager[object]:
    """Later releases exempt more parameters from weight decay, and torch matches optimizer state by position."""
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # inside accelerate's
    return optimizer.register_load_state_dict_pre_hook(lambda _, state: _regrouped(trainer, state))


def _names_by_group(trainer: Any) -> list[list[str | None]]:
    names = {id(parameter): name for name, parameter in trainer.model.named_parameters()}
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in trainer.optimizer.param_groups]


def _regrouped(trainer: Any, state: dict[str, Any]) -> dict[str, Any]:
    saved, wanted = state["param_groups"], _names_by_group(trainer)
    index = {name: number for group in saved for name, number in zip(group.get("param_names", ()), group["params"])}
    if len(saved) != len(wanted) or None in index or index.keys() != {name for names in wanted for name in names}:
        return state
    groups = [
        {**group, "params": [index[name] for name in names], "param_names": names}
        for group, names in zip(saved, wanted)
    ]
    return {**state, "param_groups": groups}
