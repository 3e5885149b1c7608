"""Parameters that the optimizer trains and the model does not hold, such as the head of a loss. Stock saves none.

Each rank has its own file, since nothing keeps such parameters equal across ranks.
"""

from __future__ import annotations

from pathlib import Path

import torch
from torch.nn.parameter import is_lazy
from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.checkpoints import facts, interruptions
from hfsavefix.formats import torch_zip
from hfsavefix.formats.tensors import DTYPES, Spec
from hfsavefix.log import logger
from hfsavefix.model import optimizers
from hfsavefix.model.tensors import Tensors

_FILE = "outside_parameters_rank{}.pth"  # a server would take a safetensors file for more of the model


def _of(trainer: Trainer) -> Tensors:
    """Returns them by their group and position in the optimizer. There are none under a backend that shards."""
    if facts.backend_of(trainer.accelerator, trainer.model) not in ("single", "ddp") or trainers.on_sagemaker():
        return {}
    inside = set(map(id, trainers.model_of(trainer).parameters()))
    return {
        f"{number}.{position}": parameter
        for number, group in enumerate(optimizers.groups_of(trainer.optimizer))
        for position, parameter in enumerate(group)
        if id(parameter) not in inside and _has_plain_values(parameter)
    }


def _has_plain_values(tensor: torch.Tensor) -> bool:
    return not (is_lazy(tensor) or tensor.is_meta or tensor.is_sparse) and Spec.of(tensor).dtype in DTYPES


def save(trainer: Trainer, checkpoint: Path) -> None:
    with_state = optimizers.with_state(trainer.optimizer)  # scripts freeze what they have trained
    trained = {name: each for name, each in _of(trainer).items() if each.requires_grad or id(each) in with_state}
    # Trainer clears only the model's gradients, so these add up from step to step.
    gradients = {f"{name}.grad": each.grad for name, each in trained.items() if each.grad is not None}
    kept = trained | {name: each for name, each in gradients.items() if _has_plain_values(each)}
    if kept:
        checkpoint.mkdir(parents=True, exist_ok=True)  # this node may have its own disk
        copies = {name: each.detach().to("cpu", copy=True) for name, each in kept.items()}
        torch.save(copies, checkpoint / _FILE.format(trainer.args.process_index))


@torch.no_grad()
def load(trainer: Trainer, checkpoint: Path) -> None:
    if not (live := _of(trainer)):
        return
    files = [checkpoint / _FILE.format(rank) for rank in (trainer.args.process_index, 0)]  # there may be more ranks
    file = next(filter(Path.is_file, files), None)
    stored = {} if file is None or interruptions.is_overwritten(checkpoint) else torch_zip.read(file)
    fitting = {name for name in live.keys() & stored.keys() if stored[name].spec.shape == live[name].shape}
    for name in fitting:
        live[name].copy_(stored[name].read())
        if gradient := stored.get(f"{name}.grad"):
            live[name].grad = gradient.read().to(live[name])
    missing = sum(live[name].requires_grad for name in live.keys() - fitting)
    if missing and trainer.args.should_save:
        logger.warning(
            f"{checkpoint} is missing {missing} parameters that the optimizer trains outside the model. They keep "
            "their present values, unless your script restores them"
        )
