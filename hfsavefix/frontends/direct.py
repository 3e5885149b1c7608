"""A script's own call of `Trainer._save`, as in FastChat. It comes from one rank, so nothing can be gathered."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import nn
from transformers import Trainer

from hfsavefix import engine, trainers
from hfsavefix.backends import claiming
from hfsavefix.errors import SaveError, some
from hfsavefix.frontends import side_files
from hfsavefix.job import SaveJob, Writes
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Weight
from hfsavefix.options import Options
from hfsavefix.storage import manifest, verify
from hfsavefix.storage.staging import Stage
from hfsavefix.trainers import Folder

Upstream = Callable[[Trainer, Folder], object]


def save(trainer: Trainer, given: Folder, state: Mapping | None, upstream: Upstream, exported: Path | None) -> None:
    """`exported` is where `save_at_end` has put this step's model, if it has."""
    folder, model = Path(given).absolute(), trainers.model_of(trainer)
    claim = claiming.claim(model)
    if claim.unclaimed:
        upstream(trainer, given)
        return
    inventory = claim.inventory(model)
    instead = not_weights(inventory, state)
    if instead and exported is None:
        raise SaveError(
            f"Could not save to {folder}: _save() was given {instead}. The folder is untouched. "
            "Call trainer.save_model() on every rank in its place, or leave the script as it is and use "
            "hfsavefix.apply(save_at_end=True)."
        )
    if instead:
        logger.warning(f"_save() was given {instead}; {folder} holds the model as it was when train() ended instead")
        if exported and exported.resolve() == folder.resolve():
            return

    def write(stage: Stage, twin: nn.Module | None, _: object) -> None:
        if instead and exported:
            return _copy_model(exported, stage.path)
        if claim.weights:  # only the live FSDP1 model can gather its state dict
            twin = trainer.model if state is None else inventory.twin
        path = trainers.spelled_like(given, stage.path)
        return side_files.write(trainer, twin, stage, lambda clone: upstream(clone, path))

    engine.save(SaveJob(inventory, folder, Options(), write, Writes.FROM_ELSEWHERE, step=trainer.state.global_step))


def _copy_model(source: Path, target: Path) -> None:
    for path in manifest.read(source):
        (target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / path.relative_to(source))


def _is_a_part(value: object, weight: Weight) -> bool:
    """As a shard of FSDP1's or of DeepSpeed's tensor parallelism is."""
    own = getattr(weight.tensor, "shape", None)
    return own != weight.spec.shape and getattr(value, "shape", None) == own


def not_weights(inventory: Inventory, state: Mapping | None) -> str | None:
    """What a state dict holds in place of the model's weights, if anything. None stands for the model's own."""
    if state is None:
        # FSDP1's state_dict() gathers by itself, and fails or blocks loudly if it cannot.
        state = {name: w.tensor for name, w in inventory.weights.items() if not hasattr(w.tensor, "_fsdp_flattened")}
        if not state:
            return None
    if not state:
        return "no tensors"
    shapes = {name: tuple(value.shape) for name, value in state.items() if hasattr(value, "shape")}
    names = verify.placeholders(shapes, inventory.shapes) + [
        name
        for name, value in state.items()
        if any(wrappers.is_a(value, "torch", kind) for kind in ("DTensor", "ShardedTensor"))
        or str(name).endswith("_flat_param")
        or (
            name in inventory.weights
            and inventory.weights[name].is_split
            and _is_a_part(value, inventory.weights[name])
        )
    ]
    if wrappers.has_adapter(inventory.twin):  # the frozen base is not written, so it need not be there
        names = [name for name in names if name not in inventory.weights or inventory.stand_ins[name].requires_grad]
    return f"placeholders or one rank's shards, not weights ({some(names, 2)})" if names else None
