"""FastChat's way to save under ZeRO-3, and other direct calls of `Trainer._save`."""

import shutil

import pytest
import torch
from support import SINGLE, TRANSFORMERS, read_json, refusal, snapshot, tensors, trained

import hfsavefix
from hfsavefix.selftest import training
from hfsavefix.selftest.setups import Setup

ZERO3 = Setup("zero3", zero_init=True)


def save_by_hand(setup, base, options, where="run"):
    if options is not None:
        hfsavefix.apply(**options)
    trainer = trained(setup, base)
    state = trainer.model.state_dict()
    if trainer.args.should_save:
        trainer._save(where, state_dict={name: tensor.cpu() for name, tensor in state.items()})
    training.record_logits(trainer, setup)


@pytest.mark.stacks("4.39")
def test_stock_writes_placeholders(lab):
    lab.run(save_by_hand, ZERO3, options=None)
    assert {tensor.numel() for tensor in tensors(lab.folder / "run").values()} == {0}


@pytest.mark.parametrize("setup", [ZERO3, Setup("zero3", tuning="lora")], ids=["full", "lora"])
@pytest.mark.stacks("4.39")
def test_placeholders_are_refused_and_the_folder_is_left_alone(lab, setup):
    shutil.copytree(lab.base(setup), lab.folder / "run")
    before = snapshot(lab.folder / "run")
    run = lab.start(save_by_hand, setup, options={})
    message = run.logs[0].splitlines()[-1]
    assert "SaveError" in message and "save_model()" in message and "save_at_end=True" in message
    assert snapshot(lab.folder / "run") == before


@pytest.mark.parametrize("where", ["run", "elsewhere"])
@pytest.mark.stacks("4.39")
def test_save_at_end_rescues_the_unedited_script(lab, where):
    lab.run(save_by_hand, ZERO3, options={"save_at_end": True}, where=where)
    lab.assert_right(ZERO3, where)


@pytest.mark.slow
@pytest.mark.skipif((4, 40) <= TRANSFORMERS < (5,), reason="compiles for minutes, and 5.27 has the same DeepSpeed")
@pytest.mark.long
def test_the_reporters_config(lab):
    """bf16, both offloads and DeepSpeed's own AdamW, which is compiled at its first use."""
    offload = {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
    adamw = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}}}
    setup = Setup("zero3", zero=offload, deepspeed=adamw, zero_init=True, args={"bf16": True, "learning_rate": 0.01})
    lab.run(save_by_hand, setup, options={"save_at_end": True}, timeout=550)
    saved = tensors(lab.folder / "run")
    assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}
    lab.assert_loads_as_live(setup, "run", tolerance=0.02)
    assert (saved["lm_head.weight"] - tensors(lab.base(setup))["lm_head.weight"]).abs().max() > 0.01


def save_other_state_dicts(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base)
    trainer._save("saved", state_dict={name: tensor.bfloat16() for name, tensor in trainer.model.state_dict().items()})
    empty = refusal(lambda: trainer._save("saved", state_dict={}))
    trainer.model.lm_head.weight.data = torch.empty(0)
    return empty, refusal(lambda: trainer.save_model("saved"))


@pytest.mark.stacks("4.39")
def test_the_config_agrees_with_a_bf16_state_dict_and_empty_tensors_are_refused(lab):
    empty, placeholder = lab.run(save_other_state_dicts, SINGLE).results[0]
    assert "no tensors" in empty and "lm_head.weight" in placeholder
    config = read_json(lab.folder / "saved/config.json")
    assert config.get("dtype", config.get("torch_dtype")) == "bfloat16"
    assert {tensor.dtype for tensor in tensors(lab.folder / "saved").values()} == {torch.bfloat16}


def save_shards_by_hand(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base)
    if trainer.args.should_save:
        return refusal(lambda: trainer._save("saved", state_dict=trainer.model.state_dict()))


@pytest.mark.stacks("4.39")
def test_one_ranks_fsdp2_shards_are_refused(lab):
    assert "one rank's shards" in lab.run(save_shards_by_hand, Setup("fsdp2")).results[0]
    assert not (lab.folder / "saved").exists()
