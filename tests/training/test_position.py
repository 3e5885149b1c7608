"""A resumed run reads the unbroken run's rows, draws its dropout, and stops where that stopped."""

import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import SINGLE, TRANSFORMERS, moves, version

import hfsavefix
from hfsavefix.selftest import models, resuming, scripts
from hfsavefix.selftest.setups import Setup

pytestmark = [pytest.mark.slow, pytest.mark.stacks("4.39", "4.57")]
DDP = Setup("ddp")


def outcome(trainer, resume=None):
    callbacks, attributes = list(trainer.callback_handler.callbacks), set(vars(trainer))
    trainer.train(resume)
    assert trainer.callback_handler.callbacks == callbacks
    assert not any(name in vars(trainer) for name in {"get_train_dataloader", "_load_rng_state"} - attributes)
    return trainer.state.global_step, trainer.state.epoch, resuming.digest(trainer.model)


class Rows(torch.utils.data.IterableDataset):
    """Each pass has its own order, and `random` picks from a buffer of two rows."""

    def __init__(self, rows):
        self.rows, self.epoch = models.dataset("llama", rows), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        buffer = []
        for row in random.Random(self.epoch).sample(self.rows, len(self.rows)):
            buffer.append(row)
            if len(buffer) == 2:
                yield buffer.pop(random.randrange(2))
        yield from buffer


def streamed(setup, base, batches, **settings):
    trainer = resuming.build(setup, base, **{"max_steps": 8, "save_steps": 1, **settings})
    trainer.train_dataset = Rows(batches * models.ROWS)
    return trainer


def resume_a_stream(setup, base, batches, accumulation, steps):
    def run(resume=None, **settings):
        return outcome(streamed(setup, base, batches, gradient_accumulation_steps=accumulation, **settings), resume)

    unbroken = run(save_strategy="no")
    hfsavefix.apply()
    assert run() == unbroken
    for step in steps:
        assert run(f"run/checkpoint-{step}", output_dir=f"from-{step}") == unbroken, step
    # A resumed run's own checkpoints are as good.
    assert run(f"from-{steps[0]}/checkpoint-{steps[0] + 1}", save_strategy="no") == unbroken
    assert run("run/checkpoint-8", save_strategy="no") == unbroken
    hfsavefix.revert()
    assert run("run/checkpoint-4", save_strategy="no")[2] != unbroken[2]


@pytest.mark.parametrize(
    ("setup", "batches", "accumulation", "steps"),
    [(SINGLE, 3, 1, [3, 2, 4, 7]), (SINGLE, 5, 2, [4, 5]), (DDP, 3, 1, [4])],
    ids=["single", "accumulated", "ddp"],
)
def test_a_stream_resumes_in_any_pass(lab, setup, batches, accumulation, steps):
    lab.run(resume_a_stream, setup, batches=batches, accumulation=accumulation, steps=steps)


def resume_a_later_epoch(setup, base, settings):
    def run(resume=None, **more):
        return outcome(resuming.build(setup, base, save_steps=1, **settings, **more), resume)

    hfsavefix.apply()
    unbroken = run()
    assert run("run/checkpoint-4", save_strategy="no") == unbroken
    assert run("run/checkpoint-3", output_dir="again") == unbroken  # the end of an epoch
    assert run("again/checkpoint-5", save_strategy="no") == unbroken
    hfsavefix.revert()
    assert run("run/checkpoint-4", save_strategy="no") != unbroken


def test_an_order_that_the_global_generator_drew_is_drawn_again(lab):
    if version("accelerate") < (0, 29):  # several ranks always shuffle so
        setup, settings = DDP, {}
    elif hasattr(transformers.TrainingArguments, "train_sampling_strategy"):
        setup, settings = DDP, {"train_sampling_strategy": "group_by_length"}
    else:
        setup, settings = SINGLE, {"group_by_length": True}
    lab.run(resume_a_later_epoch, setup, settings=settings)


