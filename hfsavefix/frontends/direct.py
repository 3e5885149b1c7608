"""A script's own call of `Trainer._save`, as in FastChat. It comes from one rank, so nothing can be gathered."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError, some
from hfsavefix.frontends import backend, pipeline, routes
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.live_model import LiveModel
from hfsavefix.options import Options
from hfsavefix.ranks.ranks import Ranks
from hfsavefix.storage import disk, manifest, verify
from hfsavefix.storage.staging import Stage


def save(
    trainer: Any, folder: Path, state_dict: Mapping | None, upstream: Callable[[str], object], exported: Path | None
) -> None:
    """`exported` is where `save_at_end` has put this step's model, if it has."""
    started = time.perf_counter()
    source = backend.source_of(trainer)
    hollow = _not_weights(source, state_dict)
    if hollow and exported is None:
        raise SaveError(
            f"Could not save to {folder}: _save() was given {hollow}. The folder is untouched. "
            "Call trainer.save_model() on every rank in its place, or leave the script as it is and use "
            "hfsavefix.apply(save_at_end=True)."
        )
    if hollow:
        logger.warning(f"_save() was given {hollow}; {folder} holds the model as it was when train() ended instead")
        if exported and exported.resolve() == folder.resolve():
            return
    with pipeline.reported(folder), Stage(folder) as stage:
        if hollow and exported:
            for path in manifest.read(exported):
                (stage.path / path.relative_to(exported)).parent.mkdir(parents=True, exist_ok=True)
                disk.copy_synced(path, stage.path / path.relative_to(exported))
            written = routes.check_written(source, stage, Options())
        else:
            written = routes.by_upstream(trainer, source, stage, Options(), lambda: upstream(str(stage.path)))
        pipeline.finish(trainer, stage, written, started, Ranks())


def _not_weights(source: LiveModel, state_dict: Mapping | None) -> str | None:
    if state_dict is None:
        # FSDP1's state_dict() gathers by itself, and fails or blocks loudly if it cannot.
        state_dict = {name: w.tensor for name, w in source.weights.items() if not hasattr(w.tensor, "_fsdp_flattened")}
        if not state_dict:
            return None
    if not state_dict:
        return "no tensors"
    names = verify.placeholders(
        {name: tuple(value.shape) for name, value in state_dict.items() if hasattr(value, "shape")},
        source.really_empty,
    )
    names += [
        name
        for name, value in state_dict.items()
        if any(wrappers.is_a(value, "torch", kind) for kind in ("DTensor", "ShardedTensor"))
        or str(name).endswith("_flat_param")
    ]
    if routes.has_adapter(source.hollow):  # the frozen base is not written, so it need not be there
        names = [name for name in names if name not in source.weights or source.stand_ins[name].requires_grad]
    return f"placeholders or one rank's shards, not weights ({some(names, 2)})" if names else None
