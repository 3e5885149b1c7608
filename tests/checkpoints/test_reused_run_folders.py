"""A run keeps a good checkpoint and takes the right one, whatever its folder has been through."""

import json
import logging
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from checkpoints.test_checkpoints import first_step, steps_in
from support import SINGLE, assert_same_tensors, named, read_json, refusal, snapshot, warnings_in

import hfsavefix
from hfsavefix.formats.checkpoints import MARKER, PREVIOUS, RECORD
from hfsavefix.selftest import models, resuming, scripts
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "metric_for_best_model": "score"}


def train(setup, base, resume=None, at=(), **settings):
    """`at` has steps, each with what is then done to the Trainer. Returns that, and the step that it began with."""
    hfsavefix.apply()
    trainer = resuming.build(setup, base, **settings)
    trainer.compute_metrics = lambda _: {"score": -trainer.state.global_step}
    for step, action in at:
        trainer.add_callback(scripts.AtStep(step, lambda action=action: action(trainer)))
    return trainer, first_step(trainer, resume)


def resumes_at(setup, base, resume=True, **settings):
    return train(setup, base, resume, **{"max_steps": 12, "save_strategy": "no", **settings})[1]


def recovered(**options):
    return hfsavefix.recover("run", "recovered", overwrite=True, **options).parent.name


