"""Runs with and without hfsavefix take turns in one folder, and other code keeps its files there."""

import contextlib
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from checkpoints.test_checkpoints import first_step
from support import SINGLE, assert_same_tensors, refusal
from support.histories import digest_of
from support.loops import Loop

import hfsavefix
from hfsavefix.formats.checkpoints import MARKER
from hfsavefix.selftest import resuming
from hfsavefix.storage import stale

pytestmark = pytest.mark.slow


class Shuffling(transformers.Trainer):
    dies_at = None

    def _get_train_sampler(self, *_):
        return torch.utils.data.SubsetRandomSampler(range(resuming.ROWS))

    def _save_rng_state(self, folder):
        if self.state.global_step == self.dies_at:
            raise KeyboardInterrupt
        super()._save_rng_state(folder)


def train(setup, base, fixed, resume=None, dies_at=None, **settings):
    hfsavefix.apply() if fixed else hfsavefix.revert()
    trainer = resuming.build(setup, base, trainer_class=Shuffling, **settings)
    trainer.dies_at = dies_at
    with contextlib.suppress(KeyboardInterrupt):
        return first_step(trainer, resume), digest_of(trainer.model)


def take_turns(setup, base):
    for number, deaths in enumerate([[None], [4], [None, 4]]):
        folder = {"output_dir": f"run-{number}"}
        for dies_at in deaths:
            train(setup, base, True, dies_at=dies_at, max_steps=4, seed=1, **folder)
        train(setup, base, False, max_steps=4, seed=2, **folder)
        assert Path(f"run-{number}/checkpoint-4", MARKER).exists() == (deaths[-1] == 4)
        resumed = {"seed": 2, "save_strategy": "no", **folder}
        on_stock = train(setup, base, False, True, **resumed)
        assert train(setup, base, True, True, **resumed) == on_stock and on_stock[0] == 4


def test_what_stock_has_written_over_our_checkpoint_resumes_as_on_stock(lab):
    lab.run(take_turns, SINGLE)


def keep_files_with_upstreams_names(setup, base):
    train(setup, base, False, max_steps=2)
    folder, names = Path("run/checkpoint-2"), ("pytorch_model.bin", "custom_checkpoint_0.pkl", "adapter_model.bin")
    for name in names:
        torch.save({"mine": torch.ones(1)}, folder / name)
    train(setup, base, True, max_steps=2)
    assert set(names[:2]) < set(os.listdir(folder)) and os.listdir(folder / stale.ASIDE) == [names[2]]

    hfsavefix.revert()
    loop = Loop(setup, base)
    loop.accelerator.project_configuration.automatic_checkpoint_naming = False
    loop.accelerator.save_state("state")
    hfsavefix.apply()
    torch.save({"mine": 1}, "state/scheduler.bin")
    loop.accelerator.save_state("state")
    assert torch.load("state/scheduler.bin", weights_only=True) == {"mine": 1}


def test_no_file_is_deleted_for_its_name(lab):
    lab.run(keep_files_with_upstreams_names, SINGLE)


def convert_the_weights(setup, base):
    train(setup, base, True, max_steps=4)
    weights = Path("run/checkpoint-4/model.safetensors")
    torch.save(safetensors.torch.load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    assert train(setup, base, True, True, save_strategy="no")[0] == 4


def test_weights_in_the_other_format_resume(lab):
    lab.run(convert_the_weights, SINGLE)


def fail_in_a_hook(setup, base):
    hfsavefix.apply()
    loop, fails = Loop(setup, base), []

    def hook(models, weights, folder):
        assert fails != ["before"]
        Path(folder, "note.txt").write_text("step" * loop.step)
        assert not fails

    accelerator = loop.accelerator
    accelerator.project_configuration.automatic_checkpoint_naming = False
    accelerator.register_save_state_pre_hook(hook)
    accelerator.register_load_state_pre_hook(lambda models, folder: Path(folder, "note.txt").read_text())
    accelerator.save_state("state")
    accelerator.save_model(loop.model, "first")
    for fails[:] in (["before"], ["after"]):
        loop.train(1, every=9)
        with pytest.raises(AssertionError):
            accelerator.save_state("state")
        if fails == ["before"]:
            accelerator.load_state("state")
            accelerator.save_model(loop.model, "loaded")
    assert "did not end" in refusal(lambda: accelerator.load_state("state"))


def test_a_hook_that_fails_leaves_the_earlier_write_unless_it_has_changed_it(lab):
    lab.run(fail_in_a_hook, SINGLE)
    assert_same_tensors(lab.folder / "loaded", lab.folder / "first")


def load_other_checkpoints(setup, base):
    hfsavefix.apply()
    loop = Loop(setup, base)
    loop.train(4)
    os.rename("run/checkpoints/checkpoint_4", "run/checkpoints/step_40")
    loop.accelerator.load_state()
    assert loop.step == 4
    os.rename("run/checkpoints/step_40", "run/checkpoints/checkpoint_4")
    os.unlink("run/checkpoints/checkpoint_4/optimizer.bin")
    for optimizers, step in ((loop.accelerator._optimizers, 2), ([], 4)):
        loop.accelerator._optimizers = optimizers
        loop.accelerator.load_state()
        assert loop.step == step


def test_load_state_takes_a_renamed_checkpoint_and_needs_no_optimizer_that_it_does_not_load(lab):
    lab.run(load_other_checkpoints, SINGLE)
