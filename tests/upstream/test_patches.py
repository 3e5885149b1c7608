"""The diffs in `patches/`: they give the tensors that the shim gives, and break nothing that works on stock.

A series is tested on the stack that has its release. The base releases are fetched into `.upstream/`.
"""

import contextlib
import dataclasses
import re
import subprocess

import pytest
import torch
from pins import PARTLY_PATCHED
from releases import ROOT
from support import CHECKPOINTS, TRANSFORMERS, Lab, diffs, tensors, trained
from support.diffs import FIXES, SERIES

import patches
from hfsavefix.selftest import training
from hfsavefix.selftest.scenarios import RIGHT, SCENARIOS, play
from hfsavefix.selftest.setups import Setup

pytestmark = [pytest.mark.slow, pytest.mark.stacks("4.39")]


def on_its_stack(value, setup):
    """Returns a parameter that also runs on the XLA or Neuron stacks, if its setup needs them."""
    if setup.backend == "neuron":
        return pytest.param(value, marks=pytest.mark.stacks("neuron"))
    return pytest.param(value, marks=pytest.mark.stacks("xla-4.39", "xla-5.27") if setup.on_xla else ())


SUBMITTED = [on_its_stack(patch, diffs.SETUPS[patches.name_of(patch)][0]) for patch in diffs.SUBMITTED]


@pytest.mark.parametrize("series", SERIES)
@pytest.mark.stacks("neuron")
def test_each_patch_applies_with_only_those_that_it_needs(series):
    every = patches.patches_of(series)
    for patch in every:
        patches.checkout(series, diffs.tree("chosen", series), list(filter(diffs.with_its_needs(patch), every)))


@pytest.mark.parametrize("patch", SUBMITTED, ids=patches.name_of)
def test_each_text_names_its_patch_and_those_that_it_needs(patch):
    heading = diffs.text_of(patch).read_text().partition("\n---\n")[0]
    assert f"(../../{patch.relative_to(ROOT)})" in heading
    assert re.findall(r"[\w/-]+", heading.partition("**Needs:**")[2]) == patches.needs_of(patch)


@pytest.mark.parametrize(
    "scenario",
    # With the diffs, save_pretrained and a resume elsewhere only say what is wrong.
    [
        on_its_stack(scenario, scenario.setup)
        for scenario in SCENARIOS
        if scenario.fix in FIXES - {"save-pretrained", "resume-anywhere"}
    ],
    ids=lambda scenario: f"{scenario.setup.backend}: {scenario.name}",
)
def test_shim_and_diff(scenario, launcher, patched, workspace, tmp_path):
    """test_scenarios.py has the third mode: stock shows the symptom."""
    if scenario.unavailable():
        pytest.skip(scenario.unavailable())
    quick = dataclasses.replace(scenario, runner="support.diffs:run_without_tracing")
    modes = {"shim": (quick, True, launcher), "diff": (scenario, False, patched), "both": (quick, True, patched)}
    got = {mode: play(*how, workspace, tmp_path / mode) for mode, how in modes.items()}
    for outcome in got.values():
        assert outcome.symptom == RIGHT, outcome.detail
    expected = tensors(tmp_path / "shim/saved")
    for mode in ("diff", "both"):
        torch.testing.assert_close(tensors(tmp_path / mode / "saved"), expected, atol=1e-7, rtol=0)
    assert got["shim"].result["status"][scenario.fix] == "applied"
    assert got["both"].result["status"][scenario.fix] == (
        "applied" if scenario.fix in PARTLY_PATCHED else "not needed"
    )


@pytest.mark.skipif(TRANSFORMERS < (5,), reason="only the newest PEFT has a diff")
def test_an_adapter_resumes_from_a_sharded_checkpoint(diff_lab):
    scenario = next(s for s in SCENARIOS if s.fix == "fsdp-resume" and s.setup.tuning == "lora")
    sharded = dataclasses.replace(scenario, setup=Setup("fsdp1", tuning="lora", fsdp={"use_orig_params": "false"}))
    outcome = play(sharded, False, diff_lab.launcher, diff_lab.workspace, diff_lab.folder)
    assert outcome.symptom == RIGHT, outcome.detail


def resume(setup, base, checkpoint=None):
    trainer = training.build(setup, base, rows=36, **CHECKPOINTS, optim="adamw_torch", learning_rate=0.01, max_steps=3)
    trainer.train(checkpoint)
    trainer.save_model("resumed" if checkpoint else "saved")


PREPARED = Setup("ddp", wrap=("prepare",), args={"remove_unused_columns": False})


@pytest.mark.parametrize(
    ("fix", "setup"), [("ddp-unwrap", PREPARED), ("xla-fsdp", Setup("xla-fsdp"))], ids=["ddp", "xla"]
)
@pytest.mark.stacks("xla-4.39", "xla-5.27", cases=["xla"])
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
def test_zero_to_fp32_keeps_frozen_weights(launcher, patched, workspace, tmp_path):
    setup = Setup("zero1", tuning="frozen")
    lost = Lab(launcher, workspace, tmp_path / "stock").run(convert_with_deepspeed, setup).results[0]
    assert lost and all(".0." in name for name in lost)
    assert Lab(patched, workspace, tmp_path / "diff").run(convert_with_deepspeed, setup).results[0] == []


@pytest.mark.parametrize("patch", SUBMITTED, ids=patches.name_of)
def test_each_patchs_own_test_fails_on_stock_and_passes_with_the_series(patch, launcher, patched, tmp_path):
    if diffs.SETUPS[patches.name_of(patch)][0].unavailable():
        pytest.skip("another stack's")
    diffs.run_its_test(patched, patch, tmp_path / "after").checked()
    assert 1 in diffs.run_its_test(launcher, patch, tmp_path / "before").codes


@pytest.mark.parametrize("patch", SUBMITTED, ids=patches.name_of)
def test_each_reproduction_prints_what_its_text_says(patch, launcher, patched, tmp_path):
    setup = diffs.SETUPS[patches.name_of(patch)][1]
    if setup.unavailable():
        pytest.skip("another stack's")
    code, *outputs = re.findall(r"^```(?:python|text)\n(.*?)\n```", diffs.text_of(patch).read_text(), re.M | re.S)
    is_a_first_step = patches.name_of(patch) in (
        "transformers/fsdp-sharded-warning",
        "transformers/zero3-gather-warning",
    )
    with diffs.launcher_on("chosen", patch.__eq__) if is_a_first_step else contextlib.nullcontext(patched) as after:
        sides = {"before": launcher, "after": after}
        runs = [on.call("support.diffs:last_line_of", tmp_path / side, setup, code=code) for side, on in sides.items()]
    assert [run.checked().results[0] for run in runs] == outputs


@pytest.mark.skipif("accelerate/1.16.0" not in SERIES, reason="once is enough")
def test_edit_export_and_rebase(tmp_path, monkeypatch):
    series = "accelerate/1.16.0"
    original = [patch.read_text() for patch in patches.patches_of(series)]
    subprocess.run(["cp", "-r", patches.PATCHES, tmp_path], check=True)
    monkeypatch.setattr(patches, "PATCHES", tmp_path / "patches")
    monkeypatch.setattr(patches, "CACHE", tmp_path / "cache")
    patches.edit(series)
    patches.export(series)
    assert [patch.read_text() for patch in patches.patches_of(series)] == original
    patches.rebase(series, "1.15.0")
    assert "isinstance(model, FSDP)" in patches.patches_of("accelerate/1.15.0")[0].read_text()
