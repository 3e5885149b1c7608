"""Loops without a Trainer: accelerate's `save_state`, `load_state` and `save_model`."""

import os
import signal
from pathlib import Path

import pytest
import torch
from support import SINGLE, named, tensors
from support.histories import digest_of
from support.loops import Loop, accelerator_for

import hfsavefix
from hfsavefix.selftest import models
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow


def loop(setup, base, fixed=True, resumes=False, dies=False, project="run"):
    hfsavefix.apply() if fixed else None
    run = Loop(setup, base, project, limit=1)
    if resumes:
        run.accelerator.load_state()
    began, state_dict = run.step, run.state_dict
    run.state_dict = lambda: os.kill(os.getpid(), signal.SIGKILL) if dies and run.step == 4 else state_dict()
    run.train(6)
    return began, digest_of(run.model)


@pytest.mark.parametrize("setup", named({"single": SINGLE, "fsdp2": Setup("fsdp2"), "zero3": Setup("zero3")}))
@pytest.mark.stacks("4.39", cases=["single"])
def test_a_kill_in_save_state_leaves_the_checkpoint_before(lab, setup):
    ends = [end for _, end in lab.run(loop, setup, fixed=False, project="through").results]
    if setup == SINGLE:
        lab.start(loop, setup, fixed=False, dies=True, project="stock")
        assert os.listdir(lab.folder / "stock/checkpoints") == ["checkpoint_4"]
        assert lab.start(loop, setup, fixed=False, resumes=True, project="stock").codes == [1]

    assert -signal.SIGKILL in lab.start(loop, setup, dies=True).codes
    report = hfsavefix.check(lab.folder / "run")
    assert report.resumable and "checkpoint_2" in report.resume and "checkpoint_4 was not finished" in report.resume
    assert "checkpoint_2" in hfsavefix.recover(lab.folder / "run", lab.folder / "recovered", lab.base(setup)).parts
    assert hfsavefix.check(lab.folder / "recovered").ok
    assert lab.run(loop, setup, resumes=True).results == [[2, end] for end in ends]
    assert os.listdir(lab.folder / "run/checkpoints") == ["checkpoint_6"]


def name_checkpoints(setup, base):
    hfsavefix.apply()
    run = Loop(setup, base, limit=2)
    run.train(4)
    accelerator, project = run.accelerator, run.accelerator.project_configuration
    assert project.iteration == 5
    project.iteration = 4
    with pytest.raises(ValueError, match="already exists"):
        accelerator.save_state()
    assert sorted(os.listdir("run/checkpoints")) == ["checkpoint_2", "checkpoint_4"]

    # A script that does not set the number starts from 0 again.
    accelerator.load_state()
    project.iteration, run.step = 0, 9
    assert Path(accelerator.save_state()) == Path("run/checkpoints/checkpoint_0")
    accelerator.load_state()
    assert run.step == 9

    project.automatic_checkpoint_naming = False
    Path("mine").mkdir()
    Path("mine/config.json").touch()
    for run.step in (1, 2):
        accelerator.save_state("mine")
    run.step = 0
    accelerator.load_state("mine")
    assert run.step == 2 and Path("mine/config.json").exists()


@pytest.mark.stacks("4.39")
def test_the_names_of_checkpoints(lab):
    lab.run(name_checkpoints, SINGLE)


def save_state_on_rank_0(setup, base):
    hfsavefix.apply(timeout=5)
    run = Loop(setup, base)
    run.accelerator.project_configuration.automatic_checkpoint_naming = False
    if run.accelerator.is_main_process:
        run.accelerator.save_state("state")


def test_rank_0_may_save_an_unsharded_state_alone(lab):
    lab.run(save_state_on_rank_0, Setup("ddp"))
    assert (lab.folder / "state/optimizer.bin").exists()


def save_a_state_twice(setup, base, fixed, dies):
    hfsavefix.apply() if fixed else None
    run = Loop(setup, base)
    run.accelerator.project_configuration.automatic_checkpoint_naming = False
    for steps in (1, 2):
        run.train(steps, every=9)
        if dies and steps == 2:  # the weights are written by then
            run.optimizer.state_dict = lambda: os.kill(os.getpid(), signal.SIGKILL)
        run.accelerator.save_state("state")
        run.accelerator.wait_for_everyone()
    run.accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)  # before anything is written
    with pytest.raises(ZeroDivisionError):
        run.accelerator.save_state("state")


def load_the_state(setup, base, fixed):
    hfsavefix.apply() if fixed else None
    run = Loop(setup, base)
    run.accelerator.project_configuration.automatic_checkpoint_naming = False
    try:
        run.accelerator.load_state("state")
    except hfsavefix.SaveError as error:
        return str(error)
    return run.step


@pytest.mark.stacks("4.39")
def test_a_state_that_ddp_has_half_replaced_is_refused(lab):
    setup = Setup("ddp")
    assert -signal.SIGKILL in lab.start(save_a_state_twice, setup, fixed=True, dies=True).codes
    assert lab.run(load_the_state, setup, fixed=False).results == [1, 1]  # with the weights of step 2
    assert all("is incomplete" in each for each in lab.run(load_the_state, setup, fixed=True).results)
    for fixed in (False, True):
        lab.run(save_a_state_twice, setup, fixed=fixed, dies=False)
        assert lab.run(load_the_state, setup, fixed=True).results == [2, 2]


def save_model(setup, base):
    accelerator, model = accelerator_for(setup), models.load(base, "full")
    if setup.ranks == 1:
        model = torch.compile(model)
        accelerator.save_model(model, "stock")
    else:
        model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        with pytest.raises(ValueError, match="stage3_gather_16bit_weights_on_model_save"):
            accelerator.save_model(model, "stock")
    hfsavefix.apply()
    accelerator.save_model(model, "saved")
    accelerator.save_model(model, "bin", safe_serialization=False)


@pytest.mark.parametrize("setup", named({"compiled": SINGLE, "zero3": Setup("zero3")}))
def test_accelerates_save_model(lab, setup):
    lab.run(save_model, setup)
    if setup == SINGLE:
        assert all(name.startswith("_orig_mod.") for name in tensors(lab.folder / "stock"))
    for folder in ("saved", "bin"):
        torch.testing.assert_close(tensors(lab.folder / folder), tensors(lab.base(setup)), atol=0, rtol=0)
        assert hfsavefix.check(lab.folder / folder).ok
