"""One-process programs with a life: checkpoints, resumes, what a person does to the folder, and what follows a save.
Where stock is right we differ only by the documented departures, and where it is wrong we are right or raise.

For a long search, with a count of the verdicts:

    HFSAVEFIX_PROGRAMS=1000:2000 pytest -m slow -rfP -n 2 \
        tests/programs/test_random_one_process_programs.py -k drawn > lives.log
    grep ^verdict: lives.log | sort | uniq -c
"""

import contextlib
import copy
import shutil

import pytest
import safetensors.torch
import torch
from support import TRANSFORMERS, Lab, python_path, seeds, snapshot
from support.one_process_programs import MODELS, TUNINGS, Life, draw
from support.one_process_verdicts import LOST_FILE, Bench, judge, wrongs_in_saves, wrongs_in_training

from hfsavefix.selftest.launcher import Launcher

pytestmark = pytest.mark.xdist_group("warm launcher")

# Changing the generator changes what these seeds mean.
RIGHT_ON_STOCK = {
    25: "LoRA on an 8-bit LLaVA, with load-best, run again afresh",
    41: "a second LoRA after a merge",
    42: "an unhashable Trainer, resized embeddings on 4 bits, and an adapter converted to .bin",
    48: "a resume with another global batch",
    93: "a checkpoint without its optimizer, resumed by its path",
    103: "a callback that writes into the checkpoint first, in a second run; the Trainer is pickled",
    107: "`True` for a checkpoint without its optimizer; the Trainer is deep-copied during train()",
    135: "the config is saved again, and `True` for a checkpoint without its scheduler",
    143: "a plain module under LoRA, whose Trainer is deep-copied",
    148: "a run after a longer one; the script's own pytorch_model.bin; pickled functions",
    252: "trainer_state.json is corrected for another batch",
    253: "save_model writes its own format, with load-best; the Trainer is pickled during train()",
    291: "overrides of _save and load_state_dict that rename, in a folder that is moved",
    1263: "an overridden save_pretrained, which no probe may call; converted shards are written over",
}
WRONG_ON_STOCK = {
    39: "experts that saving renames, resumed without the RNG state",
    113: "unfrozen norms on a 4-bit GPT-NeoX, a larger TrainerState, and another try's checkpoint",
    155: "a checkpoint whose tensors have other names",
    284: "a head that saving renames, resumed; then shards over one file",
    1017: "an adapter on 8 bits whose tensors have other names",
    1114: "LoRA on a 4-bit BERT whose base has no pooler",
}
FIXED_SEEDS = sorted([*RIGHT_ON_STOCK, *WRONG_ON_STOCK])


@pytest.fixture(scope="session")
def warm_launcher():
    """A life takes five processes or more, so they must have nothing left to import."""
    env = {
        "PYTHONPATH": python_path(),
        "TORCH_COMPILE_DISABLE": "1",  # bitsandbytes would compile its kernels in each process
    }
    preload = ["peft.tuners.lora.bnb", "hfsavefix.selftest.harness", "support.one_process_warm_up"]
    with contextlib.closing(Launcher(env=env, preload=preload)) as launcher:
        yield launcher


@pytest.fixture
def lab(warm_launcher, workspace, tmp_path):
    return Lab(warm_launcher, workspace, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds("HFSAVEFIX_PROGRAMS", FIXED_SEEDS))
@pytest.mark.stacks("4.39")
def test_a_drawn_life(lab, seed):
    life = draw(seed)
    print(f"seed {seed}: {life}")
    if life.unavailable():
        pytest.skip(life.unavailable())
    bench = Bench(lab, life)
    stock, ours = bench.run("stock"), bench.run("shim")
    stock_wrongs = [*wrongs_in_training(life, stock).values()]
    print(f"on stock: {'; '.join(stock_wrongs) or 'trains rightly'}")
    if seed in FIXED_SEEDS and TRANSFORMERS[:2] == (5, 27):  # an oracle that always blames stock compares nothing
        assert bool(stock_wrongs or wrongs_in_saves(bench, stock)) == (seed in WRONG_ON_STOCK)
    verdict, faults = judge(bench, stock, ours)
    print(f"verdict: {'FAULT' if faults else verdict}")
    if faults:
        complaints = [f"fault of seed {seed}: {fault}" for fault in faults]
        pytest.fail("\n".join([*complaints, ours.processes[-1].log[-2000:]]), pytrace=False)


