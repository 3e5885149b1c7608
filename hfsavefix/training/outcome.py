"""What `train()` returns under `auto_resume`. A start that trains no step returns the figures of the one that did."""

from __future__ import annotations

import dataclasses
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from hfsavefix import trainers
from hfsavefix.checkpoints import record as records


def record(trainer: Trainer, result: TrainOutput) -> dict[str, Any]:
    """On rank 0: adds the figures to the record of the last checkpoint, and returns them."""
    metrics = {name: value for name, value in result.metrics.items() if type(value) in (int, float)}
    figures = {"training_loss": float(result.training_loss), "metrics": metrics}
    folder = trainers.checkpoint_folder(trainer, None)
    if found := records.read(folder):
        records.write(folder, dataclasses.replace(found, outcome=figures))
    return figures


def restored(trainer: Trainer, result: TrainOutput, figures: dict[str, Any]) -> TrainOutput:
    """Returns the result with the recorded figures, and puts those into the log, which `save_state` writes."""
    for entry in trainer.state.log_history[-1:]:
        entry.update({name: value for name, value in figures["metrics"].items() if name in entry})
    return result._replace(training_loss=figures["training_loss"], metrics={**result.metrics, **figures["metrics"]})
