"""The Neuron scenario. NeuronTrainer's own loop needs Trainium, so the steps are taken by hand around its save."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
import torch_xla.core.xla_model as xm

from hfsavefix.selftest import models
from hfsavefix.selftest.setups import Setup, version


def build(setup: Setup, base: str) -> Any:
    from optimum.neuron import NeuronTrainer, NeuronTrainingArguments

    model = models.load(base, setup.tuning)
    trainer = NeuronTrainer(model=model, args=NeuronTrainingArguments("run", report_to=[], **setup.args))
    if version("optimum-neuron") < (0, 0, 22):  # made for torch 1.13; they save only from the host on newer ones
        model.to("cpu")
    elif "tensor_parallel_size" not in setup.args:
        trainer.model = trainer.accelerator.prepare_model(model)
    return trainer


def step(model: Any, optimizer: Any, setup: Setup) -> float:
    device = next(model.parameters()).device
    loss = model(**{name: column.to(device) for name, column in models.batch(setup.model).items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    xm.mark_step()
    return loss.item()


def record_logits(model: Any, setup: Setup) -> None:
    inputs, device = models.batch(setup.model), next(model.parameters()).device
    with torch.no_grad():
        logits = model(**{name: column.to(device) for name, column in inputs.items()}).logits.cpu()
    if os.environ["HFSAVEFIX_RANK"] == "0":
        torch.save({"inputs": inputs, "logits": logits}, "live.pt")


def save_and_train_on(setup: Setup, base: str) -> dict[str, Any]:
    """Saves, then trains on. Each rank is given a folder of its own, so that the folders show who wrote."""
    rank = int(os.environ["HFSAVEFIX_RANK"])
    folders = [Path("saved" if other == 0 else f"saved-by-rank-{other}") for other in range(setup.ranks)]
    trainer = build(setup, base)
    optimizer = torch.optim.SGD(trainer.model.parameters(), models.LEARNING_RATE)
    step(trainer.model, optimizer, setup)
    trainer.save_model(str(folders[rank]))
    record_logits(trainer.model, setup)
    second, third = step(trainer.model, optimizer, setup), step(trainer.model, optimizer, setup)
    xm.rendezvous("counting")
    writes = [len([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]) for folder in folders]
    symptom = "every rank writes" if sum(writes) > 1 else None if third < second - 1e-3 else "training stopped"
    return {"symptom": symptom, "writes": writes}
