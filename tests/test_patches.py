"""The diffs in `patches/`: each applies alone, and with its series it gives the tensors that the shim gives.

A series is tested on the stack that has its release. The base releases are fetched into `.upstream/`.
"""

import contextlib
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers
from releases import CACHE, ROOT, key
from support import CHECKPOINTS, Lab, stock_symptom, tensors, trained

import patches
from hfsavefix.selftest import training
from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.scenarios import RIGHT, SCENARIOS, play
from hfsavefix.selftest.setups import Setup, version

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("patches")]
ON_NEURON = bool(version("optimum-neuron"))


def is_installed(series):
    distribution, release = series.split("/")
    digits = 3 if distribution == "optimum-neuron" else 2
    return version(distribution)[:digits] == key(release)[:digits] and (distribution == "optimum-neuron") == ON_NEURON


# Of two series for one minor release, the newer.
SERIES = list({s.split("/")[0]: s for s in sorted(patches.all_series(), key=key) if is_installed(s)}.values())
if not any(series.startswith(("transformers", "optimum")) for series in SERIES):
    SERIES = []
FIXES = {path.stem[5:] for series in SERIES for path in patches.patches_of(series)}


def tree(kind, series):
    return CACHE / f"{kind}-{os.path.basename(sys.prefix)}" / series


def launcher_on(kind):
    roots = [patches.checkout(s, tree(kind, s), patches.patches_of(s) if kind == "patched" else ()) for s in SERIES]
    return contextlib.closing(Launcher(env={"PYTHONPATH": os.pathsep.join(map(str, roots))}, preload=["pytest"]))


@pytest.fixture(scope="module")
def unpatched():
    with launcher_on("unpatched") as launcher:
        yield launcher


@pytest.fixture(scope="module")
def patched():
    with launcher_on("patched") as launcher:
        yield launcher


@pytest.mark.parametrize("series", SERIES)
def test_each_patch_applies_alone(series):
    for patch in patches.patches_of(series):
        patches.checkout(series, tree("unpatched", series), [patch])
        assert patches.git(tree("unpatched", series), "rev-list", "--count", "base..HEAD").strip() == "1"
    patches.checkout(series, tree("unpatched", series))


@pytest.mark.parametrize(
    "scenario",
    [scenario for scenario in SCENARIOS if scenario.fix in FIXES],
    ids=lambda scenario: f"{scenario.setup.backend}: {scenario.name}",
)
def test_stock_shim_and_diff(scenario, unpatched, patched, workspace, tmp_path):
    if scenario.unavailable():
        pytest.skip(scenario.unavailable())
    modes = {"stock": (unpatched, False), "shim": (unpatched, True), "diff": (patched, False), "both": (patched, True)}
    got = {mode: play(scenario, fixed, on, workspace, tmp_path / mode) for mode, (on, fixed) in modes.items()}
    assert got.pop("stock").symptom == stock_symptom(scenario)
    for outcome in got.values():
        assert outcome.symptom == RIGHT, outcome.detail
        torch.testing.assert_close(
            tensors(outcome.folder / "saved"), tensors(tmp_path / "shim/saved"), atol=1e-7, rtol=0
        )
    assert got["shim"].result["status"][scenario.fix] == "applied"
    # The diff mends stale files only, so safe-write stays on against crashes.
    assert got["both"].result["status"][scenario.fix] == ("applied" if scenario.fix == "safe-write" else "not needed")


def resume(setup, base, checkpoint=None):
    trainer = training.build(setup, base, rows=36, **CHECKPOINTS, optim="adamw_torch", learning_rate=0.01, max_steps=3)
    trainer.train(checkpoint)
    trainer.save_model("resumed" if checkpoint else "saved")


PREPARED = Setup("ddp", wrap=("prepare",), args={"remove_unused_columns": False})


@pytest.mark.parametrize(
    ("fix", "setup"), [("ddp-unwrap", PREPARED), ("xla-fsdp", Setup("xla-fsdp"))], ids=["ddp", "xla"]
)
def test_patched_checkpoints_resume(fix, setup, request, workspace, tmp_path):
    if fix not in FIXES:
        pytest.skip("no such patch for this stack")
    lab = Lab(request.getfixturevalue("patched"), workspace, tmp_path)
    lab.run(resume, setup)
    lab.run(resume, setup, checkpoint="run/checkpoint-1")
    torch.testing.assert_close(tensors(tmp_path / "resumed"), tensors(tmp_path / "saved"), atol=0, rtol=0)


