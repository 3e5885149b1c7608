"""Runs with and without hfsavefix take turns in one folder, and other code keeps its files there."""

import contextlib
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from checkpoints.test_checkpoints import first_step, steps_in
from support import SINGLE, assert_same_tensors, read_json, refusal, snapshot, warnings_in
from support.histories import digest_of
from support.loops import Loop

import hfsavefix
from hfsavefix.checkpoints import record as records
from hfsavefix.formats.checkpoints import MARKER, RECORD, STATE
from hfsavefix.offline import resumability
from hfsavefix.selftest import models, resuming, scripts
from hfsavefix.storage import aside

pytestmark = [pytest.mark.slow, pytest.mark.stacks("4.39")]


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
    assert set(names) < set(os.listdir(folder)) and not (folder / aside.NAME).exists()
    # Trainer would load these in place of an adapter.
    (folder / RECORD).unlink()
    train(setup, base, True, max_steps=2, model=models.load(base, "lora"))
    assert sorted(os.listdir(folder / aside.NAME)) == ["model.safetensors", "pytorch_model.bin"]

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
    for name in ("random_states_0.pkl", "optimizer.bin"):
        os.unlink(f"run/checkpoints/checkpoint_4/{name}")
        if name == "optimizer.bin":
            with pytest.raises(FileNotFoundError):
                loop.accelerator.load_state()
            loop.accelerator._optimizers = []
        loop.step = 0
        loop.accelerator.load_state()
        assert loop.step == 4


def test_load_state_takes_a_renamed_checkpoint_and_needs_no_file_that_stock_does_not(lab):
    assert "is missing random_states_0.pkl" in warnings_in(lab.run(load_other_checkpoints, SINGLE).logs[0])[0]


def run(setup, base, fixed, resume=None, before_saving=None, **settings):
    """Trains with a plain Trainer. Returns the step that it began with, and a digest of the weights."""
    hfsavefix.apply() if fixed else hfsavefix.revert()
    trainer = resuming.build(setup, base, **settings)
    trainer.compute_metrics = lambda _: {"score": -trainer.state.global_step}
    if before_saving:
        trainer.add_callback(scripts.AtStep(2, before_saving))
    return first_step(trainer, resume), digest_of(trainer.model)


def resumes_as_on_stock(setup, base, resume=True, **settings):
    """Returns the step from which both go on."""
    ours, stocks = (run(setup, base, fixed, resume, save_strategy="no", **settings) for fixed in (True, False))
    assert ours == stocks
    return ours[0]


def write_before_trainer(setup, base):
    folder = Path("run/checkpoint-2")
    names = ("pytorch_model.bin", "ema/adapter_model.bin")

    def write():
        (folder / "ema").mkdir(parents=True, exist_ok=True)
        for name in names:
            torch.save({"average": torch.rand(1)}, folder / name)
        written.update({name: digest for name, digest in snapshot(folder).items() if name in names})

    for seed, (fixed, is_torn) in enumerate([(False, False), (True, False), (True, False), (True, True)]):
        if is_torn:
            (folder / RECORD).unlink()
            (folder / MARKER).touch()
        written = {}
        run(setup, base, fixed, before_saving=write, max_steps=2, seed=seed)
        assert written.items() < snapshot(folder).items() and not (folder / aside.NAME).exists()


def test_what_a_callback_writes_before_trainer_stays_when_the_script_is_run_again(lab):
    lab.run(write_before_trainer, SINGLE)


def strip_the_last(setup, base):
    for fixed in (True, False):
        shutil.rmtree("run", ignore_errors=True)
        run(setup, base, fixed, max_steps=4)
        os.unlink("run/checkpoint-4/rng_state.pth")
        assert resumes_as_on_stock(setup, base) == 4

        os.unlink("run/checkpoint-4/optimizer.pt")
        message = refusal(lambda: run(setup, base, True, True))
        assert "pass resume_from_checkpoint='run/checkpoint-4'" in message and message.endswith(": checkpoint-2.")
        last = transformers.trainer_utils.get_last_checkpoint("run")
        assert last == "run/checkpoint-4" and resumes_as_on_stock(setup, base, last, learning_rate=0.05) == 4


def test_true_raises_without_the_optimizer_but_its_path_and_a_lost_rng_state_resume_as_on_stock(lab):
    log = lab.run(strip_the_last, SINGLE).logs[0]
    assert log.count("checkpoint-4 is missing rng_state.pth, so the run may go on differently") == 2


