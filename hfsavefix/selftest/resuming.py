"""Runs that are resumed, or load their best step. They use AdamW and dropout, so any state that is lost shows."""

from __future__ import annotations

import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup

STEPS = 6
ROWS = 3 * models.ROWS  # three steps an epoch
# Other ranks draw other masks, and round a gradient near 0 differently, which Adam's usual epsilon would magnify.
_ON_ANY_RANKS: dict[str, Any] = {"dropout": 0.0, "adam_epsilon": 1e-5}


def build(setup: Setup, base: str, dropout: float = 0.3, **overrides: Any) -> Any:
    model = overrides.pop("model", None) or training.load(setup, base)
    for module in model.modules():
        if hasattr(module, "attention_dropout"):
            module.attention_dropout = dropout
    settings = {"max_steps": STEPS, "optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear"}
    settings.update({"save_strategy": "steps", "save_steps": 2, **overrides})
    return training.build(setup, base, model=model, rows=ROWS, **settings)


def digest(model: Any) -> str:
    """Hashes the bits of this rank's part of the weights."""
    for module in model.modules():
        if hasattr(module, "reshard"):  # after an evaluation, FSDP2 shows gathered copies
            module.reshard()
    parts = [getattr(p, "ds_tensor", getattr(p, "_local_tensor", p)) for p in model.parameters()]
    return hashlib.sha256(repr([part.tolist() for part in parts]).encode()).hexdigest()


def train_through(setup: Setup, base: str, **overrides: Any) -> dict[str, Any]:
    """Trains without interruption. It leaves the final logits, and the checkpoint of step 2."""
    trainer = build(setup, base, **overrides)
    trainer.train()
    training.record_logits(trainer, setup)
    trainer.accelerator.wait_for_everyone()
    if trainer.is_world_process_zero():
        for step in (4, 6):
            shutil.rmtree(f"run/checkpoint-{step}")
    return {}


def tear_a_checkpoint(setup: Setup, base: str) -> dict[str, Any]:
    """Trains, and leaves step 4 as a run does that is killed when it has just begun to write it."""
    train_through(setup, base)
    if int(os.environ["RANK"]) == 0:
        Path("run/checkpoint-4").mkdir()
        Path("run/checkpoint-4/checkpoint-is-incomplete.txt").touch()
    return {}


def resume_and_save(setup: Setup, base: str, **overrides: Any) -> dict[str, Any]:
    """Resumes in new processes and saves. It writes no checkpoint, so that only the resume can go wrong."""
    trainer = build(setup, base, save_strategy="no", **overrides)
    trainer.train(resume_from_checkpoint=True)
    sharded = training.is_sharded(trainer, base)
    if trainer.is_fsdp_enabled:  # stock saves nothing otherwise, which is another fault
        trainer.accelerator.state.fsdp_plugin.state_dict_config = None
        trainer.accelerator.state.fsdp_plugin.optim_state_dict_config = None
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model("saved")
    return {"sharded": sharded}


def train_through_without_dropout(setup: Setup, base: str) -> dict[str, Any]:
    return train_through(setup, base, **_ON_ANY_RANKS)


def resume_elsewhere_and_save(setup: Setup, base: str) -> dict[str, Any]:
    return resume_and_save(setup, base, **_ON_ANY_RANKS)