def test_the_fixed_seeds_cover_the_models_and_tunings():
    lives = [draw(seed) for seed in FIXED_SEEDS]
    assert {life.model for life in lives} == MODELS.keys()
    assert {life.tuning for life in lives} == TUNINGS.keys()


def copy_of(outcome, root, **changes):
    """The same outcome in another folder, with changes to the last start's report."""
    twin = copy.deepcopy(outcome)
    twin.root = shutil.copytree(outcome.root, root)
    twin.processes[-1].report.update(changes)
    return twin


def add_tensor(path, name):
    weights = safetensors.torch.load(path.read_bytes())
    path.write_bytes(safetensors.torch.save({**weights, name: torch.ones(2)}, {"format": "pt"}))


def move_aside(path):
    (path.parent / "_replaced-hfsavefix").mkdir()
    path.rename(path.parent / "_replaced-hfsavefix" / path.name)


@pytest.mark.slow
def test_the_judge_sees_damage(lab):
    life = Life(tuning="lora", own_files=True, killed=True, meddling="strips optimizer.pt", second="True")
    bench = Bench(lab, life)
    stock = bench.run("stock")
    assert judge(bench, stock, stock) == ("same", [])
    adapter, last = "adapter_model.safetensors", "checkpoint-3"
    damages = {
        "lora_A.weight has other values": lambda run: shutil.copy(run / "checkpoint-1" / adapter, run),
        "norm.weight is extra": lambda run: add_tensor(run / adapter, "base_model.model.model.norm.weight"),
        "pytorch_model.bin is missing": lambda run: (run / "pytorch_model.bin").unlink(),
        "pytorch_model.bin is moved aside": lambda run: move_aside(run / "pytorch_model.bin"),
        "adapter_config.json differs": lambda run: (run / "adapter_config.json").write_text("{}"),
        "scheduler.pt differs": lambda run: shutil.copy(run / "checkpoint-2/scheduler.pt", run / last),
        "optimizer.pt differs": lambda run: shutil.copy(run / "checkpoint-1/optimizer.pt", run / last),
        "notes.txt has mode 600": lambda run: (run / "notes.txt").chmod(0o600),
        "stray is extra": lambda run: (run / "stray").touch(),
        "is left behind": lambda run: (run / "_stage-hfsavefix").mkdir(),
    }
    for number, (symptom, damage) in enumerate(damages.items()):
        ours = copy_of(stock, lab.folder / f"damage-{number}")
        damage(ours.root / "run")
        assert symptom in str(judge(bench, stock, ours)[1])

    (training,) = stock.processes[-1].report["trainings"]
    refusal = {"ending": "raises SaveError", "message": "checkpoint-2", "trainings": [{"steps": {}}]}
    reports = {
        "first_step is 1": {"trainings": [{**training, "first_step": 1}]},
        "ended_with is": {"trainings": [{**training, "ended_with": "other weights"}]},
        "get_last_checkpoint gives run/checkpoint-1": {"last_checkpoints": ["run/checkpoint-1"] * 2},
        "config is 'fails'": {"seen": {}},
        "raises KeyError": {**refusal, "ending": "raises KeyError"},
        "raises SaveError": {**refusal, "trainings": [training]},  # too late for the departure
        "though the resume was refused": refusal,
    }
    for number, (symptom, changes) in enumerate(reports.items()):
        assert symptom in str(judge(bench, stock, copy_of(stock, lab.folder / f"report-{number}", **changes))[1])

    refused = copy_of(stock, lab.folder / "refused", **refusal)
    refused.processes[-1].before = snapshot(refused.root / "run")
    assert judge(bench, stock, refused) == (f"departure: {LOST_FILE}", [])
    refused.processes[0].log += "hfsavefix: warning: this is a bug in hfsavefix"
    assert "bug in hfsavefix" in str(judge(bench, stock, refused)[1])

    badly_saved = copy_of(stock, lab.folder / "badly saved")
    shutil.copy(badly_saved.root / "run/checkpoint-1" / adapter, badly_saved.root / "run")
    assert judge(bench, badly_saved, badly_saved) == ("mended", ["run loads as another model"])
