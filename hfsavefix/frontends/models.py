"""A model that is saved without a Trainer: `hfsavefix.save(model)`, and what `save_pretrained` shares with it."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from hfsavefix import engine, meeting
from hfsavefix.backends import claiming, dtensor, whole, xla
from hfsavefix.formats.fingerprints import FAULTY
from hfsavefix.formats.folder import SINGLE_FILE
from hfsavefix.frontends import side_files
from hfsavefix.job import SaveJob, Upstream
from hfsavefix.model import wrappers
from hfsavefix.model.tensors import Tensors
from hfsavefix.options import Options
from hfsavefix.ranks.agreement import Ranks
from hfsavefix.storage.staging import Stage

TIMEOUT_SECONDS = 1800  # as Trainer's ddp_timeout
_SHARDING = (
    ("torch", "FullyShardedDataParallel"),
    ("torch_xla", "XlaFullyShardedDataParallel"),
    ("deepspeed", "DeepSpeedEngine"),
)


def save(model: nn.Module, path: str | os.PathLike[str], options: Options, processing_class: Any) -> None:
    def write(stage: Stage, twin: Any, state: Tensors | None) -> None:
        if not hasattr(twin, "save_pretrained"):
            tensors = {name: tensor.contiguous() for name, tensor in (state or twin.state_dict()).items()}
            safetensors.torch.save_file(tensors, stage.path / SINGLE_FILE, {"format": "pt"})
        else:
            side_files.write_model(twin, stage, lambda: twin.save_pretrained(stage.path, **given(state)))
        if processing_class is not None:
            processing_class.save_pretrained(stage.path)

    def upstream(folder: Path) -> None:
        bare: Any = wrappers.bare(model)
        bare.save_pretrained(folder)
        if processing_class is not None and ranks.rank == 0:
            processing_class.save_pretrained(folder)

    ranks = ranks_of(model, options.timeout or TIMEOUT_SECONDS)
    ranks.call = "hfsavefix.save()"
    run(model, path, options, write, ranks, may_write=ranks.rank == 0, upstream=Upstream(upstream, FAULTY))


def given(state: Tensors | None) -> dict[str, Tensors]:
    return {} if state is None else {"state_dict": dict(state)}  # transformers 5 empties the dict


def run(
    model: nn.Module, path: str | os.PathLike[str], options: Options, write: Callable, ranks: Ranks, **settings: Any
) -> None:
    within = wrapper_of(model)
    if _on_xla(within):
        xla.settle()
    engine.save(SaveJob(model, Path(path).absolute(), options, write, within=within, ranks=ranks, **settings))


def ranks_of(model: nn.Module, timeout: float) -> Ranks:
    return meeting.on_xla(*xla.place(), timeout) if _on_xla(wrapper_of(model)) else meeting.in_process_group(timeout)


def _on_xla(wrapper: nn.Module) -> bool:
    return any(parameter.device.type == "xla" for parameter in wrapper.parameters())


def wrapper_of(model: nn.Module) -> nn.Module:
    """The outermost wrapper that shards the model, or else the model.

    A wrapper hands `save_pretrained` on to the model inside, which keeps no link to it. So look for it in memory.
    """
    if any(wrappers.is_a(layer, *name) for layer in wrappers.layers(model) for name in _SHARDING):
        return model
    claim = claiming.claim(model)
    if claim.backend in (whole, dtensor) and not claim.unclaimed and next(model.parameters(), None) is not None:
        return model
    kinds = {kind for kind in _subclasses(nn.Module) if any(wrappers.is_subclass(kind, *name) for name in _SHARDING)}
    found = [each for each in (gc.get_objects() if kinds else ()) if type(each) in kinds and "_modules" in vars(each)]
    return max(
        (each for each in found if model in each.modules()), key=lambda each: len([*each.modules()]), default=model
    )


def _subclasses(kind: type[object]) -> set[type]:
    return {each for child in kind.__subclasses__() for each in (child, *_subclasses(child))}
