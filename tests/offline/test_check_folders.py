"""`check` on folders as people have them: no fault is missed, and no good folder is called broken."""

# ruff: noqa: F811
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import TRANSFORMERS
from support.model_folders import adapted, codes, copy_of, cut, edit, llama, logits, lora, redate, rewrite, shelf  # noqa: F401

import hfsavefix

GOOD = ["single", "sharded", "bin", "both", "variant", "named weights", "remote", "parts", "adapter", "named adapter"]


@pytest.mark.parametrize("kind", GOOD)
def test_no_false_alarm(copy_of, kind):
    folder = copy_of(kind)
    (folder / "training_args.bin").write_text("as in any folder that Trainer wrote")
    redate(folder, 1)
    report = hfsavefix.check(folder, deep=True)
    assert report.ok and report.tensors and report.resumable is None, report
    assert any("Skipped" in note for note in report.notes) == (kind in ("remote", "parts"))


def test_a_plain_modules_save_is_not_judged(tmp_path):
    model = torch.nn.ModuleDict({"backbone": llama().model, "head": torch.nn.Linear(16, 1)})
    arguments = transformers.TrainingArguments(str(tmp_path), report_to=[], use_cpu=True)
    transformers.Trainer(model, arguments).save_model()
    report = hfsavefix.check(tmp_path)
    assert report.ok and "as far as could be checked" in str(report) and "nn.Module" in report.notes[0]