def convert_with_deepspeed(setup, base):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    live = trained(setup, base, **CHECKPOINTS).model.state_dict()
    converted = get_fp32_state_dict_from_zero_checkpoint("run/checkpoint-2")
    return [name for name, tensor in live.items() if name not in converted or not torch.equal(converted[name], tensor)]


@pytest.mark.skipif("zero1-frozen" not in FIXES, reason="needs DeepSpeed 0.20")
def test_zero_to_fp32_keeps_frozen_weights(unpatched, patched, workspace, tmp_path):
    setup = Setup("zero1", tuning="frozen")
    lost = Lab(unpatched, workspace, tmp_path / "stock").run(convert_with_deepspeed, setup).results[0]
    assert lost and all(".0." in name for name in lost)
    assert Lab(patched, workspace, tmp_path / "diff").run(convert_with_deepspeed, setup).results[0] == []


def run_pytest(file):
    return int(pytest.main(["-q", "-p", "no:cacheprovider", "-c", os.devnull, "--rootdir", ".", file]))


@pytest.mark.parametrize(
    ("series", "file"),
    [
        ("transformers/5.27.1", "tests/trainer/test_trainer_save_wrapped.py"),
        ("transformers/5.27.1", "tests/utils/test_save_over_single_file.py"),
        ("accelerate/1.16.0", "tests/test_unwrap_compiled.py"),
    ],
)
def test_regression_tests_that_need_no_accelerator_fail_before_and_pass_after(series, file, request, tmp_path):
    if series not in SERIES:
        pytest.skip("another stack's series")
    for name, expected in (("patched", 0), ("unpatched", 1)):
        run = request.getfixturevalue(name).call(
            "test_patches:run_pytest", tmp_path, file=tree("patched", series) / file
        )
        assert run.checked().results[0] == expected, run.logs[0]


@pytest.mark.skipif("accelerate/1.16.0" not in SERIES, reason="once is enough")
def test_edit_export_and_rebase(tmp_path, monkeypatch):
    series = "accelerate/1.16.0"
    original = patches.patches_of(series)[0].read_text()
    subprocess.run(["cp", "-r", patches.PATCHES, tmp_path], check=True)
    monkeypatch.setattr(patches, "PATCHES", tmp_path / "patches")
    monkeypatch.setattr(patches, "CACHE", tmp_path / "cache")
    patches.edit(series)
    patches.export(series)
    assert patches.patches_of(series)[0].read_text() == original
    patches.rebase(series, "1.15.0")
    assert "_with_orig_mod" in patches.patches_of("accelerate/1.15.0")[0].read_text()


def run_reproducer(setup, code):
    """As its text launches it, but on the CPU harness."""
    if setup.backend in ("ddp", "fsdp2"):
        transformers.TrainingArguments.__post_init__ = on_the_cpu(transformers.TrainingArguments.__post_init__)
    names = {"__name__": "reproducer"}
    exec(code, names)
    names.get("main", lambda index: None)(0)


def on_the_cpu(post_init):
    def run(args):
        args.use_cpu, args.ddp_backend = True, "gloo"
        post_init(args)

    return run


@pytest.mark.parametrize(
    ("series", "fix", "backend"),
    [
        ("transformers/5.27.1", "ddp-unwrap", "ddp"),
        ("transformers/5.27.1", "fsdp-sharded", "fsdp2"),
        ("transformers/5.27.1", "zero3-gather", "zero3"),
        ("transformers/5.27.1", "xla-fsdp", "xla-fsdp"),
        ("transformers/5.27.1", "safe-write", "single"),
        ("accelerate/1.16.0", "fsdp-compile", "single"),
        ("accelerate/0.28.0", "xla-fsdp", "xla"),
        ("optimum-neuron/0.4.5", "neuron-save", "neuron"),
        ("deepspeed/0.20.3", "zero1-frozen", "zero1"),
    ],
)
def test_each_pull_requests_reproducer_fails_before_and_passes_after(series, fix, backend, request, tmp_path):
    setup = Setup(backend, ranks=1 if backend == "single" else 2)
    if series not in SERIES or setup.unavailable():
        pytest.skip("another stack's")
    text = (ROOT / "upstream_prs" / series.split("/")[0] / f"{fix}.md").read_text()
    code = text.split("```python\n")[1].split("```")[0]
    before, after = (
        request.getfixturevalue(name).call("test_patches:run_reproducer", tmp_path / name, setup, code=code)
        for name in ("unpatched", "patched")
    )
    after.checked()
    assert before.codes[0] == 1 and re.search(r"^(Assertion|Attribute)Error", before.logs[0], re.MULTILINE)
