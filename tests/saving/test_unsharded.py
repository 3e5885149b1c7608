"""Upstream writes an unsharded model, live, and a save has stock's side effects."""

import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from support import CHECKPOINTS, EVERY_BACKEND, SINGLE, assert_same_tensors, read_json, refusal, slow, snapshot

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup

STAND_INS = ("stand_ins/twin.py:build", "stand_ins/probe.py:saved_names", "plan/layout.py:steps_for")


def stand_ins_of_a_save(setup, base):
    trainer, called = training.cut(setup, base), set()
    trainer.save_model("stock")
    used = []
    for options in ({}, {"dtype": "bfloat16"}):
        hfsavefix.apply(**options)
        sys.setprofile(lambda frame, *_: called.add(f"{frame.f_code.co_filename}:{frame.f_code.co_name}"))
        trainer.save_model("cast" if options else "saved")
        sys.setprofile(None)
        used.append(any(name.endswith(STAND_INS) for name in called))
    return used


@pytest.mark.parametrize(
    "setup",
    [SINGLE, Setup("single", ranks=1, tuning="lora"), slow(Setup("single", ranks=1, model="mixtral"))],
    ids=["full", "lora", "renamed"],
)
@pytest.mark.stacks("4.39")
def test_no_twin_probe_or_plan_runs_unless_an_option_needs_it(lab, setup):
    assert lab.run(stand_ins_of_a_save, setup).results[0] == [False, True]
    ours, stocks = snapshot(lab.folder / "saved"), snapshot(lab.folder / "stock")
    assert ours.pop("hfsavefix.json") and ours == stocks


def save_and_add_labels(setup, base):
    hfsavefix.apply()
    model = models.load(base, "full")
    model.config.architectures, dtype = ["LlamaModel"], "dtype" if hasattr(model.config, "dtype") else "torch_dtype"
    setattr(model.config, dtype, torch.bfloat16)
    trainer = training.build(setup, base, model=model)
    trainer.train()
    trainer.save_model("saved")
    if trainer.is_world_process_zero():
        model.config.id2label = {0: "no", 1: "yes"}
        model.config.save_pretrained("saved")
    return dtype


@pytest.mark.parametrize("setup", EVERY_BACKEND)
@pytest.mark.stacks("4.39", cases=["single", "ddp", "fsdp1"])
def test_a_config_that_is_saved_again_describes_the_saved_model(lab, setup):
    dtype = lab.run(save_and_add_labels, setup).results[0]
    config = read_json(lab.folder / "saved/config.json")
    assert (config["architectures"], config[dtype]) == (["LlamaForCausalLM"], "float32") and "id2label" in config


def keep_the_best_weights(setup, base):
    hfsavefix.apply()
    trainer = training.build(setup, base)
    Path("run").mkdir(exist_ok=True)
    torch.save(trainer.model.state_dict(), "run/pytorch_model.bin")
    before = snapshot("run")
    trainer.train()
    trainer.save_model()
    training.record_logits(trainer, setup)
    return before.items() <= snapshot("run").items()


@pytest.mark.stacks("4.39")
def test_the_scripts_own_weights_stay(lab):
    assert lab.run(keep_the_best_weights, SINGLE).results == [True]
    lab.assert_loads_as_live(SINGLE, "run")


def train_qlora(setup, base, bits, side):
    if side == "shim":
        hfsavefix.apply()
    four_bits = {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.float32}
    quantization = transformers.BitsAndBytesConfig(**(four_bits if bits == 4 else {"load_in_8bit": True}))
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization)
    torch.manual_seed(0)
    targets = ["query_key_value"] if setup.model == "neox" else ["q_proj"]
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM"))
    trainer = training.build(setup, base, model=model, output_dir=side, **CHECKPOINTS)
    trainer.train()
    trainer.save_model()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "bits"),
    [
        (Setup("single", ranks=1, model="qwen3-moe"), 4),
        (Setup("single", ranks=1, model="neox"), 4),
        (Setup("single", ranks=1, model="neox"), 8),
        (Setup("fsdp1", model="neox", fsdp={"state_dict_type": "FULL_STATE_DICT", "use_orig_params": "true"}), 4),
    ],
    ids=["qwen3-moe", "neox", "neox-8", "neox-fsdp1"],
)
@pytest.mark.stacks("4.39")
def test_lora_on_a_quantized_model_that_is_renamed_on_saving(lab, setup, bits):
    pytest.importorskip("bitsandbytes")
    for side in ("stock", "shim"):
        lab.run(train_qlora, setup, bits=bits, side=side)
    for folder in ("", "checkpoint-1"):
        assert_same_tensors(lab.folder / "shim" / folder, lab.folder / "stock" / folder)


def save_an_offloaded_model_over_its_source(setup, base):
    hfsavefix.apply()
    models.load(base, "full").save_pretrained("source", max_shard_size="10KB")
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    places["model.rotary_emb"] = "cpu"
    offloading = {"device_map": places, "offload_folder": "offload"}
    model = transformers.AutoModelForCausalLM.from_pretrained("source", **offloading)
    tokens, before = torch.arange(8)[None], snapshot("source")
    expected = model(tokens).logits
    saves = (lambda: model.save_pretrained("source"), lambda: hfsavefix.save(model, "source"))
    messages = [refusal(save) for save in saves]
    assert snapshot("source") == before and torch.equal(model(tokens).logits, expected)
    model = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree(base, "one file"), **offloading)
    model.save_pretrained("one file")  # the new file has the tensors that the old one had
    for each in (model, transformers.AutoModelForCausalLM.from_pretrained("one file")):
        assert torch.equal(each(tokens).logits, expected)
    return messages


@pytest.mark.skipif(transformers.__version__ < "4.57", reason="older releases cannot save an offloaded model")
@pytest.mark.stacks("4.39")
def test_an_offloaded_model_keeps_the_files_that_it_reads(lab):
    messages = lab.run(save_an_offloaded_model_over_its_source, SINGLE).results[0]
    assert all("reads its offloaded layers from" in message for message in messages)
