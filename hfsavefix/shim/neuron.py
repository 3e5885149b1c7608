"""The wrappers of optimum-neuron."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable

from torch import nn
from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.context import Context, Folder, Kind
from hfsavefix.formats.fingerprints import FIXED
from hfsavefix.saving.calls import checkpoints, neuron
from hfsavefix.saving.calls import save_model as model_saves
from hfsavefix.shim import pins, registry


def save_checkpoint(wrapped: Callable, trainer: Trainer, *args: object, **kwargs: object) -> object:
    with context.entered(Context(Kind.CHECKPOINT, trainer)):
        return wrapped(trainer, *args, **kwargs)


def save_model(
    wrapped: Callable, trainer: Trainer, output_dir: Folder | None = None, _internal_call: bool = False
) -> None:
    def without_a_push(clone: Trainer, folder: Folder) -> None:
        wrapped(clone, folder, True)

    verdict = registry.verdict("neuron-save")
    is_checkpoint = _internal_call and output_dir is not None and checkpoints.is_being_written(trainer)
    only_compiles = os.environ.get("NEURON_PARALLEL_COMPILE") == "1"  # the weights are garbage, and upstream knows
    stands_down = is_checkpoint if neuron.writes_shards(trainer) else verdict == FIXED
    if verdict is None or stands_down or only_compiles:
        return wrapped(trainer, output_dir, _internal_call)

    options = registry.options.for_checkpoints() if is_checkpoint else registry.options
    upstream = model_saves.Upstream(without_a_push, pins.holds("all ranks enter _save"), verdict)
    folder = trainers.target(trainer, output_dir)
    if is_checkpoint:
        os.makedirs(folder, exist_ok=True)  # xm.save adds the optimizer on each node's master
    neuron.export(upstream, trainer, folder, options)
    if getattr(trainer.args, "push_to_hub", False) and not _internal_call:
        model_saves.push(trainer, folder, lambda other: neuron.export(upstream, trainer, other, options))
    return None


def create_patched_save_pretrained(wrapped: Callable, *args: object, **kwargs: object) -> object:
    """Puts the model's own parameters back after a save. Upstream leaves new ones, which no optimizer holds."""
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
