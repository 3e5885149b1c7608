"""`auto_resume` goes on only with the experiment that a checkpoint is of, and leaves a finished one as it is."""

import importlib.util
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from support import SINGLE, assert_same_tensors, moves, read_json, refusal, snapshot
from support.preemption import RECORD, STEPS, error_in, script, wipe

import hfsavefix
from hfsavefix.selftest import models, scripts, training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
BEST = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
BEST.update({"metric_for_best_model": "loss", "greater_is_better": True})  # so the first step's is the best


def start_other_experiments(setup, base, mirror):
    from hfsavefix.training import auto_resume

    def with_fewer_rows():
        trainer = moves.build(setup, base)
        trainer.train_dataset = trainer.train_dataset[:-12]
        return trainer

    def with_its_own_optimizer():
        trainer = moves.build(setup, base)
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.01)
        return trainer

    others = {
        "learning_rate was 0.01, and is 0.02 now": lambda: moves.build(setup, base, learning_rate=0.02),
        "seed was 42, and is 1 now.": lambda: moves.build(setup, base, seed=1),
        "schedule was linear, and is cosine now": lambda: moves.build(setup, base, lr_scheduler_type="cosine"),
        "optimizer was adamw, and is sgd now": lambda: moves.build(setup, base, optim="sgd"),
        "optimizer was adamw, and is SGD now": with_its_own_optimizer,
        "rows was 48, and is 36 now": with_fewer_rows,
        "and is another-base now": lambda: moves.build(setup, "another-base"),
        "and is checkpoint-2 now": lambda: moves.build(setup, "other/checkpoint-2"),
        "adapter was no LoRA, and is LoRA of rank": lambda: moves.build(setup, base, model=models.load(base, "lora")),
        "and is LlamaModel now": lambda: moves.build(setup, base, model=transformers.AutoModel.from_pretrained(base)),
    }
    shutil.copytree(base, "another-base", dirs_exist_ok=True)
    shutil.copytree(base, "other/checkpoint-2", dirs_exist_ok=True)
    hfsavefix.apply(auto_resume=True, mirror=mirror)
    for expected, build in others.items():
        auto_resume._users.clear()  # each stands for a process of its own
        assert expected in refusal(build().train)


@pytest.mark.stacks("4.39")
def test_another_experiment_is_refused_in_the_same_folder_and_in_the_same_mirror(lab):
    lab.run(script, SINGLE, mirror="mirror")
    before = snapshot(lab.folder / "run"), snapshot(lab.folder / "mirror")
    lab.run(start_other_experiments, SINGLE, mirror=None)
    assert snapshot(lab.folder / "run") == before[0]
    wipe(lab)
    lab.run(start_other_experiments, SINGLE, mirror="mirror")
    assert snapshot(lab.folder / "mirror") == before[1] and not snapshot(lab.folder / "run")


def from_another_place(setup, base, loaded, **settings):
    return script(setup, loaded or shutil.copytree(base, Path("cache", Path(base).name)), **settings)


def test_more_steps_other_ranks_and_the_runs_own_weights_are_the_same_experiment(lab):
    assert lab.start(script, Setup("fsdp2"), events=[[2, "term", 0]]).codes == [143] * 2
    fused = {"optim": "adamw_torch_fused", "max_steps": 4}
    assert lab.run(from_another_place, SINGLE, loaded=None, **fused).results == [[3, 4]]
    assert lab.run(from_another_place, SINGLE, loaded="run/checkpoint-4", max_steps=5).results == [[5]]
    assert read_json(lab.folder / "run/checkpoint-5" / RECORD)["experiment"]["base"] == Path(lab.base(SINGLE)).name
    assert lab.run(script, SINGLE, auto_resume=False, resume=True, learning_rate=0.02, max_steps=6).results == [[6]]
    assert lab.run(script, SINGLE, learning_rate=0.02).results == [[7, 8]]


def with_results(setup, base, **settings):
    hfsavefix.apply(auto_resume=True, mirror="mirror")
    trainer = moves.build(setup, base, save_strategy="steps", **settings)
    trainer.save_metrics("train", trainer.train().metrics)
    trainer.save_state()
    trainer.save_model()


@pytest.mark.stacks("4.39", "4.57")
def test_a_finished_run_keeps_its_model_and_its_figures(lab):
    def figures():
        return read_json(lab.folder / "run/train_results.json"), read_json(lab.folder / "run/trainer_state.json")

    lab.run(with_results, SINGLE, **BEST)
    first, (results, state) = shutil.copytree(lab.folder / "run", lab.folder / "first"), figures()
    for disk in ("nothing", "run"):
        wipe(lab, disk)
        lab.run(with_results, SINGLE, **BEST)
        assert_same_tensors(first, lab.folder / "run")
        assert_same_tensors(first, lab.folder / "mirror")
        assert figures()[0] == results and figures()[1]["log_history"][-1] == state["log_history"][-1]


