"""The diffs in `patches/`: they give the tensors that the shim gives, and break nothing that works on stock.

A series is tested on the stack that has its release. The base releases are fetched into `.upstream/`.
"""

import dataclasses
import importlib
import re
import subprocess

import pytest
import torch
import transformers
from frontends import test_working_programs as programs
from pins import PARTLY_PATCHED
from support import CHECKPOINTS, FULL, SINGLE, TRANSFORMERS, Lab, assert_same_tensors, diffs, tensors, trained
from support.diffs import FIXES, SERIES

import hfsavefix
import patches
from hfsavefix.selftest import models, training
from hfsavefix.selftest.scenarios import RIGHT, SCENARIOS, play
from hfsavefix.selftest.setups import Setup, version

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("patches")]


@pytest.fixture(scope="module")
def patched():
    with diffs.launcher_on("patched", lambda patch: True) as launcher:
        yield launcher


def without_the_shim(setup, script, **arguments):
    hfsavefix.apply = lambda *_, **__: {}
    module, _, name = script.partition(":")
    return getattr(importlib.import_module(module), name)(setup, **arguments)


class DiffLab(Lab):
    """Runs a test's script on the patched libraries, where `hfsavefix.apply()` does nothing."""

    def start(self, script, setup, /, **arguments):
        return super().start(without_the_shim, setup, script=f"{script.__module__}:{script.__name__}", **arguments)


@pytest.fixture
def diff_lab(request, workspace, tmp_path):
    if "ddp-unwrap" not in FIXES:
        pytest.skip("no transformers series for this stack")
    return DiffLab(request.getfixturevalue("patched"), workspace, tmp_path)


@pytest.mark.parametrize("series", SERIES)
def test_each_fix_applies_alone(series):
    every = patches.patches_of(series)
    for fix in dict.fromkeys(map(patches.fix_of, every)):
        patches.checkout(series, diffs.tree("chosen", series), [p for p in every if patches.fix_of(p) == fix])


