"""`check`: every fault that shows on disk is named, and healthy models raise no alarm."""

# ruff: noqa: F811
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from support import CHECKPOINTS, SINGLE, read_json, slow, tensors, trained
from support.model_folders import copy_of, llama, shelf  # noqa: F401

import hfsavefix
from hfsavefix import cli
from hfsavefix.selftest import models
from hfsavefix.selftest.setups import Setup


@pytest.fixture
def folder(copy_of):
    return copy_of("ours")


def rewrite(change):
    def spoil(folder):
        state = {name: tensor.clone() for name, tensor in tensors(folder).items()}
        safetensors.torch.save_file(change(state), folder / "model.safetensors", {"format": "pt"})

    return spoil


def edit_config(**changes):
    def spoil(folder):
        (folder / "config.json").write_text(json.dumps({**read_json(folder / "config.json"), **changes}))

    return spoil


def truncate(folder):
    os.truncate(folder / "model.safetensors", 9000)


def leave_an_index(folder):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def leave_an_adapter_config(folder):
    (folder / "adapter_config.json").write_text("{}")


def only_an_empty_adapter(folder):
    (folder / "model.safetensors").unlink()
    leave_an_adapter_config(folder)
    safetensors.torch.save_file({}, folder / "adapter_model.safetensors")


def only_a_stale_index(folder):
    (folder / "model.safetensors").unlink()
    leave_an_index(folder)


# name: (how to spoil a good folder, the problem's code, whether the weights can be recovered)
FAULTS = {
    "ddp": (rewrite(lambda state: {f"module.{n}": t for n, t in state.items()}), "wrapper-prefix", True),
    "spmd": (
        rewrite(lambda s: {n.replace(".mlp", "._orig_module.mlp"): t for n, t in s.items()}),
        "wrapper-prefix",
        True,
    ),
    "placeholders": (rewrite(lambda state: {name: torch.empty(0) for name in state}), "placeholders", False),
    "flat": (rewrite(lambda state: {**state, "lm_head.weight": torch.ones(808)}), "flattened", False),
    "xla shard": (rewrite(lambda _: {"_fsdp_shard_FSDP_SHARD_SEPARATOR_x": torch.ones(8)}), "flattened", False),
    "half": (rewrite(lambda state: {**state, "lm_head.weight": torch.ones(51, 16)}), "wrong-shape", False),
    "missing": (rewrite(lambda state: {n: t for n, t in state.items() if "layers" in n}), "missing-tensors", False),
    "no config": (lambda folder: (folder / "config.json").unlink(), "no-config", True),
    "bad config": (lambda folder: (folder / "config.json").write_text("{,}"), "bad-config", False),
    "number as text": (edit_config(hidden_size="16"), "bad-config", False),
    "misspelt type": (edit_config(model_type="LLaMA"), "bad-config", False),
    "config only": (lambda folder: (folder / "model.safetensors").unlink(), "no-weights", False),
    "no folder": (shutil.rmtree, "no-weights", False),
    "truncated": (truncate, "damaged-file", False),
    "index alone": (only_a_stale_index, "damaged-file", False),
    "stale adapter config": (leave_an_adapter_config, "stale-file", True),
    "empty adapter": (only_an_empty_adapter, "empty-adapter", False),
    "interrupted": (lambda folder: (folder / "_stage-hfsavefix-0").mkdir(), "interrupted-save", True),
}