def test_a_diffusers_folder(tmp_path):
    index = {"_class_name": "DDPMPipeline", "unet": ["diffusers", "UNet2DModel"], "safety_checker": [None, None]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet/config.json").write_text('{"_class_name": "UNet2DModel"}')
    weights = tmp_path / "unet/diffusion_pytorch_model.safetensors"
    safetensors.torch.save_file({"conv_in.weight": torch.ones(8, 8)}, weights)
    for folder in (tmp_path, tmp_path / "unet"):
        assert "as far as could be checked" in str(hfsavefix.check(folder))
    cut(weights)
    assert codes(tmp_path) == ["damaged-file"]
    weights.unlink()
    assert "missing-file" in codes(tmp_path)


def test_an_unusable_temporary_folder(shelf, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    report = hfsavefix.check(shelf / "single")
    assert report.ok and "TMPDIR" in report.notes[0]
    hfsavefix.recover(shelf / "single", tmp_path / "saved")


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def break_link(path):
    path.unlink()
    path.symlink_to("../../blobs/0123")


FAULTS = [
    ("parts", "2_Dense/model.safetensors", cut, "damaged-file"),
    ("parts", "2_Dense/model.safetensors", remove, "missing-file"),
    ("parts", "1_Pooling", remove, "missing-file"),
    ("parts", "modules.json", cut, "bad-config"),
    ("named adapter", "mine/adapter_model.safetensors", cut, "damaged-file"),
    ("named adapter", "mine/adapter_config.json", lambda path: edit(path, r=3), "wrong-shape"),
    ("single", "tokenizer.json", cut, "damaged-file"),
    ("single", "tokenizer.json", lambda path: edit(path, drop=["model"]), "damaged-file"),
    ("single", "tokenizer_config.json", lambda path: edit(path, model_max_length="512"), "damaged-file"),
    ("single", "tokenizer.json", break_link, "missing-file"),
    ("single", "model.safetensors", break_link, "damaged-file"),
    ("single", "generation_config.json", cut, "bad-config"),
    ("single", "config.json", lambda path: edit(path, num_hidden_layers=1), "extra-tensors"),
    ("single", "config.json", lambda path: edit(path, transformers_weights="absent.safetensors"), "bad-config"),
    ("single", "mm_projector.bin", lambda path: (torch.save(torch.ones(9), path), cut(path)), "damaged-file"),
    ("variant", "model.fp16.safetensors", cut, "damaged-file"),
    ("both", "pytorch_model.bin", lambda path: torch.save(llama(1).state_dict(), path), "stale-file"),
    ("remote", "modeling_tiny.py", remove, "missing-file"),
    ("remote", "helper.py", remove, "missing-file"),
    ("sharded", "model.safetensors.index.json", lambda path: edit(path, drop=["metadata"]), "damaged-file"),
]


@pytest.mark.parametrize(("kind", "name", "spoil", "code"), FAULTS, ids=[f"{f[0]}-{f[1]}-{f[3]}" for f in FAULTS])
def test_a_fault_in_any_file_is_found(copy_of, shelf, kind, name, spoil, code):
    folder = copy_of(kind)
    spoil(folder / name)
    report = hfsavefix.check(folder)
    assert [problem.code for problem in report.problems] == [code], report
    assert bool(report.command) == (kind in ("remote", "sharded")), report
    if report.command:
        _, _, source, target, *base = shlex.split(report.command)
        hfsavefix.recover(source, target, base=shelf / kind if base else None)
        assert hfsavefix.check(target).ok


@pytest.mark.parametrize("seed", range(3))
def test_changed_data_is_damage_whatever_the_file_times(copy_of, tmp_path, seed):
    folder = copy_of("ours")
    with open(folder / "model.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    redate(folder, seed)
    assert codes(folder, deep=True) == ["digest"]
    with pytest.raises(hfsavefix.SaveError, match="differs from what was saved"):
        hfsavefix.recover(folder, tmp_path / "saved")


def test_a_vocabulary_that_is_shorter_than_it_was_saved(copy_of, tmp_path):
    folder = copy_of("single")
    (folder / "merges.txt").write_text("a b\nc d\n")
    hfsavefix.recover(folder, tmp_path / "saved")
    cut(tmp_path / "saved/merges.txt")
    assert codes(tmp_path / "saved") == ["digest"]


ADAPTER_EDITS = [
    *({"r": r} for r in (4, 0, "2", 2.0, None)),
    *({"peft_type": kind} for kind in ("lora", None, "IA3")),
    *({"lora_alpha": alpha} for alpha in ("8", None)),
    *({"target_modules": names} for names in (["q_proj"], ["absent"], "q_proj,v_proj", ".*[qv]_proj")),
    *({"drop": [key]} for key in ("peft_type", "r", "bias")),
    {"lora_dropout": "0.1"},
    {"lora_dropout": 0.1},
    {"rank_pattern": {"v_proj": 4}},
    {"layers_to_transform": [0]},
    {"use_dora": True},
    {"a_later_option": 1},
    {"init_lora_weights": "maybe"},
]


def loads_as(folder, base, expected):
    try:
        model = peft.PeftModel.from_pretrained(transformers.LlamaForCausalLM.from_pretrained(base), str(folder))
        return torch.allclose(logits(model), expected, atol=1e-5)
    except Exception:
        return False


@pytest.mark.filterwarnings("ignore")
def test_edited_adapter_configs_get_pefts_verdict_even_without_the_base(copy_of, shelf):
    expected, wrong = logits(adapted(shelf / "single")), []
    for changes in ADAPTER_EDITS:
        folder = copy_of("adapter")
        edit(folder / "adapter_config.json", base_model_name_or_path="nobody/nothing", **changes)
        if hfsavefix.check(folder).ok != loads_as(folder, shelf / "single", expected):
            wrong.append(changes)
    assert not wrong


def without(part):
    return lambda state: {name: tensor for name, tensor in state.items() if part not in name}


def test_an_adapter_is_compared_with_its_base(copy_of, shelf, tmp_path):
    folder = copy_of("adapter")
    edit(folder / "adapter_config.json", base_model_name_or_path="nobody/nothing")
    assert "--base" in hfsavefix.check(folder).notes[0]
    assert not hfsavefix.check(folder, base=shelf / "single").notes
    others = {"extra-tensors": {"num_hidden_layers": 1}, "missing-tensors": {"num_hidden_layers": 3}}
    for code, changes in (others | {"wrong-shape": {"hidden_size": 32}}).items():
        llama(**changes).save_pretrained(tmp_path / code)
        assert codes(folder, base=tmp_path / code) == [code]
    assert codes(folder, base=tmp_path / "absent") == ["no-base"]
    rewrite(folder / "adapter_model.safetensors", without("1.self_attn.q_proj.lora_B"))
    assert codes(folder) == ["missing-tensors"]


def test_an_adapter_with_a_head_of_its_own(shelf, tmp_path):
    kind = transformers.LlamaForSequenceClassification
    adapted(shelf / "single", lora(task_type="SEQ_CLS"), kind=kind, num_labels=5).save_pretrained(tmp_path)
    report = hfsavefix.check(tmp_path)
    assert report.ok and not report.notes, str(report)
    rewrite(tmp_path / "adapter_model.safetensors", without("score"))
    assert codes(tmp_path) == ["missing-tensors"]


def test_weights_without_metadata_get_this_releases_verdict(copy_of):
    folder = copy_of("single")
    safetensors.torch.save_file(llama().state_dict(), folder / "model.safetensors")
    assert hfsavefix.check(folder).ok == (TRANSFORMERS >= (4, 47))


def test_files_that_are_not_understood_are_never_called_lost(tmp_path):
    actor = tmp_path / "my run/global_step_10/actor"
    actor.mkdir(parents=True)
    torch.save({}, actor / "model_world_size_2_rank_0.pt")
    for folder in (actor, actor.parent, actor.parent.parent):
        report = hfsavefix.check(folder)
        assert [problem.code for problem in report.problems] == ["raw-checkpoint"]
        assert "verl.model_merger" in report.remedy and shlex.quote(str(actor)) in report.remedy
        with pytest.raises(hfsavefix.SaveError, match=r"verl\.model_merger"):
            hfsavefix.recover(folder, tmp_path / "saved")
    (actor / "model_world_size_2_rank_0.pt").rename(actor / "last.ckpt")
    report = hfsavefix.check(actor)
    assert not report.ok and "could not be checked" in str(report) and "last.ckpt" in report.remedy


@pytest.mark.parametrize("content", [{}, {"transformers_version": "4.39.2", "hidden_size": 16}])
def test_a_config_that_describes_no_model(copy_of, tmp_path, content):
    folder = copy_of("single")
    (folder / "config.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match="model_type"):
        transformers.AutoConfig.from_pretrained(folder)
    cause = "has no model_type" if content else "is empty"
    assert codes(folder) == ["bad-config"] and cause in str(hfsavefix.check(folder))
    with pytest.raises(hfsavefix.SaveError, match=cause):
        hfsavefix.recover(folder, tmp_path / "saved")


def test_a_base_with_a_damaged_config_is_no_fault_of_the_adapter(copy_of):
    base = copy_of("single", "base")
    cut(base / "config.json")
    report = hfsavefix.check(copy_of("adapter"), base=base)
    assert report.ok and "not valid JSON" in report.notes[0]


@pytest.mark.parametrize("targets", [["q_proj"], ["embed_tokens", "q_proj"]])
def test_an_adapter_that_was_never_trained(shelf, tmp_path, targets):
    model = peft.get_peft_model(llama(), lora(target_modules=targets))
    model.save_pretrained(tmp_path)
    report = hfsavefix.check(tmp_path, deep=True)
    assert report.ok and "Every lora_B" in str(report) and "no tokenizer" in str(report)
    assert "Every lora_B" not in str(hfsavefix.check(shelf / "adapter", deep=True))


def test_a_run_that_was_killed_between_checkpoints(copy_of, tmp_path):
    for step in (2, 10, 12):
        checkpoint = copy_of("single", f"run/checkpoint-{step}")
        (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    cut(checkpoint / "model.safetensors")
    assert "no final model" in str(hfsavefix.check(tmp_path / "run"))
    for folder in (tmp_path / "run", tmp_path / "run/final"):
        report = hfsavefix.check(folder)
        assert [problem.code for problem in report.problems] == ["no-weights"]
        assert "FSDP" not in str(report) and "Take checkpoint-10," in report.remedy
        assert shlex.split(report.command)[2] == str(tmp_path / "run/checkpoint-10")


WITHOUT_TORCH = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "peft", "safetensors", "numpy", "huggingface_hub"]))
import hfsavefix
print(json.dumps([hfsavefix.check(path, deep=True).ok for path in sys.argv[1:]]))
"""


def test_check_needs_no_torch(shelf, copy_of):
    wrapped = copy_of("single")
    rewrite(wrapped / "model.safetensors", lambda state: {f"module.{name}": t for name, t in state.items()})
    command = [sys.executable, "-c", WITHOUT_TORCH, wrapped, *(shelf / kind for kind in GOOD)]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=60)
    assert json.loads(done.stdout) == [False] + [True] * len(GOOD)
