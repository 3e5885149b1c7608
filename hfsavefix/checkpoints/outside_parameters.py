"""Parameters that the optimizer trains and the model does not hold, such as the head of a loss. Stock saves none.

Each rank has its own file, since nothing keeps such parameters equal across ranks.
"""

from __future__ import annotations

from pathlib import Path

import safetensors.torch
import torch
from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.checkpoints import facts, interruptions
from hfsavefix.log import logger
from hfsavefix.model import optimizers
from hfsavefix.model.tensors import Tensors

_FILE = "outside_parameters_rank{}.safetensors"


def _of(trainer: Trainer) -> Tensors:
    """Returns them by their group and position in the optimizer. A backend that shards refuses such an optimizer."""
    if facts.backend_of(trainer.accelerator, trainer.model) not in ("single", "ddp") or trainers.on_sagemaker():
        return {}
    inside = set(map(id, trainers.model_of(trainer).parameters()))
    return {
        f"{number}.{position}": parameter
        for number, group in enumerate(optimizers.groups_of(trainer.optimizer))
        for position, parameter in enumerate(group)
        if id(parameter) not in inside and parameter.requires_grad
    }


def save(trainer: Trainer, checkpoint: Path) -> None:
    if copies := {name: each.detach().to("cpu", copy=True).contiguous() for name, each in _of(trainer).items()}:
        checkpoint.mkdir(parents=True, exist_ok=True)  # this node may have its own disk
        safetensors.torch.save_file(copies, checkpoint / _FILE.format(trainer.args.process_index), {"format": "pt"})


@torch.no_grad()
def load(trainer: Trainer, checkpoint: Path) -> None:
    if not (live := _of(trainer)):
        return
    files = [
        checkpoint / _FILE.format(rank) for rank in (trainer.args.process_index, 0)
    ]  # there may be more ranks now
    file = next(filter(Path.is_file, files), None)
    stored = {} if file is None or interruptions.is_overwritten(checkpoint) else safetensors.torch.load_file(file)
    fitting = [name for name in live if name in stored and stored[name].shape == live[name].shape]
    for name in fitting:
        live[name].copy_(stored[name])
    if len(fitting) < len(live) and trainer.args.should_save:
        logger.warning(
            f"{checkpoint} is missing {len(live) - len(fitting)} parameters that the optimizer trains outside the "
            "model. They keep their present values, unless your script restores them"
        )
