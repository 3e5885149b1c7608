"""A save changes nothing, and sharded checkpoints stay what they were."""

import copy
import dataclasses
import random
import sys
from pathlib import Path

import numpy
import pytest
import torch
from support import CHECKPOINTS, EVERY_BACKEND, FULL, GATHER, SHARDED, TRANSFORMERS, named, tensors, trained

import hfsavefix
from hfsavefix.selftest import models, scripts, training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 3}
# On a CPU, stock does not restore these backends' optimizer state exactly.
WITH_SGD = ("fsdp1",) if TRANSFORMERS >= (5,) else ("fsdp1", "fsdp2")


def observe(trainer):
    state = trainer.accelerator.state
    return {
        "parameters": [(name, id(parameter)) for name, parameter in trainer.model.named_parameters()],
        "modules": [(name, id(module), type(module)) for name, module in trainer.model_wrapped.named_modules()],
        "trainer": {name: id(value) for name, value in vars(trainer).items()},
        "config": trainer.model.config.to_dict(),
        "fsdp": repr(getattr(state, "fsdp_plugin", None)),
        "deepspeed": trainer.is_deepspeed_enabled and copy.deepcopy(state.deepspeed_plugin.deepspeed_config),
        "random": (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
    }


def train(setup, base, fixed, resume=None):
    trainer_saves = fixed and hfsavefix.apply(dtype="bfloat16")
    trainer = training.build(setup, base, **({} if setup.backend in WITH_SGD else ADAM), **CHECKPOINTS)

    def save():
        before = observe(trainer)
        trainer.save_model("middle")
        assert observe(trainer) == before

    if trainer_saves:
        trainer.add_callback(scripts.AtStep(1, save))
    trainer.train(resume)
    return scripts.losses(trainer), trainer.evaluate()["eval_loss"]


MORE = {
    "fsdp1-full": Setup("fsdp1", fsdp=FULL),
    "fsdp1-lora": Setup("fsdp1", tuning="lora"),
    "fsdp2-full": Setup("fsdp2", fsdp=FULL),
    "zero3-flag-on": Setup("zero3", zero={**GATHER, "stage3_param_persistence_threshold": 100}),
    "zero3-lora": Setup("zero3", tuning="lora"),
}


@pytest.mark.parametrize("setup", [*EVERY_BACKEND, *named({}, MORE)])
def test_losses_equal_stocks_and_checkpoints_resume_on_stock(lab, setup):
    stock = lab.run(train, setup, fixed=False).results[0]
    (lab.folder / "run").rename(lab.folder / "stock")
    assert lab.run(train, setup, fixed=True).results[0] == stock
    assert {tensor.dtype for tensor in tensors(lab.folder / "middle").values()} == {torch.bfloat16}
    if setup.backend in WITH_SGD:
        for path in lab.folder.glob("*/checkpoint-1/optimizer.bin"):  # FSDP cannot load SGD's empty state
            path.unlink()
    resumed = lab.run(train, setup, fixed=False, resume="run/checkpoint-1").results[0]
    assert resumed == lab.run(train, setup, fixed=False, resume="stock/checkpoint-1").results[0]
    if setup.tuning == "full":
        assert resumed[1] == pytest.approx(stock[1], abs=1e-5)


def checkpoints(setup, base, **overrides):
    hfsavefix.apply()
    training.record_logits(trained(setup, base, **CHECKPOINTS, save_total_limit=1, **overrides), setup)


@pytest.mark.parametrize("setup", SHARDED)
def test_checkpoints_stay_sharded_carry_their_config_and_rotate(lab, setup):
    lab.run(checkpoints, setup)
    (checkpoint,) = (lab.folder / "run").iterdir()
    assert checkpoint.name == "checkpoint-2"
    assert (checkpoint / "config.json").exists()
    assert not list(checkpoint.glob("*.safetensors")) and not list(checkpoint.glob("_*"))


@pytest.mark.parametrize("setup", SHARDED)
def test_checkpoints_hold_the_whole_adapter(lab, setup):
    setup = dataclasses.replace(setup, tuning="lora-head")
    lab.run(checkpoints, setup)
    lab.assert_right(setup, "run/checkpoint-2")


@pytest.mark.parametrize(
    "setup", named({"zero3": Setup("zero3")}, {"fsdp1": Setup("fsdp1", fsdp={"state_dict_type": "LOCAL_STATE_DICT"})})
)
def test_save_only_model_checkpoints_hold_the_model(lab, setup):
    lab.run(checkpoints, setup, save_only_model=True)
    lab.assert_right(setup, "run/checkpoint-2")


def save_at_odd_moments(setup, base):
    hfsavefix.apply()
    trainer = training.build(setup, base)
    trainer.save_model("before")
    trainer.add_callback(scripts.AtStep(1, lambda: trainer.save_model("middle")))
    trainer.train()
    trainer.evaluate()
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.parametrize("setup", [*SHARDED, *named({}, {"zero3-init": Setup("zero3", zero_init=True)})])
def test_saves_before_during_and_after_training(lab, setup):
    lab.run(save_at_odd_moments, setup)
    torch.testing.assert_close(tensors(lab.folder / "before"), tensors(lab.base(setup)), atol=0, rtol=0)
    torch.testing.assert_close(tensors(lab.folder / "middle"), tensors(lab.reference(setup, steps=1)))
    lab.assert_right(setup)


@pytest.mark.parametrize("setup", SHARDED)
def test_load_best_then_save(lab, setup):
    lab.run(scripts.run, setup, script="load_best_and_save", fixed=True)
    lab.assert_loads_as_live(setup)


@pytest.mark.parametrize("model", ["qwen3-moe", "mixtral", "llava", "neox"])
def test_load_best_with_renamed_tensors(lab, model):
    setup = Setup("single", ranks=1, model=model)
    lab.run(scripts.run, setup, script="load_best_and_save", fixed=True)
    lab.assert_loads_as_live(setup)


def resume(setup, base, fixed, checkpoint=None):
    if fixed:
        hfsavefix.apply()
    trainer = training.build(setup, base, **CHECKPOINTS)
    trainer.train(checkpoint)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.parametrize("model", ["mixtral", "llava"])
def test_resume_with_renamed_tensors(lab, model):
    setup = Setup("single", ranks=1, model=model)
    lab.run(resume, setup, fixed=False)
    if TRANSFORMERS >= (5,):
        lab.run(resume, setup, fixed=False, checkpoint="run/checkpoint-1")
        with pytest.raises(AssertionError, match="not close"):
            lab.assert_right(setup)
    lab.run(resume, setup, fixed=True, checkpoint="run/checkpoint-1")
    lab.assert_right(setup)


def count_calls_in_a_step(setup, base):
    hfsavefix.apply()
    trainer, calls = training.build(setup, base, max_steps=3, rows=3 * models.ROWS), []  # all in one epoch
    ours = tuple(str(path) for path in Path(hfsavefix.__file__).parent.iterdir() if path.name != "selftest")

    modules = set()

    def watch(frame, event, function):
        if event == "call":
            calls.append((frame.f_back.f_code.co_filename, frame.f_code.co_filename))
        elif event == "c_call" and frame.f_code.co_filename.startswith(ours):
            modules.add(getattr(function, "__module__", None) or type(function.__self__).__module__)

    trainer.add_callback(scripts.AtStep(2, lambda: sys.setprofile(watch)))
    trainer.add_callback(scripts.AtStep(3, lambda: sys.setprofile(None)))
    trainer.train()
    modules |= {
        Path(called).stem for caller, called in calls if caller.startswith(ours) and not called.startswith(ours)
    }
    return len(calls), sum(called.startswith(ours) for _, called in calls), sorted(modules)


def test_in_a_training_step_our_code_only_passes_the_events_on(lab):
    calls, ours, reached = lab.run(count_calls_in_a_step, Setup("fsdp1")).results[0]
    assert calls > 1000 and ours < 60
    assert set(reached) <= {"trainer_callback", "builtins", "contextlib", "_contextvars"}  # no torch, and no store
