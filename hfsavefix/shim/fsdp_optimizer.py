"""The wrappers of accelerate's functions for FSDP's optimizer, which Trainer, `save_state` and `load_state` call."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hfsavefix.model import optimizers
from hfsavefix.resume import fsdp_optimizer, optimizer_slots
from hfsavefix.shim import pins

if TYPE_CHECKING:
    from accelerate import Accelerator
    from accelerate.utils import FullyShardedDataParallelPlugin as Plugin
    from torch import nn
    from torch.optim import Optimizer


def save(
    wrapped: Callable,
    fsdp_plugin: Plugin,
    accelerator: Accelerator,
    optimizer: Optimizer,
    model: nn.Module,
    *args: object,
    **kwargs: object,
) -> object:
    upstream = partial(wrapped, fsdp_plugin, accelerator, optimizer, model, *args, **kwargs)
    if not fsdp_optimizer.is_fsdp2(fsdp_plugin):
        return upstream()
    with optimizer_slots.at_step_zero(model, optimizers.inner(optimizer)):
        return upstream()


def load(
    wrapped: Callable,
    fsdp_plugin: Plugin,
    accelerator: Accelerator,
    optimizer: Optimizer,
    model: nn.Module,
    input_dir: str | os.PathLike[str],
    optimizer_index: int = 0,
    *args: object,
    **kwargs: object,
) -> None:
    upstream = partial(
        wrapped, fsdp_plugin, accelerator, optimizer, model, input_dir, optimizer_index, *args, **kwargs
    )
    accelerator.wait_for_everyone()  # as upstream does: a rank may still be writing
    place = fsdp_optimizer.place_of(fsdp_plugin, Path(input_dir), optimizer_index)
    fsdp_optimizer.load(upstream, fsdp_plugin, optimizer, model, place, pins.holds)