@pytest.mark.parametrize(("spoil", "code", "recoverable"), FAULTS.values(), ids=FAULTS)
def test_each_fault_is_named_and_the_printed_command_mends_it(shelf, folder, capsys, spoil, code, recoverable):
    spoil(folder)
    assert cli.main(["check", str(folder), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [problem["code"] for problem in report["problems"]] == [code]
    assert bool(report["command"]) == recoverable and report["remedy"]
    if recoverable:
        command = shlex.split(report["command"].replace("BASE", shlex.quote(str(shelf / "single"))))
        assert cli.main(command[1:]) == 0
        torch.testing.assert_close(tensors(command[3]), tensors(shelf / "single"), atol=0, rtol=0)


@pytest.mark.parametrize("leftover", ["index without shards", "bin"])
def test_what_the_loader_ignores_beside_our_save_is_a_note(shelf, folder, tmp_path, leftover):
    if leftover == "index without shards":
        leave_an_index(folder)
    else:
        torch.save(llama(1).state_dict(), folder / "pytorch_model.bin")
    report = hfsavefix.check(folder, deep=True)
    assert report.ok and len(report.notes) == 1 and "ignores" in report.notes[0], report
    assert hfsavefix.recover(folder, tmp_path / "saved") == folder / "model.safetensors"
    torch.testing.assert_close(tensors(tmp_path / "saved"), tensors(shelf / "single"), atol=0, rtol=0)


def test_shards_that_stock_has_saved_behind_our_file_are_found(folder):
    llama(1).save_pretrained(folder, max_shard_size="15KB")
    assert [problem.code for problem in hfsavefix.check(folder).problems] == ["stale-file"]


def save_on_stock(setup, base):
    trained(setup, base, **CHECKPOINTS).save_model("run/final")


@pytest.mark.parametrize(("backend", "code"), [("fsdp1", "no-weights"), slow("zero3", "raw-checkpoint")])
def test_what_stock_leaves(lab, backend, code):
    lab.run(save_on_stock, Setup(backend))
    report = hfsavefix.check(lab.folder / "run/final")
    assert [problem.code for problem in report.problems] == [code]
    assert cli.main(shlex.split(report.command.replace("BASE", str(lab.base(SINGLE))))[1:]) == 0
    torch.testing.assert_close(tensors(lab.folder / "run/final-recovered"), tensors(lab.reference(SINGLE)))


def test_deep_finds_damage_and_non_finite_values(folder):
    with open(folder / "model.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\xff\xff\xff\x7f")
    assert hfsavefix.check(folder).ok
    assert [problem.code for problem in hfsavefix.check(folder, deep=True).problems] == ["non-finite", "digest"]


def test_a_manifest_outdated_by_another_tool_is_a_note(folder):
    rewrite(lambda state: {name: tensor + 1 for name, tensor in state.items()})(folder)
    report = hfsavefix.check(folder, deep=True)
    assert report.ok and "outdated" in report.notes[0]


def test_remote_code_is_never_run(folder):
    edit_config(auto_map={"AutoConfig": "code.Config"})(folder)
    (folder / "code.py").write_text("raise SystemExit('it ran')")
    report = hfsavefix.check(folder)
    assert report.ok and "Skipped" in report.notes[0] and "remote code" in report.notes[0]


@pytest.mark.parametrize("model", ["tied", "t5", "resnet", "mixtral", "llava", "neox"])
def test_what_save_pretrained_writes_is_healthy(tmp_path, model):
    models.write_base(model, tmp_path)
    report = hfsavefix.check(tmp_path)
    assert report.ok and len(report.notes) == (model != "resnet"), report
    assert all("no tokenizer" in note for note in report.notes)


PUBLIC = [
    "distilbert/distilgpt2",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", PUBLIC)
def test_no_false_alarm_on_public_models(name):
    import huggingface_hub

    files = ["config.json", "model.safetensors", "*token*.json", "vocab.*", "merges.txt"]
    report = hfsavefix.check(huggingface_hub.snapshot_download(name, allow_patterns=files))
    assert report.ok and not any("Skipped" in note for note in report.notes), report


@pytest.mark.slow
def test_the_command_prints_nothing_but_json(folder):
    command = [sys.executable, "-m", "hfsavefix", "check", str(folder), "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=300).stdout)
    assert (report["ok"], report["tensors"], report["notes"]) == (True, len(tensors(folder)), [])
