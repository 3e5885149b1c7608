"""Whole programs on two ranks: where stock is right we leave the same, and where it is wrong we are right or raise.
The diffs leave the same too, and make no wrong program worse.

For a long search, with a count of the verdicts (HFSAVEFIX_PROGRAMS=100:200 takes a range of seeds, and
`--mode diffs` leaves out the shim):

    HFSAVEFIX_PROGRAMS=300 pytest -m slow -rfP -n 2 \
        tests/programs/test_random_two_rank_programs.py -k drawn > programs.log
    grep ^verdict: programs.log | sort | uniq -c
"""

import dataclasses
import shutil

import pytest
import safetensors.torch
import torch
from support import TRANSFORMERS, Lab, diffs, seeds, tensors, two_rank_verdicts
from support.two_rank_programs import BACKENDS, Program, draw
from support.two_rank_verdicts import judge, judge_diffs, picked_files, wrongs

# Changing the generator changes what these seeds mean.
RIGHT_ON_STOCK = {
    16: "a second Trainer, whose _save reads a file beside the folder",
    18: "an earlier copy of gathered tensors",
    20: "two branches of `if rank == 0`",
    24: "accelerate's idiom",
    39: "sharded checkpoints, which gain side files",
    41: "a file for each rank in a checkpoint",
    50: "sharded checkpoints of LoRA, which gain the adapter too",
    51: "files of mode 0600",
    66: "an export beside each checkpoint",
    145: "a state dict with a tensor added, under tensor parallelism",
}
WRONG_ON_STOCK = {
    32: "rank 0 alone, over an adapter",
    35: "save_pretrained over an adapter",
    38: "an export whose name holds the step",
    69: "rank 0 alone, with a sharded model",
}
FIXED_SEEDS = sorted([*RIGHT_ON_STOCK, *WRONG_ON_STOCK])


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds("HFSAVEFIX_PROGRAMS", FIXED_SEEDS))
@pytest.mark.stacks("4.39")
def test_a_drawn_program(launcher, workspace, tmp_path, request, seed):
    lab, program = Lab(launcher, workspace, tmp_path), draw(seed)
    print(f"seed {seed}: {program}")
    if program.unavailable():
        pytest.skip(program.unavailable())
    stock = two_rank_verdicts.run(lab, program, "stock", shim=False)
    stock_wrongs = wrongs(lab, program, stock)
    print(f"on stock: {'; '.join(stock_wrongs) or 'right'}")
    if seed in FIXED_SEEDS and TRANSFORMERS[:2] == (5, 27):  # an oracle that always blames stock compares nothing
        assert bool(stock_wrongs) == (seed in WRONG_ON_STOCK)

    sides = {"shim": (lab, judge)} if request.config.getoption("mode") == "shim" else {}
    if "ddp-unwrap" in diffs.FIXES:
        sides["diffs"] = request.getfixturevalue("diff_lab"), judge_diffs
    complaints = []
    for side, (its_lab, its_judge) in sides.items():
        ours = two_rank_verdicts.run(its_lab, program, side, shim=side == "shim")
        verdict, faults = its_judge(lab, program, stock, ours)
        print(f"verdict: {side}: {'FAULT' if faults else verdict}")
        complaints += [f"fault of the {side}: {fault}" for fault in faults]
        complaints += [f"--- {side}, rank {rank}\n{log[-2000:]}" for rank, log in enumerate(ours.logs) if faults]
    if complaints:
        pytest.fail("\n".join(complaints), pytrace=False)


def test_the_fixed_seeds_cover_the_backends():
    assert {draw(seed).backend for seed in FIXED_SEEDS} == BACKENDS.keys()


def nudge(path):
    weights = safetensors.torch.load(path.read_bytes())
    weights["model.norm.weight"] += 1e-7
    path.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))


def copy_of(outcome, root, ending="returns"):
    shutil.copytree(outcome.root, root)
    reports = [{**report, "ending": ending} for report in outcome.reports]
    return dataclasses.replace(outcome, root=root, reports=reports)


@pytest.mark.slow
def test_the_judge_sees_damage(lab):
    program = Program("DDP", "save_model", holds="shards", private=True)
    stock = two_rank_verdicts.run(lab, program, "stock", shim=False)
    assert judge(lab, program, stock, stock) == ("right on stock", [])
    first_step = lab.reference(program.setup, 1) / "model.safetensors"
    damages = {
        "wrong, missing or extra tensors": lambda folder: shutil.copy(first_step, folder),
        "has no weights": lambda folder: [path.unlink() for path in folder.glob("*.safetensors")],
        "has a stale adapter": lambda folder: (folder / "adapter_config.json").touch(),
        "model.safetensors differs": lambda folder: nudge(folder / "model.safetensors"),
        "config.json differs": lambda folder: (folder / "config.json").write_text("{}"),
        "tokenizer.json is missing": lambda folder: (folder / "tokenizer.json").unlink(),
        "the loader would not take it": lambda folder: (folder / "model.safetensors.index.json").unlink(),
        "stray is extra": lambda folder: (folder / "stray").touch(),
        "is left behind": lambda folder: (folder / "_stage-hfsavefix").mkdir(),
        "training_args.bin has mode 644": lambda folder: (folder / "training_args.bin").chmod(0o644),
    }
    for number, (symptom, damage) in enumerate(damages.items()):
        ours = copy_of(stock, lab.folder / str(number))
        damage(ours.root / program.folder)
        assert symptom in str(judge(lab, program, stock, ours)[1])

    hung = copy_of(stock, lab.folder / "hung", "hangs")
    raised_too_late = copy_of(stock, lab.folder / "late", "raises SaveError")
    refused = dataclasses.replace(raised_too_late, root=stock.before)
    assert judge(lab, program, hung, stock) == ("mended", [])
    assert judge(lab, program, hung, refused) == ("refused", [])
    assert "raises SaveError" in str(judge(lab, program, stock, refused)[1])
    assert "hangs" in str(judge(lab, program, hung, hung)[1])
    assert "though the save raised" in str(judge(lab, program, hung, raised_too_late)[1])


def load_and_save_again(saved, again):
    import transformers

    transformers.LlamaForCausalLM.from_pretrained(saved).save_pretrained(again)


@pytest.mark.slow
def test_the_oracle_picks_the_files_that_the_loader_does(lab):
    program = Program("DDP", "save_pretrained", max_shard_size=10_000, callers="rank 0 alone", holds="single file")
    stock = two_rank_verdicts.run(lab, program, "stock", shim=False)
    folder = stock.root / program.folder
    lab.launcher.call(f"{__name__}:load_and_save_again", lab.folder, saved=folder, again="loaded").checked()
    (picked,) = picked_files(folder, "full")
    torch.testing.assert_close(safetensors.torch.load_file(picked), tensors(lab.folder / "loaded"), atol=0, rtol=0)
    assert wrongs(lab, program, stock)  # the older file hides the new shards