def die_in_the_second_write(setup, base):
    class Dying(transformers.Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            super()._save_checkpoint(*args, **kwargs)
            if self.state.global_step == 4:
                self._save_rng_state = lambda _: (
                    self.accelerator.wait_for_everyone(),
                    os.kill(os.getpid(), signal.SIGKILL),
                )
                super()._save_checkpoint(*args, **kwargs)

    train(setup, base, trainer_class=Dying, save_total_limit=1)


def run_to_the_end(setup, base, resume=None, output_dir="run"):
    trainer, began = train(setup, base, resume, output_dir=output_dir, save_total_limit=1)
    return began, scripts.losses(trainer)


@pytest.mark.parametrize("setup", named({"single": SINGLE, "fsdp2": Setup("fsdp2"), "zero3": Setup("zero3")}))
@pytest.mark.stacks("4.39", cases=["single"])
def test_a_kill_in_the_second_write_of_a_step_leaves_the_first(lab, setup):
    _, losses = lab.run(run_to_the_end, setup, output_dir="through").results[0]
    assert -signal.SIGKILL in lab.start(die_in_the_second_write, setup).codes
    assert steps_in(lab.folder / "run") == [4] and (lab.folder / "run/checkpoint-4" / PREVIOUS).is_dir()
    before = snapshot(lab.folder / "run")
    assert hfsavefix.check(lab.folder / "run").resumable
    hfsavefix.recover(lab.folder / "run", lab.folder / "recovered")
    assert snapshot(lab.folder / "run") == before and hfsavefix.check(lab.folder / "recovered").ok
    assert lab.run(run_to_the_end, setup, resume=True).results[0] == [4, losses]


def restore_from_copies(setup, base):
    class Synced(transformers.Trainer):
        def _save_rng_state(self, folder):
            shutil.copytree("run", "copy", dirs_exist_ok=True)
            super()._save_rng_state(folder)

    train(setup, base, trainer_class=Synced)
    shutil.copytree("run", "copy", dirs_exist_ok=True)
    assert Path("copy/checkpoint-6", MARKER).exists() and resumes_at(setup, base, output_dir="copy") == 6

    def without(*names):
        shutil.rmtree("copy")
        shutil.copytree("run", "copy")
        for name in names:
            Path("copy", name).unlink()
        return {"output_dir": "copy"}

    for lost in (["optimizer.pt", "scheduler.pt"], ["model.safetensors"], ["trainer_state.json"]):
        without(*(f"checkpoint-6/{name}" for name in lost))
        assert f"is missing {', '.join(lost)}." in refusal(lambda: resumes_at(setup, base, output_dir="copy"))
        assert transformers.trainer_utils.get_last_checkpoint("copy") == "copy/checkpoint-6"
    assert resumes_at(setup, base, "copy/checkpoint-6", **without("checkpoint-6/scheduler.pt")) == 6

    # What people edit by hand still resumes.
    without()
    state, scheduler = Path("copy/checkpoint-6/trainer_state.json"), "copy/checkpoint-6/scheduler.pt"
    state.write_text(json.dumps(read_json(state)))
    torch.save({**torch.load(scheduler, weights_only=True), "note": "x" * 500}, scheduler)
    assert resumes_at(setup, base, output_dir="copy") == 6
    for damaged in ("", "{}"):
        Path("copy/checkpoint-6", RECORD).write_text(damaged)
        assert resumes_at(setup, base, output_dir="copy") == 6


@pytest.mark.stacks("4.39")
def test_copies_that_kept_a_marker_or_dropped_files(lab):
    log = lab.run(restore_from_copies, SINGLE).logs[0]
    assert "checkpoint-6 is missing the state of the optimizer or of the schedule" in log


def keep_the_users_files(setup, base):
    class Own(transformers.Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            folder = Path(f"run/checkpoint-{self.state.global_step}")
            for _ in range(2):
                folder.mkdir(parents=True, exist_ok=True)
                for name in ("optimizer_1.pt", "optimizer.bin"):
                    torch.save({}, folder / name)
                super()._save_checkpoint(*args, **kwargs)

    train(setup, base, trainer_class=Own, max_steps=2)
    assert {"optimizer_1.pt", "optimizer.bin"} <= set(os.listdir("run/checkpoint-2"))

    # A milestone that a subclass keeps out of rotation, and whose optimizer was removed.
    for name in ("optimizer.pt", "optimizer.bin"):
        Path("run/checkpoint-2", name).unlink()
    hfsavefix.revert()
    owner = (
        transformers.Trainer if hasattr(transformers.Trainer, "_sorted_checkpoints") else transformers.trainer_utils
    )
    name = "_sorted_checkpoints" if owner is transformers.Trainer else "sort_checkpoints"
    stock = getattr(owner, name)
    setattr(owner, name, lambda *a, **k: [each for each in stock(*a, **k) if not each.endswith("checkpoint-2")])
    train(setup, base, "run/checkpoint-2", max_steps=8, save_total_limit=1)
    return steps_in("run")


@pytest.mark.stacks("4.39")
def test_what_is_not_ours_stays(lab):
    assert lab.run(keep_the_users_files, SINGLE).results[0] == [2, 8]


def die_on_the_way_to_a_checkpoint(setup, base):
    class NoCollective(transformers.Trainer):
        def store_flos(self):
            pass

        def _save_checkpoint(self, *args, **kwargs):
            if self.state.global_step == 4 and dist.get_rank() == 1:
                time.sleep(1)
                for pid in pids:
                    os.kill(pid, signal.SIGKILL)
            super()._save_checkpoint(*args, **kwargs)

    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    train(setup, base, trainer_class=NoCollective, save_total_limit=1, logging_strategy="no")


@pytest.mark.stacks("4.39")
def test_rotation_waits_for_a_late_rank(lab):
    assert lab.start(die_on_the_way_to_a_checkpoint, Setup("ddp")).codes == [-signal.SIGKILL] * 2
    assert steps_in(lab.folder / "run") == [2]


def diverge(setup, base):
    def spoil(trainer):
        *_, last = trainer.model.parameters()
        if trainer.args.process_index == setup.ranks - 1:
            getattr(last, "ds_tensor", getattr(last, "_local_tensor", last)).data.fill_(float("nan"))

    trainer, _ = train(setup, base, at=[(3, spoil)], max_steps=8, save_total_limit=1)
    trainer.save_model()
    return steps_in("run")


@pytest.mark.parametrize("setup", named({"single": SINGLE, "zero3": Setup("zero3")}))
@pytest.mark.stacks("4.39", cases=["single"])
def test_the_last_checkpoint_without_nan_is_spared_and_recovered(lab, setup):
    assert lab.run(diverge, setup).results[0] == [2, 8]
    assert "checkpoint-2" in hfsavefix.recover(lab.folder / "run", lab.folder / "recovered").parts
    resumed = lab.run(resumes_at, setup, max_steps=9)
    assert resumed.results[0] == 8 and "checkpoint-8 holds NaN" in warnings_in(resumed.logs[0])[0]


def mask_a_weight(setup, base):
    def mask(trainer):
        trainer.model.model.embed_tokens.weight.data[0, 0] = float("-inf")

    train(setup, base, at=[(4, mask)], max_steps=4, save_total_limit=1)
    return steps_in("run"), recovered()


@pytest.mark.stacks("4.39")
def test_an_infinite_weight_is_no_divergence(lab):
    assert lab.run(mask_a_weight, SINGLE).results[0] == [[4], "checkpoint-4"]


def diverge_and_die_after_the_last_write(setup, base):
    write = transformers.TrainerState.save_to_json

    def write_and_die(state, path):
        write(state, path)
        if state.global_step == 4:
            os.kill(os.getpid(), signal.SIGKILL)

    transformers.TrainerState.save_to_json = write_and_die
    train(setup, base, at=[(3, lambda trainer: next(trainer.model.parameters()).data.fill_(float("nan")))])


@pytest.mark.stacks("4.39")
def test_recover_passes_over_a_diverged_checkpoint_though_it_never_got_its_record(lab):
    assert lab.start(diverge_and_die_after_the_last_write, SINGLE).codes == [-signal.SIGKILL]
    assert (lab.folder / "run/checkpoint-4/trainer_state.json").exists()
    assert not (lab.folder / "run/checkpoint-4" / RECORD).exists()
    assert "checkpoint-2" in hfsavefix.recover(lab.folder / "run", lab.folder / "recovered").parts


def run_twice_in_one_folder(setup, base, older_is_ours):
    older = resuming.build(setup, base, max_steps=10, save_steps=10)
    hfsavefix.apply() if older_is_ours else None
    older.train()
    if older_is_ours:  # stock's records no step, so `recover` would ask which of the two is meant
        older.save_model()
    train(setup, base, max_steps=4, save_total_limit=1, output_dir="run", seed=1)
    assert 4 in steps_in("run")
    older.args.save_total_limit = None
    older._save_checkpoint(older.model, None, *[None] * (transformers.__version__ < "4.46"))
    train(setup, base, max_steps=4, seed=2)
    assert steps_in("run") == [2, 4, 10] and resumes_at(setup, base) == 4 and recovered() == "checkpoint-4"
    assert transformers.trainer_utils.get_last_checkpoint("run") == "run/checkpoint-4"

    train(setup, base, model=models.load(base, "lora"), max_steps=2)
    assert "model.safetensors" not in os.listdir("run/checkpoint-2")
    assert resumes_at(setup, base, model=models.load(base, "lora")) == 2


@pytest.mark.parametrize("older_is_ours", [True, False])
@pytest.mark.stacks("4.39")
def test_the_newer_run_is_taken(lab, older_is_ours):
    log = lab.run(run_twice_in_one_folder, SINGLE, older_is_ours=older_is_ours).logs[0]
    assert "resuming from run/checkpoint-4, step 4. Without hfsavefix, run/checkpoint-10 would be taken" in log


def move_a_run_with_a_best_checkpoint(setup, base):
    settings = {**BEST, "save_total_limit": 1}
    train(setup, base, max_steps=4, output_dir="before", **{**settings, "save_total_limit": 2})
    shutil.copytree("before", "gone")
    # As on stock, the recorded path holds for as long as it exists.
    copied, _ = train(setup, base, True, output_dir="gone", max_steps=4, **BEST)
    assert copied.state.best_model_checkpoint == "before/checkpoint-2"
    shutil.rmtree("gone/checkpoint-2")
    shutil.move("before", "run")
    assert "is gone" in refusal(lambda: hfsavefix.recover("gone", "none", best=True))
    assert recovered(best=True) == "checkpoint-2" and recovered() == "checkpoint-4"
    train(setup, base, True, **settings)[0].save_model("saved")
    assert_same_tensors("saved", "run/checkpoint-2")
    train(setup, base, True, output_dir="gone", **settings)


@pytest.mark.stacks("4.39")
def test_the_best_checkpoint_is_found_by_its_name(lab):
    (warning,) = warnings_in(lab.run(move_a_run_with_a_best_checkpoint, SINGLE).logs[0])[-1:]
    assert "checkpoint-2, is gone" in warning


def log_a_resume(setup, base):
    logging.getLogger("hfsavefix").setLevel(logging.INFO)
    train(setup, base, max_steps=2)
    return resumes_at(setup, base, max_steps=3)


@pytest.mark.parametrize("setup", named({"fsdp1": Setup("fsdp1"), "zero2": Setup("zero2")}))
@pytest.mark.stacks("4.39")
def test_the_record_and_the_line_of_a_resume(lab, setup):
    run = lab.run(log_a_resume, setup)
    assert "\n".join(run.logs).count("resuming from run/checkpoint-2, step 2") == 1
    record = read_json(lab.folder / "run/checkpoint-2" / RECORD)
    facts = [record[key] for key in ("format_version", "step", "backend", "ranks", "batch_size", "finite")]
    assert facts == [1, 2, setup.backend, 2, models.ROWS // 2, True]
    assert sorted(name for group in record["parameters"] for name in group) == sorted(
        models.create("llama").state_dict()
    )
    assert {"rng_state_1.pth", "trainer_state.json"} <= record["files"].keys()
    assert all(
        (lab.folder / "run/checkpoint-2" / name).stat().st_size == size for name, size in record["files"].items()
    )
