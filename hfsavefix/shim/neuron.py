"""The wrappers of optimum-neuron."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable

from torch import nn
from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.formats.fingerprints import FIXED
from hfsavefix.frontends import checkpoints, neuron
from hfsavefix.frontends import save_model as full_save
from hfsavefix.shim import registry
from hfsavefix.trainers import Folder


def save_model(
    wrapped: Callable, trainer: Trainer, output_dir: Folder | None = None, _internal_call: bool = False
) -> None:
    verdict = registry.verdict("neuron-save")
    is_checkpoint = _internal_call and output_dir is not None and checkpoints.is_being_written()
    only_compiles = os.environ.get("NEURON_PARALLEL_COMPILE") == "1"  # the weights are garbage, and upstream knows
    stands_down = is_checkpoint if neuron.writes_shards(trainer) else verdict == FIXED
    if verdict is None or stands_down or only_compiles or trainers.is_copy(trainer):
        return wrapped(output_dir, _internal_call)

    options = registry.options.for_checkpoints() if is_checkpoint else registry.options
    call = full_save.Call(trainer, options, lambda clone, to: trainers.rebound(wrapped, clone)(to, True), verdict)
    given = trainers.target(trainer, output_dir)
    if is_checkpoint:
        os.makedirs(given, exist_ok=True)  # xm.save adds the optimizer on each node's master
    neuron.export(call, given)
    if getattr(trainer.args, "push_to_hub", False) and not _internal_call:
        full_save.push(trainer, given, functools.partial(neuron.export, call))
    return None


def create_patched_save_pretrained(wrapped: Callable, *args: object, **kwargs: object) -> object:
    """Upstream's version leaves new Parameter objects in the model, and the optimizer holding the old ones."""
    patched = wrapped(*args, **kwargs)

    @functools.wraps(patched.__func__)
    def save_pretrained(model: nn.Module, *args: object, **kwargs: object) -> object:
        held: list[tuple[dict, dict]] = [
            (slots, dict(slots)) for module in model.modules() for slots in (module._parameters, module._buffers)
        ]
        try:
            return patched.__func__(model, *args, **kwargs)
        finally:
            for slots, before in held:
                slots.update(before)

    return types.MethodType(save_pretrained, patched.__self__)
