"""`Accelerator.save_model`, where upstream would raise or write a wrapper's names."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from hfsavefix.backends import claiming
from hfsavefix.context import Folder
from hfsavefix.model import wrappers
from hfsavefix.model.stand_ins import configs
from hfsavefix.model.stand_ins.trainer import copy_of
from hfsavefix.model.tensors import Tensors
from hfsavefix.options import Options
from hfsavefix.saving import engine, side_files
from hfsavefix.saving.calls import save_pretrained
from hfsavefix.saving.request import BaseWeights, Destination, SaveRequest, WriterKind

SaveModel = Callable[[Any, nn.Module, Folder], object]


def save(upstream: SaveModel, accelerator: Any, model: nn.Module, folder: Folder, options: Options) -> bool:
    """Returns False, having done nothing, if upstream's own save is right."""
    engines: list[Any] = [
        each for each in wrappers.layers(model) if wrappers.is_a(each, "deepspeed", "DeepSpeedEngine")
    ]
    is_compiled = any(wrappers.is_a(module, "torch", "OptimizedModule") for module in model.modules())
    if not is_compiled and all(each.zero_gather_16bit_weights_on_model_save() for each in engines):
        return False
    claim = claiming.claim(model)
    if claim.unclaimed or not (is_compiled or claim.is_split):
        return False
    on_each_node = accelerator.project_configuration.save_on_each_node
    request = SaveRequest(
        model,
        Path(folder).absolute(),
        options,
        partial(_write, upstream, accelerator),
        claim=claim,
        base_weights=BaseWeights.ALL,
        writer=WriterKind.STOCK,
        folder_as_spelled=folder,
        session=save_pretrained.session_of(claim, options),
        call="save_model()",
        may_write=accelerator.is_local_main_process if on_each_node else accelerator.is_main_process,
    )
    engine.save(request)
    return True


def _write(
    upstream: SaveModel,
    accelerator: Any,
    request: SaveRequest,
    destination: Destination,
    twin: Any,
    state: Tensors | None,
) -> None:
    """Calls upstream's `save_model`, and adds a config so that the folder loads by itself."""
    tensors = twin.state_dict() if state is None else state
    with (
        side_files.writing(request, destination) as folder,
        copy_of(accelerator, get_state_dict=lambda *_, **__: dict(tensors)) as clone,
    ):
        upstream(clone, twin, folder)
        if isinstance(twin, transformers.PreTrainedModel) and not wrappers.has_adapter(twin):
            twin.config.architectures = [type(twin).__name__]
            configs.lenient(twin.config, configs.FILES["config"]).save_pretrained(folder)
