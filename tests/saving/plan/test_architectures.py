"""Whatever the architecture and the tuning, what is saved, merged or recovered answers as the live model does.

For a long search (HFSAVEFIX_ARCHITECTURES=100:200 takes a range of seeds):

    HFSAVEFIX_ARCHITECTURES=100 pytest -m slow -rfP tests/saving/plan/test_architectures.py > architectures.log
    grep -E '^(verdict|passed over):' architectures.log | sort
"""

import os
from pathlib import Path

import pytest
import torch
import transformers
from support import TRANSFORMERS, architectures, seeds, tensors
from support.architectures import FAMILIES, TOLERANCE, TUNINGS, answer, draw

import hfsavefix

# Changing the generator changes what these seeds mean.
FIXED_SEEDS = [0, 6, 12, 15, 18, 30, 45, 62]


def tune_and_save(seed):
    """In a process of its own. Returns the class, the case, the verdicts of saves that raised, and `check`'s."""
    (candidates, *recipe), root = draw(seed), Path.cwd()
    for family, name in candidates:
        (root / name).mkdir()
        os.chdir(root / name)
        transformers.set_seed(seed)
        try:
            model, inputs, case = architectures.tuned(family, name, *recipe)
            break
        except Exception as error:
            print(f"passed over: seed {seed}, {family} {name}: {error!r:.200}")
    else:
        raise AssertionError("stock can tune none")
    torch.save({"inputs": inputs, "output": answer(model, inputs)}, "live.pt")

    hfsavefix.apply()
    args = transformers.TrainingArguments("run", report_to=[], use_cpu=True)
    saves = {"saved": lambda folder: transformers.Trainer(model, args).save_model(folder)}
    if recipe[1] == "full":
        saves["recovered"] = lambda folder: hfsavefix.recover("saved", folder)
    else:
        saves["merged-live"] = lambda folder: hfsavefix.save(model, folder, merge_lora=True)
        saves["merged-offline"] = lambda folder: hfsavefix.recover("saved", folder, merge_lora=True)
    verdicts, problems = {}, {}
    for folder, save in saves.items():
        try:
            save(folder)
        except Exception as error:
            refused = isinstance(error, hfsavefix.SaveError) and folder.startswith("merged")
            verdicts[folder] = f"{'refused' if refused else 'FAULT'}: {error!r}"
        else:
            report = hfsavefix.check(folder)
            problems[folder] = "" if report.ok else f"; FAULT: check says {report.problems}"
    if recipe[1] in ("lora", "modules_to_save") and "saved" in problems:
        added = {name for name in tensors("saved").keys() - tensors("adapter").keys() if "running_" not in name}
        problems["saved"] += f"; FAULT: adds {added}" * any("num_batches" not in name for name in added)
    return name, case, verdicts, problems


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds("HFSAVEFIX_ARCHITECTURES", FIXED_SEEDS))
def test_a_drawn_architecture(launcher, tmp_path, seed):
    run = launcher.call(f"{__name__}:tune_and_save", tmp_path, seed=seed).checked()
    print(*(line for line in run.logs[0].splitlines() if line.startswith("passed over")), sep="\n")
    name, case, verdicts, problems = run.results[0]
    if seed in FIXED_SEEDS:  # a fault of the generator would pass over most
        assert run.logs[0].count("passed over") <= (0 if TRANSFORMERS[:2] == (5, 27) else 3)
    job = {"name": name, "folders": list(problems)}
    # `call` would import hfsavefix.
    reloaded = launcher._run(architectures.__file__, job, tmp_path / name, 1, False, 120).checked()
    for folder, distance in reloaded.results[0].items():
        if isinstance(distance, str):
            verdicts[folder] = f"FAULT: does not load or run: {distance}"
        else:
            verdicts[folder] = "right" if distance <= TOLERANCE else f"FAULT: other outputs, by {distance:.2g}"
        verdicts[folder] += problems[folder]
    lines = [f"verdict: seed {seed}, {case}, {folder}: {verdict}" for folder, verdict in verdicts.items()]
    print(*lines, sep="\n")
    if faults := [line.partition(" ")[2] for line in lines if "FAULT" in line]:
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.mark.skipif(TRANSFORMERS[:2] != (5, 27), reason="other releases have other architectures")
def test_the_fixed_seeds_cover_the_families_and_tunings():
    draws = [draw(seed) for seed in FIXED_SEEDS]
    assert {candidates[0][0] for candidates, *_ in draws} == {*FAMILIES, "experts"}
    assert {tuning for _, _, tuning, _ in draws} == TUNINGS.keys()
