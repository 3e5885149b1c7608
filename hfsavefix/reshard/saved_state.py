"""A checkpoint's optimizer, schedule and loss scale, in one form whichever backend wrote them."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hfsavefix.backends import checkpoint_files, dtensor, zero_files
from hfsavefix.checkpoints import sharding
from hfsavefix.checkpoints.sharding import Format
from hfsavefix.formats import torch_zip
from hfsavefix.formats.tensors import Stored
from hfsavefix.model import tensors
from hfsavefix.model.tensors import Weight


class LossScale(NamedTuple):
    value: float
    steps_since_overflow: int


@dataclasses.dataclass(frozen=True)
class SavedState:
    """As torch's `state_dict` has it, with a `Weight` for each tensor. `optimizer.pt` has positions for names."""

    slots: dict[Any, dict[str, Any]]  # by parameter
    groups: list[dict[str, Any]]
    scheduler: dict[str, Any]
    loss_scale: LossScale | None


def read(checkpoint: Path, form: Format) -> SavedState | None:
    """Returns None if the checkpoint was saved without them, or they were deleted."""
    scheduler, loss_scale = _small_file(checkpoint / "scheduler.pt"), None
    optimizer: dict[str, Any] | None
    with checkpoint_files.understood(checkpoint, "a checkpoint"):
        if form in sharding.ZERO:
            optimizer, engine, scaler = zero_files.read_optimizer(zero_files.folder_in(checkpoint))
            scheduler = scheduler or engine["lr_scheduler"] or {}
            if hasattr(scaler, "last_overflow_iter"):  # else it is a constant
                loss_scale = LossScale(scaler.cur_scale, scaler.cur_iter - scaler.last_overflow_iter - 1)
        else:
            optimizer = _optimizer(checkpoint, form)
            if grad_scaler := _small_file(checkpoint / "scaler.pt"):
                loss_scale = LossScale(grad_scaler["scale"], grad_scaler["_growth_tracker"])
        if optimizer is None or scheduler is None:
            return None
        slots = {name: _entries(each) for name, each in optimizer.get("state", {}).items()}
        return SavedState(slots, list(map(_entries, optimizer["param_groups"])), scheduler, loss_scale)


def _small_file(path: Path) -> dict[str, Any] | None:
    return torch.load(path, map_location="cpu", weights_only=True) if path.is_file() else None


def _optimizer(checkpoint: Path, form: Format) -> dict[str, Any] | None:
    if form is Format.FSDP_SHARDED:
        shards = checkpoint / "optimizer_0"
        return dtensor.read_nested(shards)["optimizer"] if shards.is_dir() else None
    file = checkpoint / ("optimizer.bin" if form is Format.FSDP_FULL else "optimizer.pt")
    return torch_zip.read(file) if file.is_file() else None


def _entries(values: dict[str, Any]) -> dict[str, Any]:
    """SGD without momentum has a slot that holds None."""
    kept = {key: value for key, value in values.items() if value is not None}
    return {key: tensors.in_file(value) if isinstance(value, Stored) else value for key, value in kept.items()}


def number(value: Any) -> Any:
    """Returns a scalar such as the step count, which optimizers keep as a tensor or as a number."""
    return value.read().item() if isinstance(value, Weight) else value