@pytest.mark.parametrize(
    "scenario",
    # With the diff, save_pretrained only refuses what the shim saves.
    [scenario for scenario in SCENARIOS if scenario.fix in FIXES - {"save-pretrained"}],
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
    if scenario.setup.backend == "xla-fsdp" and TRANSFORMERS < (5,):  # the shim leaves stock's gradients as they are
        expected = tensors(Lab(launcher, workspace, tmp_path).reference(scenario.setup))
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


def ids(setup):
    return setup.backend if isinstance(setup, Setup) else setup.__name__.removeprefix("test_")


@pytest.mark.parametrize(
    ("test", "setup"),
    [
        (programs.test_an_unsharded_save_from_rank_0_alone, PREPARED),
        (programs.test_an_unsharded_save_from_rank_0_alone, Setup("zero2")),
        (programs.test_a_second_trainer_on_all_ranks_saves_the_model, Setup("fsdp1", fsdp=FULL)),
        (programs.test_an_overridden_writer_that_ignores_the_state_dict, Setup("ddp")),
        *[(programs.test_bin_output, Setup(backend)) for backend in ("fsdp1", "zero3") if TRANSFORMERS < (5,)],
    ],
    ids=ids,
)
def test_a_working_program_keeps_working(diff_lab, test, setup):
    test(diff_lab, setup)


@pytest.mark.parametrize("setup", [Setup("ddp"), Setup("fsdp1"), Setup("fsdp2")], ids=ids)
def test_the_wandb_pattern(diff_lab, setup):
    """On stock it hangs under FSDP with a full state dict, and raises under DeepSpeed."""
    run = diff_lab.run(programs.train_with_a_logging_callback, setup, from_all_ranks=False)
    diff_lab.assert_right(setup)
    if setup.backend == "ddp":
        diff_lab.assert_right(setup, "artifact")
    else:
        assert "No weights were saved" in run.logs[0]


def test_a_model_that_only_upstream_can_save(diff_lab):
    diff_lab.run(programs.save_a_model_that_cannot_be_listed, SINGLE)
    assert_same_tensors(diff_lab.folder / "saved", diff_lab.base(SINGLE))


def checkpoint_through_an_override(setup, base):
    class IgnoresTheStateDict(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.save_pretrained(output_dir)

    trained(setup, base, trainer_class=IgnoresTheStateDict, **CHECKPOINTS)


def test_zero3_checkpoints_through_a_writer_that_ignores_the_state_dict(diff_lab):
    diff_lab.run(checkpoint_through_an_override, Setup("zero3"))
    assert (diff_lab.folder / "run/checkpoint-2/global_step2").is_dir()


def train_and_save(setup, base):
    trainer = trained(setup, base)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.skipif(version("deepspeed") < (0, 16, 4), reason="needs AutoTP")
def test_autotp_still_leaves_a_deepspeed_checkpoint(diff_lab):
    setup = Setup("zero1", deepspeed={"tensor_parallel": {"autotp_size": 2}})
    diff_lab.run(save_with_even_sizes, setup)
    assert (diff_lab.folder / "saved/global_step2").is_dir()


def save_with_even_sizes(setup, base):
    config = transformers.AutoConfig.from_pretrained(base, intermediate_size=38)
    model = transformers.LlamaForCausalLM(config)
    trained(setup, base, model=model, per_device_train_batch_size=models.ROWS).save_model("saved")


def save_a_refused_generation_config(setup, base):
    trainer = trained(setup, base)
    trainer.model.generation_config.temperature = 0.5
    try:
        trainer.save_model("refused")
    except ValueError:
        return "raised"
    return "returned"


def test_an_error_in_the_zero3_writer_starts_no_gather(diff_lab):
    run = diff_lab.run(save_a_refused_generation_config, Setup("zero3"), timeout=30)
    assert run.results == ["raised", "returned"]


def count_gathered_tensors(setup, base):
    class Counts(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            names.extend(state_dict or ())
            super()._save(output_dir, state_dict)

    names = []
    training.record_logits(trained(setup, base, trainer_class=Counts, **CHECKPOINTS), setup)
    return names


def test_a_zero3_checkpoint_of_an_adapter_does_not_gather_the_base(diff_lab):
    setup = Setup("zero3", tuning="lora")
    names = diff_lab.run(count_gathered_tensors, setup).results[0]
    assert names and all("lora_" in name for name in names)
    diff_lab.assert_right(setup, "run/checkpoint-2")


def test_a_compiled_model_under_zero2(diff_lab):
    setup = dataclasses.replace(PREPARED, backend="zero2", wrap=("compile",))
    diff_lab.run(save_without_tracing, setup)
    diff_lab.assert_right(setup)


def save_without_tracing(setup, base):
    diffs.stop_tracing()
    train_and_save(setup, base)


def load_older_checkpoints(setup, base):
    """One file and shards, as stock writes them for a wrapped model."""
    best = models.load(base, "full")
    prefixed = {f"module.{name}": tensor + 1 for name, tensor in best.state_dict().items()}
    for size in ("1GB", "10KB"):
        best.save_pretrained(size, state_dict=dict(prefixed), max_shard_size=size, safe_serialization=size == "1GB")
        for load in (lambda trainer, path: trainer._load_from_checkpoint(path), load_best):
            model = torch.nn.DataParallel(models.load(base, "full"))
            load(training.build(setup, base, model=model), size)
            torch.testing.assert_close(dict(model.state_dict()), prefixed)


def load_best(trainer, path):
    trainer.state.best_model_checkpoint = path
    trainer._load_best_model()


def test_older_checkpoints_with_prefixed_keys_still_load(diff_lab):
    diff_lab.run(load_older_checkpoints, SINGLE)


def test_xla_fsdp_clips_by_the_norm_of_the_whole(diff_lab):
    setup = Setup("xla-fsdp", args={"max_grad_norm": 0.1, "max_steps": 1})
    diff_lab.run(train_and_save, setup)
    before, after = tensors(diff_lab.base(setup)), tensors(diff_lab.folder / "saved")
    step = torch.cat([(after[name] - before[name]).flatten() for name in before])
    assert step.norm().item() / models.LEARNING_RATE == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize("patch", diffs.SUBMITTED, ids=diffs.name_of)
def test_each_patchs_own_test_fails_on_stock_and_passes_with_the_series(patch, launcher, patched, tmp_path):
    if diffs.SETUPS[diffs.name_of(patch)][0].unavailable():
        pytest.skip("another stack's")
    diffs.run_its_test(patched, patch, tmp_path / "after").checked()
    assert 1 in diffs.run_its_test(launcher, patch, tmp_path / "before").codes


@pytest.mark.parametrize("patch", diffs.SUBMITTED, ids=diffs.name_of)
def test_each_reproduction_prints_what_its_text_says(patch, launcher, patched, tmp_path):
    setup = diffs.SETUPS[diffs.name_of(patch)][1]
    if setup.unavailable():
        pytest.skip("another stack's")
    code, *outputs = re.findall(r"^```(?:python|text)\n(.*?)\n```", diffs.text_of(patch).read_text(), re.M | re.S)
    runs = [
        on.call("support.diffs:last_line_of", tmp_path / str(id(on)), setup, code=code) for on in (launcher, patched)
    ]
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
    assert "_with_orig_mod" in patches.patches_of("accelerate/1.15.0")[0].read_text()
