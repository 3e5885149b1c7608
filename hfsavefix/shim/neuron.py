"""The wrappers of optimum-neuron."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable
from typing import Any

from hfsavefix.frontends import neuron, pipeline, saving, side_files
from hfsavefix.options import Options
from hfsavefix.shim import pins, registry


def save_model(wrapped: Callable, trainer: Any, output_dir: Any = None, _internal_call: bool = False) -> None:
    verdict = registry.verdict("neuron-save")
    is_checkpoint = _internal_call and output_dir is not None
    sharded = neuron.writes_shards(trainer)
    only_compiles = os.environ.get("NEURON_PARALLEL_COMPILE") == "1"  # the weights are garbage, and upstream knows
    stands_down = is_checkpoint if sharded else verdict == pins.FIXED
    if verdict is None or stands_down or only_compiles or side_files.is_calling_upstream():
        with side_files.calling_upstream():
            return wrapped(output_dir, _internal_call)

    def upstream(folder: str) -> None:
        with side_files.calling_upstream():
            wrapped(folder, True)

    def export(folder: Any) -> None:
        options = Options(timeout=registry.options.timeout) if is_checkpoint else registry.options
        if sharded:
            upstream(str(folder))
            neuron.consolidate(trainer, folder, options)
        else:
            neuron.export(trainer, folder, options, upstream if verdict == pins.UNKNOWN else None)

    folder = pipeline.target(trainer, output_dir)
    if is_checkpoint:
        folder.mkdir(parents=True, exist_ok=True)  # xm.save adds the optimizer on each node's master
    export(folder)
    if getattr(trainer.args, "push_to_hub", False) and not _internal_call:
        saving.push(trainer, folder, export)
    return None


def create_patched_save_pretrained(wrapped: Callable, *args: Any, **kwargs: Any) -> Any:
    """Upstream's version leaves new Parameter objects in the model, and the optimizer holding the old ones."""
    patched = wrapped(*args, **kwargs)

    @functools.wraps(patched.__func__)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        held = [(slots, dict(slots)) for module in model.modules() for slots in (module._parameters, module._buffers)]
        try:
            return patched.__func__(model, *args, **kwargs)
        finally:
            for slots, before in held:
                slots.update(before)

    return types.MethodType(save_pretrained, patched.__self__)
