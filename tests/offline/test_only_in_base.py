"""A full fine-tune drops what transformers does not build. `check --base` names it, and `recover` carries it over."""

import shlex

import pytest
import safetensors.torch
import torch
from support import tensors

import hfsavefix
from hfsavefix import cli
from hfsavefix.selftest import models

DRAFT = {"mtp.fc.weight": torch.ones(3, 2)}


@pytest.fixture
def base(tmp_path):
    model = models.create("llama")
    model.save_pretrained(tmp_path / "base", state_dict={**model.state_dict(), **DRAFT}, max_shard_size="20KB")
    for name in ("preprocessor_config.json", "chat_template.json", "notes.txt"):
        (tmp_path / "base" / name).write_text("{}")
    tuned = type(model).from_pretrained(tmp_path / "base")
    tuned.lm_head.weight.data += 1
    tuned.save_pretrained(tmp_path / "tuned")
    return tmp_path / "base"


@pytest.mark.stacks("4.39")
def test_they_are_named_and_carried_over(tmp_path, base):
    report = hfsavefix.check(tmp_path / "tuned", base)
    assert report.ok and report.only_in_base == ["chat_template.json", "preprocessor_config.json", *DRAFT]
    assert "complete" not in str(report).replace(str(tmp_path), "") and "mtp.fc.weight" in str(report)
    assert cli.main(shlex.split(report.command)[1:]) == 0
    recovered = tmp_path / "tuned-recovered"
    torch.testing.assert_close(tensors(recovered), {**tensors(tmp_path / "tuned"), **DRAFT}, atol=0, rtol=0)
    assert "complete" in str(hfsavefix.check(recovered, base))


def test_a_model_that_has_its_own_keeps_them(tmp_path, base):
    own = {**tensors(tmp_path / "tuned"), "mtp.fc.weight": torch.zeros(3, 2)}
    safetensors.torch.save_file(own, tmp_path / "tuned/model.safetensors", {"format": "pt"})
    (tmp_path / "tuned/processor_config.json").write_text('{"image_processor": {}}')
    models.tokenizer().save_pretrained(tmp_path / "tuned")
    assert not hfsavefix.check(tmp_path / "tuned", base).only_in_base
    hfsavefix.recover(tmp_path / "tuned", tmp_path / "recovered", base)
    torch.testing.assert_close(tensors(tmp_path / "recovered"), own, atol=0, rtol=0)


def test_another_head_or_fewer_layers_have_lost_nothing(tmp_path, base):
    model = models.load(base, "full", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "pruned")
    model.model.save_pretrained(tmp_path / "headless")
    named = [hfsavefix.check(tmp_path / name, base).only_in_base for name in ("pruned", "headless")]
    assert [[name for name in names if name.endswith("weight")] for names in named] == [list(DRAFT), []]


def test_the_index_is_enough_to_name_them(tmp_path, base, caplog):
    for shard in base.glob("*.safetensors"):
        shard.unlink()
    assert "mtp.fc.weight" in hfsavefix.check(tmp_path / "tuned", base).only_in_base
    hfsavefix.recover(tmp_path / "tuned", tmp_path / "recovered", base)
    assert "mtp.fc.weight, and they could not be added" in caplog.text