def start_again(setup, base):
    def build(**settings):
        return resuming.build(setup, base, **{"max_steps": 4, "lr_scheduler_type": "constant", **settings})

    hfsavefix.apply()
    longer, finished = outcome(build(max_steps=5, save_strategy="no")), outcome(build())
    idle = {"output_dir": "idle", "save_strategy": "epoch", "eval_strategy": "epoch"}
    for settings in ({}, {"ignore_data_skip": True}, {"max_steps": -1, "num_train_epochs": 1.3}):
        trainer = build(**idle, **settings)
        assert outcome(trainer, "run/checkpoint-4") == finished
        assert not list(Path("idle").glob("checkpoint-*")) and "eval_loss" not in str(trainer.state.log_history)
    assert outcome(build(max_steps=5, save_strategy="no"), "run/checkpoint-4") == longer

    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "output_dir": "best"}
    best.update(metric_for_best_model="loss", greater_is_better=True)
    first = outcome(build(**best))
    assert first[2] != finished[2]
    hfsavefix.apply(save_at_end=True)
    assert outcome(build(**best), True) == first
    assert Path("best/model.safetensors").is_file()
    hfsavefix.revert()
    assert outcome(build(save_strategy="no"), "run/checkpoint-4")[0] == 5


def test_a_finished_run_trains_no_step(lab):
    lab.run(start_again, SINGLE)


def terminate_within_a_step(setup, base):
    def terminated(folder):
        trainer = resuming.build(setup, base, enable_jit_checkpoint=True, save_strategy="no", output_dir=folder)
        (manager,) = (c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
        manager.kill_wait = 0

        def terminate(*_):
            if trainer.state.global_step == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                while not manager.is_checkpoint_requested:
                    time.sleep(0.001)

        trainer.model.register_forward_pre_hook(terminate)
        trainer.train()
        (checkpoint,) = Path(folder).glob("checkpoint-*")
        return checkpoint.name, outcome(resuming.build(setup, base, save_strategy="no"), str(checkpoint))

    unbroken = outcome(resuming.build(setup, base, save_strategy="no"))
    assert terminated("stock")[1] != unbroken
    hfsavefix.apply()
    assert terminated("run") == ("checkpoint-2", unbroken)


@pytest.mark.skipif(TRANSFORMERS < (5,), reason="needs transformers 5")
def test_one_process_checkpoints_at_the_end_of_a_step_after_sigterm(lab):
    lab.run(terminate_within_a_step, SINGLE)


def log_arrays(setup, base):
    values = {
        "scalar": np.float32(0.5),
        "array": np.arange(2),
        "tensor": torch.ones((), requires_grad=True) * 2,
        "nested": {np.int64(1): (torch.ones(1, 2, dtype=torch.bfloat16), np.bool_(True))},
    }

    def build():
        trainer = resuming.build(setup, base, max_steps=4)
        trainer.add_callback(scripts.AtStep(1, lambda: trainer.log(dict(values))))
        return trainer

    with pytest.raises((TypeError, RuntimeError), match=r"JSON serializable|deepcopy"):
        build().train()
    hfsavefix.apply()
    trainer = build()
    unbroken = outcome(trainer)
    trainer.save_state()
    assert all(trainer.state.log_history[0][name] is value for name, value in values.items())
    for folder in ("run", "run/checkpoint-2"):
        logged = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"][0]
        assert [logged[name] for name in values] == [0.5, [0, 1], 2.0, {"1": [[[1.0, 1.0]], True]}]
    assert outcome(build(), "run/checkpoint-2") == unbroken


def test_logged_arrays_and_tensors_are_written_as_plain_json(lab):
    lab.run(log_arrays, SINGLE)


def resume_near_the_end(setup, base):
    """An epoch has four batches, so two steps. That is more than releases which round down would count."""
    hfsavefix.apply()
    settings = {"max_steps": -1, "num_train_epochs": 3, "gradient_accumulation_steps": 3, "save_steps": 1}
    runs = [moves.build(setup, base, save_strategy="steps", **settings) for _ in range(2)]
    watchers = [moves.Watcher(trainer, None) for trainer in runs]
    runs[0].train()
    runs[1].train("run/checkpoint-5")
    return [watcher.rows[5] for watcher in watchers]


@pytest.mark.skipif(TRANSFORMERS < (4, 52), reason="an epoch has no short last step")
def test_the_last_epoch_has_its_own_order_if_accumulation_does_not_divide_it(lab):
    unbroken, resumed = lab.run(resume_near_the_end, SINGLE).results[0]
    assert resumed == unbroken