def copy_a_checkpoint_in(setup, base):
    run(setup, base, True, output_dir="other", seed=1)
    run(setup, base, True, max_steps=2)
    run(setup, base, True, True, max_steps=4)  # so the earlier try has the higher `start`
    shutil.copytree("other/checkpoint-6", "run/checkpoint-6")
    assert resumes_as_on_stock(setup, base, seed=1, max_steps=7) == 6 == resumability.of(Path("run")).step

    run(setup, base, False, True, seed=1, max_steps=8)
    assert steps_in("run") == [2, 4, 6, 8] and resumes_as_on_stock(setup, base, seed=1, max_steps=9) == 8


def test_a_copied_checkpoint_and_one_that_stock_has_added_win_by_their_step(lab):
    assert not warnings_in(lab.run(copy_a_checkpoint_in, SINGLE).logs[0])


def name_in_their_own_way(setup, base):
    def prefixed(model):
        return {f"mine.{name}": tensor.clone() for name, tensor in model.state_dict().items()}

    def plain(state):
        return {name.removeprefix("mine."): tensor for name, tensor in state.items()}

    def save(trainer, folder, file):
        os.makedirs(folder, exist_ok=True)
        safetensors.torch.save_file(prefixed(trainer.model), Path(folder, file), {"format": "pt"})

    class OwnFile(transformers.Trainer):
        def save_model(self, output_dir=None, **_):
            save(self, output_dir, "mine.safetensors")

        def _load_from_checkpoint(self, folder, model=None):
            self.model.load_state_dict(plain(safetensors.torch.load_file(Path(folder, "mine.safetensors"))))

    def with_own_names(by_a_hook, *args, **kwargs):
        trainer = transformers.Trainer(*args, **kwargs)
        trainer._save = lambda folder, state_dict=None: save(trainer, folder, "model.safetensors")
        model, load = trainer.model, trainer.model.load_state_dict
        if by_a_hook:
            model._register_load_state_dict_pre_hook(lambda state, *_: state.update(plain(state)))
        else:
            model.load_state_dict = lambda state, *rest: load(plain(state), *rest)
        return trainer

    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    for way in (OwnFile, partial(with_own_names, False), partial(with_own_names, True)):
        results = []
        for fixed in (False, True):
            shutil.rmtree("run", ignore_errors=True)
            first = run(setup, base, fixed, max_steps=4, trainer_class=way, metric_for_best_model="score", **best)
            results.append([first, run(setup, base, fixed, True, trainer_class=way)])
        assert results[0] == results[1]


def test_overrides_resume_and_load_the_best_as_on_stock(lab):
    lab.run(name_in_their_own_way, SINGLE)


# With the fields of earlier releases, from a run that went on from a checkpoint of stock's.
OLD_RUN = {"began_unrecorded": True, "earlier_model": "", "earlier_runs": [], "id": "b71e04c2d95a3f80", "named": ""}
OLD_RUN |= {"start": 1, "unrecorded_up_to": 2}
OLD_RECORD = """{"accumulation": 1, "backend": "single", "batch_size": 12, "disks": {}, "ended_at": 0,
"files": {"model.safetensors": 37640, "optimizer.pt": 88203, "rng_state.pth": 14455, "scheduler.pt": 1465,
"trainer_state.json": 1397}, "finite": true, "format_version": 1, "global_batch": 12, "nonces": ["5d0c9a41e7b2f368"],
"optimizer": "AdamW", "parameters": [], "ranks": 1, "spare_files": ["config.json", "hfsavefix.json"], "step": 4}"""
OLD_MARKER = {"nonces": ["0b6f51cee4109a7d"], "kept": [], "last": "trainer_state.json", "tails": {}, "finite": True}
NOTICE = "This checkpoint is being written, or its run died. Do not resume from it.\n"  # all that release 0.2 wrote


def read_older_records(setup, base):
    run(setup, base, False, max_steps=4)
    last = Path("run/checkpoint-4")
    record = {**json.loads(OLD_RECORD), "run": OLD_RUN, "tails": records.tails(last, ["optimizer.pt", STATE])}
    for content in (record, {"files": record["files"]}):
        (last / RECORD).write_text(json.dumps(content))
        assert records.read(last).files == record["files"] and resumes_as_on_stock(setup, base) == 4

    (last / RECORD).write_text(json.dumps({**read_json(last / RECORD), "format_version": 2}))
    assert "has format version 2" in refusal(lambda: run(setup, base, True, True))
    assert "has format version 2" in refusal(lambda: transformers.trainer_utils.get_last_checkpoint("run"))
    assert "has format version 2" in resumability.of(Path("run")).remarks[Path("run")]

    (last / RECORD).unlink()
    (last / STATE).unlink()
    for content in (NOTICE, NOTICE + json.dumps({"run": OLD_RUN, **OLD_MARKER})):
        (last / MARKER).write_text(content)
        assert run(setup, base, True, True, save_strategy="no")[0] == 2


def test_older_records_and_markers_are_read_and_a_later_version_raises(lab):
    lab.run(read_older_records, SINGLE)