def test_a_finished_run_of_which_release_0_3_kept_only_the_best_is_not_saved_over(lab):
    lab.run(script, SINGLE, **BEST)
    shutil.rmtree(lab.folder / f"run/checkpoint-{STEPS}")
    record = lab.folder / "run/checkpoint-1" / RECORD
    record.write_text(json.dumps({**read_json(record), "ended_at": STEPS}))
    assert "only its checkpoint of step 1 is left" in error_in(lab.start(script, SINGLE, **BEST))


def two_phases(setup, base, names):
    hfsavefix.apply(auto_resume=True, mirror="mirror")
    for name in names:
        trainer = moves.build(setup, base, output_dir=name.replace("~", os.getcwd()), max_steps=2)
        steps = []
        trainer.add_callback(scripts.AtStep(1, lambda steps=steps: steps.append(2)))
        trainer.train()
        trainer.save_model()
    return bool(steps)


def test_a_finished_run_is_not_adopted_by_a_folder_of_another_name(lab):
    lab.run(two_phases, SINGLE, names=["~/first/run"])
    before = snapshot(lab.folder / "mirror")
    assert lab.run(two_phases, SINGLE, names=["second"]).results == [True]
    assert (
        snapshot(lab.folder / "mirror").items() > before.items()
        and (lab.folder / "mirror/second" / "config.json").exists()
    )
    assert "has finished in" in error_in(lab.start(two_phases, SINGLE, names=["~/third/run"]))
    wipe(lab, "first")  # so this is another machine
    assert lab.run(two_phases, SINGLE, names=["~/third/run"]).results == [False]


def test_folds_that_start_one_by_one_each_get_their_own_place(lab):
    for names in (["pre", "fold1/model"], ["fold2/model"]):
        assert lab.run(two_phases, SINGLE, names=names).results == [True]
    assert len(list(lab.folder.glob("mirror/**/checkpoint-2"))) == 3


def test_a_folder_of_any_name_goes_on_with_a_run_whose_train_has_not_returned(lab):
    settings = {"mirror": "mirror", "max_steps": 2}
    assert lab.start(script, SINGLE, output_dir="monday", events=[[2, "term", 0]], **settings).codes == [143]
    assert lab.run(script, SINGLE, output_dir="tuesday", **settings).results == [[]]


def on_the_first_phases_model(setup, base, signalled_at):
    hfsavefix.apply(auto_resume=True)
    if Path("first/final").exists():
        model = models.load("first/final", "full")
    else:
        first = moves.build(setup, base, output_dir="first", max_steps=1)
        first.train()
        first.save_model("first/final")
        model = first.model
    second = moves.build(setup, base, model=model, max_steps=3)
    second.add_callback(scripts.AtStep(signalled_at, lambda: os.kill(os.getpid(), signal.SIGTERM)))
    return second.train().global_step


def test_a_model_that_the_process_had_trained_may_be_loaded_at_the_next_start(lab):
    assert lab.start(on_the_first_phases_model, SINGLE, signalled_at=1).codes == [143]
    assert lab.run(on_the_first_phases_model, SINGLE, signalled_at=None).results == [3]


def grpo(setup, base, output_dir, signalled_at=None):
    import datasets
    import trl

    hfsavefix.apply(auto_resume=True)
    settings = {"max_steps": 6, "per_device_train_batch_size": 2, "num_generations": 2, "steps_per_generation": 3}
    args = training.arguments(
        setup, trl.GRPOConfig, **settings, output_dir=output_dir, max_completion_length=4, bf16=False
    )
    trainer = trl.GRPOTrainer(
        model=models.load(base, "full"),
        args=args,
        reward_funcs=lambda completions, **_: [float(sum(map(ord, text)) % 7) for text in completions],
        train_dataset=datasets.Dataset.from_dict({"prompt": [f"w{n} w{n + 1}" for n in range(3, 27)]}),
        processing_class=models.tokenizer(),
    )
    trainer.add_callback(scripts.AtStep(signalled_at, lambda: os.kill(os.getpid(), signal.SIGTERM)))
    trainer.train()
    trainer.save_model()


@pytest.mark.skipif(importlib.util.find_spec("trl") is None, reason="trl is not installed")
def test_grpo_stops_at_the_end_of_its_generation_cycle(lab):
    lab.run(grpo, SINGLE, output_dir="unbroken")
    assert lab.start(grpo, SINGLE, output_dir="run", signalled_at=1).codes == [143]
    assert [path.name for path in lab.folder.glob("run/checkpoint-*")] == ["checkpoint-3"]
    lab.run(grpo, SINGLE, output_dir="run")
    assert_same_tensors(lab.folder / "unbroken", lab.folder / "run")
