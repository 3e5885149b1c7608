"""Runs that stop under one setup and go on under another. The oracle is the unbroken run on stock."""

import dataclasses
import json
import os
from pathlib import Path

import torch
import transformers

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup, version

from . import FULL, SINGLE, Lab

STEPS = 6
ROWS = 4 * models.ROWS  # so the second epoch begins after step 4
BACKENDS = {
    "single": SINGLE,
    "ddp": Setup("ddp"),
    "fsdp1": Setup("fsdp1"),
    "fsdp1-full": Setup("fsdp1", fsdp=FULL),
    "fsdp2": Setup("fsdp2"),
    "fsdp2-full": Setup("fsdp2", fsdp=FULL),
    "zero1": Setup("zero1"),
    "zero2": Setup("zero2"),
    "zero3": Setup("zero3"),
}


class Watcher(transformers.TrainerCallback):
    """Notes each step's rows and learning rate, and stops after step `until`."""

    def __init__(self, trainer, until):
        self.until, self.rows, self.rates = until, {}, {}
        prepare = trainer._prepare_inputs

        def note(inputs):
            if trainer.model.training:
                self.rows.setdefault(trainer.state.global_step, []).extend(map(str, inputs["labels"].tolist()))
            return prepare(inputs)

        trainer._prepare_inputs = note

    def on_step_begin(self, args, state, control, optimizer=None, **_):
        self.rates[state.global_step] = float(optimizer.param_groups[0]["lr"])

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.until:
            control.should_save = control.should_training_stop = True


def build(setup, base, **overrides):
    # Adam divides by the gradient's size. With its usual epsilon, rounding noise in a gradient near 0 would show.
    settings = {"optim": "adamw_torch", "learning_rate": 0.01, "weight_decay": 0.1, "adam_epsilon": 1e-5}
    settings.update({"max_steps": STEPS, "lr_scheduler_type": "linear", **setup.args, **overrides})
    return training.build(setup, base, rows=ROWS, **settings)


def leg(setup, base, resume=None, until=None, fixed=True, **overrides):
    if fixed:
        hfsavefix.apply()
    trainer = build(setup, base, **overrides)
    watcher = Watcher(trainer, until)
    trainer.add_callback(watcher)
    trainer.train(resume_from_checkpoint=resume)
    if until is None:
        training.record_logits(trainer, setup)
    return {"rows": watcher.rows, "rates": watcher.rates, "sharded": training.is_sharded(trainer, base)}


def steps_of(run):
    """By step: all ranks' rows, and the learning rate."""
    rates = run.results[0]["rates"]
    return {step: [sorted(row for each in run.results for row in each["rows"][step]), rates[step]] for step in rates}


def folder_of_unbroken(lab, setup):
    return lab.workspace / f"unbroken-{abs(hash(repr(setup)))}"


def unbroken(lab, setup):
    """Its steps and its final logits. It is run once for each setup."""
    own = Lab(lab.launcher, lab.workspace, folder_of_unbroken(lab, setup))
    if not (own.folder / "steps.json").exists():
        steps = steps_of(own.run(leg, setup, fixed=False))
        (own.folder / "steps.json").write_text(json.dumps(steps))
    return json.loads((own.folder / "steps.json").read_text()), logits_in(own.folder)


def logits_in(folder):
    return torch.load(Path(folder, "live.pt"), weights_only=True)["logits"]


def moved(lab, *setups, by_stock=False, stops=(3,), **overrides):
    """Each setup goes on from the one before. Returns the steps, and the last run."""
    steps = {}
    for number, (setup, until) in enumerate(zip(setups, [*stops, None], strict=True)):
        run = lab.run(leg, setup, resume=number > 0, until=until, fixed=number > 0 or not by_stock, **overrides)
        must_shard = setup.backend in ("fsdp1", "fsdp2", "zero3") and "strategy" not in setup.fsdp and setup.ranks > 1
        assert run.results[0]["sharded"] or not must_shard
        steps.update(steps_of(run))
    return steps, run


def plain(like):
    """The setup of an oracle for a run that began so. Old accelerate shuffles in another way on several ranks."""
    backend = Setup("ddp") if like.backend != "single" and version("accelerate") < (0, 29) else SINGLE
    return dataclasses.replace(backend, model=like.model, tuning=like.tuning)


def assert_as_unbroken(lab, steps, like, tolerance=1e-5):
    expected_steps, expected = unbroken(lab, like)
    assert steps == expected_steps
    difference = float((logits_in(lab.folder) - expected).abs().max())
    if report := os.environ.get("HFSAVEFIX_REPORT"):
        with open(report, "a") as file:
            print(lab.folder.name, difference, file=file)
    assert difference <= tolerance
