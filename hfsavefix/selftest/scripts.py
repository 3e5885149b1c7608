"""Each script here runs on a scenario's ranks, and leaves a model in `saved` and the right logits in `live.pt`."""

from __future__ import annotations

from typing import Any

import transformers

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.resuming import (  # noqa: F401
    resume_and_save,
    resume_elsewhere_and_save,
    tear_a_checkpoint,
    train_through,
    train_through_without_dropout,
)
from hfsavefix.selftest.setups import Setup


def run(setup: Setup, script: str, base: str, fixed: bool) -> dict[str, Any]:
    states = {fix: status.state for fix, status in hfsavefix.apply().items()} if fixed else {}
    return {"status": states, **globals()[script](setup, base)}


def train_and_save(setup: Setup, base: str) -> dict[str, Any]:
    trainer = training.cut(setup, base)
    sharded = training.is_sharded(trainer, base)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return {"sharded": sharded}


def train_and_save_as_on_gpus(setup: Setup, base: str) -> dict[str, Any]:
    from hfsavefix.model import fetching

    fetching.DEVICES_THAT_SEND = ()
    return train_and_save(setup, base)


def train_and_save_pretrained(setup: Setup, base: str) -> dict[str, Any]:
    trainer = training.cut(setup, base)
    trainer.model.save_pretrained("saved", is_main_process=trainer.is_world_process_zero())
    training.record_logits(trainer, setup)
    return {"sharded": training.is_sharded(trainer, base)}


def save_over_an_older_model(setup: Setup, base: str) -> dict[str, Any]:
    """Saves shards over an older model in a single file, which `from_pretrained` would prefer."""
    models.write_base(setup.model, "saved")
    trainer = training.build(setup, base)
    trainer.train()
    save_pretrained = trainer.model.save_pretrained
    trainer.model.save_pretrained = lambda *args, **kwargs: save_pretrained(*args, max_shard_size="10KB", **kwargs)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return {}


def load_best_and_save(setup: Setup, base: str) -> dict[str, Any]:
    """Counts the highest loss, the first step's, as best, so the saved model must match that step."""
    each_step: dict[str, Any] = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    best: dict[str, Any] = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = training.build(setup, base, **each_step, **best, learning_rate=1.0)
    trainer.add_callback(AtStep(1, lambda: training.record_logits(trainer, setup)))
    trainer.train()
    trainer.save_model("saved")
    return {"sharded": training.is_sharded(trainer, base)}


def train_on_after_a_save(setup: Setup, base: str) -> dict[str, Any]:
    trainer = training.build(setup, base, max_steps=3)
    trainer.add_callback(AtStep(1, lambda: trainer.save_model("early")))
    trainer.train()
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    _, second, third = losses(trainer)
    return {"symptom": None if third < second - 1e-3 else "training stopped"}


def save_on_neuron(setup: Setup, base: str) -> dict[str, Any]:
    from hfsavefix.selftest import neuron_scripts

    return neuron_scripts.save_and_train_on(setup, base)


def losses(trainer: Any) -> list[float]:
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


class AtStep(transformers.TrainerCallback):
    def __init__(self, step: int, action: Any) -> None:
        self.step, self.action = step, action

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self.step:
            self.action()
