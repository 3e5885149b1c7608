"""`auto_resume`: the same script goes on where it was stopped."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import SINGLE, TRANSFORMERS, moves, named, preemption, refusal
from support.preemption import STEPS, assert_is_the_unbroken_model, script

import hfsavefix
from hfsavefix.selftest import scripts
from hfsavefix.selftest.setups import Setup

DDP = Setup("ddp")
ALL_STEPS = list(range(1, STEPS + 1))
# The highest loss, the first step's, counts as best. So each later evaluation tries the patience.
EARLY = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
EARLY.update({"metric_for_best_model": "loss", "greater_is_better": True})


def steps_in(lab):
    return sorted(int(path.name.partition("-")[2]) for path in lab.folder.glob("run/checkpoint-*"))


@pytest.mark.parametrize("setup", named({"ddp": DDP}, {name: Setup(name) for name in ("fsdp1", "fsdp2", "zero3")}))
@pytest.mark.stacks("4.39", cases=["ddp"])
def test_a_signal_on_one_rank_ends_all_with_a_checkpoint_and_the_same_script_goes_on(lab, setup):
    settings = {"save_strategy": "no"}
    first = lab.start(script, setup, events=[[3, "term", 1]], **settings)
    assert first.codes == [128 + signal.SIGTERM] * 2, first.logs[0]
    assert steps_in(lab) == [3]
    assert not (lab.folder / "run/model.safetensors").exists()
    assert lab.start(script, setup, events=[[4, "usr1", 0]], **settings).codes == [128 + signal.SIGUSR1] * 2
    assert lab.run(script, setup, **settings).results == [[5, 6, 7, 8]] * 2
    assert_is_the_unbroken_model(lab, setup, "run")

    (lab.folder / "run/model.safetensors").unlink()
    assert lab.run(script, setup, **settings).results == [[]] * 2
    assert_is_the_unbroken_model(lab, setup, "run")


@pytest.mark.slow
@pytest.mark.stacks("xla-5.27")
def test_a_signal_under_xla_fsdp(lab):
    """Stock cannot train there, so the unbroken run has hfsavefix too."""
    setup = Setup("xla-fsdp")
    lab.run(script, setup, output_dir="unbroken")
    expected = moves.logits_in(lab.folder)
    assert lab.start(script, setup, events=[[3, "term", 1]]).codes == [143] * 2
    assert lab.run(script, setup).results == [[4, 5, 6, 7, 8]] * 2
    assert (moves.logits_in(lab.folder) - expected).abs().max() <= 1e-5


@pytest.mark.slow
def test_stock_raises_on_the_first_start_and_dies_of_the_signal(lab):
    first = lab.start(script, SINGLE, auto_resume=False, resume=True)
    assert "No valid checkpoint" in first.logs[0] or "No such file" in first.logs[0]
    assert lab.start(script, SINGLE, auto_resume=False, events=[[2, "term", 0]]).codes == [-signal.SIGTERM]
    assert steps_in(lab) == []


@pytest.mark.slow
def test_a_run_that_died_in_its_first_checkpoint_starts_afresh_and_a_damaged_one_does_not(lab):
    (lab.folder / "run/checkpoint-2").mkdir(parents=True)
    (lab.folder / "run/checkpoint-2/checkpoint-is-incomplete.txt").touch()
    assert lab.start(script, SINGLE, resume=True, events=[[3, "kill", 0]]).codes == [-signal.SIGKILL]
    (lab.folder / "run/checkpoint-2/trainer_state.json").unlink()
    assert "checkpoint-2, which is missing trainer_state.json" in lab.start(script, SINGLE).logs[0]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["elsewhere", "run"])
@pytest.mark.stacks("4.39")
def test_a_named_checkpoint_holds_until_the_run_has_its_own(lab, where):
    lab.run(script, SINGLE, auto_resume=False)
    if where == "elsewhere":
        (lab.folder / "run").rename(lab.folder / where)
    given = {"resume": f"{where}/checkpoint-2"}
    assert lab.start(script, SINGLE, events=[[4, "kill", 0]], **given).codes == [-signal.SIGKILL]
    assert lab.start(script, SINGLE, events=[[3, "term", 0]], **given).codes == [143]
    assert lab.run(script, SINGLE, **given).results == [[4, 5, 6, 7, 8]]
    assert_is_the_unbroken_model(lab, SINGLE, "run")


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.stacks("4.39")
def test_a_run_that_early_stopping_has_ended_stays_ended(lab, limit):
    settings = {**EARLY, "patience": 2, "save_total_limit": limit}
    assert lab.run(script, SINGLE, **settings).results == [[1, 2, 3]]
    best = moves.logits_in(lab.folder)
    assert lab.run(script, SINGLE, **settings).results == [[]]
    assert moves.logits_in(lab.folder).equal(best)


@pytest.mark.slow
@pytest.mark.skipif(TRANSFORMERS < (4, 41), reason="Trainer does not save the count")
@pytest.mark.stacks("4.39")
def test_early_stopping_keeps_its_count_over_a_signal(lab):
    assert lab.start(script, SINGLE, events=[[3, "term", 0]], patience=3, **EARLY).codes == [143]
    assert lab.run(script, SINGLE, patience=3, **EARLY).results == [[4]]


@pytest.mark.slow
def test_a_finished_run_keeps_its_last_checkpoint_and_is_finished_until_it_gets_more_steps(lab):
    settings = {**EARLY, "save_total_limit": 1}
    assert lab.run(script, SINGLE, **settings).results == [ALL_STEPS]
    assert steps_in(lab) == [1, 8]
    assert lab.run(script, SINGLE, **settings).results == [[]]
    assert lab.run(script, SINGLE, **settings, max_steps=9).results[0][-1] == 9


@pytest.mark.slow
def test_a_stop_for_a_time_limit_is_not_the_end(lab):
    assert lab.run(script, SINGLE, events=[[3, "stop", 0]]).results == [[1, 2, 3]]
    assert lab.run(script, SINGLE).results == [[4, 5, 6, 7, 8]]


@pytest.mark.slow
def test_a_signal_in_an_epochs_last_step_waits_for_its_evaluation(lab):
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    assert lab.start(script, SINGLE, events=[[4, "term", 0]], **by_epoch).codes == [143]
    state = json.loads((lab.folder / "run/checkpoint-4/trainer_state.json").read_text())
    assert "eval_loss" in state["log_history"][-1]


@pytest.mark.slow
@pytest.mark.stacks("4.39")
def test_a_signal_that_also_reaches_the_loaders_workers(lab):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    stopped = lab.start(script, SINGLE, events=[[2, "term_the_group", 0]], **workers)
    assert stopped.codes == [143], stopped.logs[0]
    assert lab.run(script, SINGLE, **workers).results == [ALL_STEPS[2:]]


def with_a_handler(setup, base, is_late):
    def handler(*_):
        Path("handled").touch()
        sys.exit(0)

    hfsavefix.apply(auto_resume=True)
    trainer = moves.build(setup, base)
    install = lambda: signal.signal(signal.SIGTERM, handler)  # noqa: E731
    trainer.add_callback(scripts.AtStep(1, install)) if is_late else install()
    trainer.add_callback(preemption.Events(setup, [[3, "term", 0]]))
    try:
        trainer.train()
    finally:
        trainer.save_model("final")


@pytest.mark.slow
@pytest.mark.parametrize("is_late", [False, True])
def test_the_scripts_handler_runs_and_its_finally_saves_nothing(lab, is_late):
    assert lab.start(with_a_handler, SINGLE, is_late=is_late).codes == [143]
    assert (lab.folder / "handled").exists()
    assert steps_in(lab) == [3]
    assert not (lab.folder / "final").exists()


def twice(setup, base):
    hfsavefix.apply(auto_resume=True)
    first = moves.build(setup, base)
    first.train()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    moves.build(setup, base, output_dir="other").train()
    only_weights = moves.build(setup, base, output_dir="third", save_only_model=True)
    return [refusal(each.train) for each in (moves.build(setup, base), first, only_weights)]


def test_a_second_trainer_on_the_same_folder_raises(lab):
    second, again, only_weights = lab.run(twice, SINGLE).results[0]
    assert "an output_dir of its own" in second
    assert again == second
    assert "save_only_model=False" in only_weights


UNEDITED = """
import os, signal, sys, transformers
import hfsavefix
from hfsavefix.selftest import scripts, setups, training
hfsavefix.apply(max_shard_size="20KB")
trainer = training.build(setups.Setup("single", ranks=1), sys.argv[1], max_steps=4)
trainer.add_callback(scripts.AtStep(2, lambda: os.kill(os.getpid(), signal.SIGTERM)))
trainer.train()
trainer.save_model()
print(os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"])
"""


@pytest.mark.slow
def test_the_command_line_even_if_the_script_calls_apply_itself(lab):
    (lab.folder / "train.py").write_text(UNEDITED)
    options = ["--auto-resume", "--mirror", "mirror"]
    command = [sys.executable, "-m", "hfsavefix", "run", *options, "train.py", str(lab.base(SINGLE))]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "USE_TORCH_XLA": "0"}
    for code in (143, 0):
        shutil.rmtree(lab.folder / "run", ignore_errors=True)
        done = subprocess.run(command, cwd=lab.folder, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == code, done.stderr
    assert done.stdout.split()[-1] == "3600"
    assert hfsavefix.check(lab.folder / "mirror", deep=True).ok


@pytest.mark.parametrize("options", [{"auto_resume": "yes"}, {"mirror": ""}, {"mirror": Path("s3://bucket/run")}])
@pytest.mark.stacks("4.39")
def test_wrong_options_are_named_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        hfsavefix.apply(**options)


INTERRUPTED = {
    "a kill after an epoch": ({"eval_strategy": "epoch", "save_steps": 4}, [[5, "kill", 0]]),
    "eval_on_start": ({**EARLY, "eval_on_start": True, "patience": 4}, [[2, "term", 0]]),
    "an evaluation without a checkpoint": ({**EARLY, "eval_steps": 2, "save_steps": 4}, [[2, "term", 0]]),
}


@pytest.mark.slow
@pytest.mark.skipif(TRANSFORMERS < (4, 42), reason="needs eval_on_start")
@pytest.mark.parametrize(("settings", "events"), INTERRUPTED.values(), ids=INTERRUPTED)
def test_an_interruption_changes_neither_the_evaluations_nor_the_best_model(lab, settings, events):
    def outcome():
        last = json.loads((lab.folder / f"run/checkpoint-{steps_in(lab)[-1]}/trainer_state.json").read_text())
        evaluated = [line["step"] for line in last["log_history"] if "eval_loss" in line]
        return evaluated, last["best_model_checkpoint"], moves.logits_in(lab.folder).tolist()

    lab.run(script, SINGLE, **settings)
    unbroken = outcome()
    shutil.rmtree(lab.folder / "run")
    assert lab.start(script, SINGLE, events=events, **settings).codes != [0]
    lab.run(script, SINGLE, **settings)
    assert outcome() == unbroken


@pytest.mark.slow
def test_a_script_that_stops_by_itself_just_as_a_signal_comes_goes_on_to_its_save(lab):
    assert lab.run(script, SINGLE, events=[[4, "term", 0], [4, "stop_after_the_epoch", 0]]).results == [[1, 2, 3, 4]]
    assert (lab.folder / "run/model.safetensors").exists()
