"""`merge_lora`: the result answers as the live model does, and is PEFT's own merge wherever that does so too."""

import copy
import gc
from functools import partial

import peft
import pytest
import torch
import transformers
from backends.test_parallel import distributed
from support import TRANSFORMERS, named, refusal, tensors, version

import hfsavefix
from hfsavefix import cli
from hfsavefix.saving.plan import planning
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup

QV = ["q_proj", "v_proj"]
PEFT = version("peft")
# The model, and LoraConfig's arguments.
CASES = {
    "plain": ("llama", {"target_modules": QV}),
    "modules_to_save": ("llama", {"target_modules": QV, "modules_to_save": ["lm_head", "model.norm"]}),
    "Conv1D": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied, both": ("tied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied, head saved": ("tied", {"target_modules": QV, "modules_to_save": ["lm_head"]}),
    "resized": ("llama", {"target_modules": QV, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "rsLoRA and patterns": (
        "llama",
        {"target_modules": QV, "use_rslora": True, "rank_pattern": {"q_proj": 5}, "alpha_pattern": {"v_proj": 3}},
    ),
    "DoRA": ("llama", {"target_modules": [*QV, "down_proj"], "use_dora": True}),
    "biases": (
        "neox",
        {"target_modules": ["query_key_value", "embed_out" if TRANSFORMERS < (5,) else "lm_head"], "bias": "all"},
    ),
    "renamed": ("llava", {"target_modules": QV, "task_type": None}),
    "beside experts": ("mixtral", {"target_modules": QV}),
    "classifier": ("llama", {"target_modules": QV, "task_type": "SEQ_CLS"}),
    "bfloat16": ("llama", {"target_modules": QV}),
}
if PEFT >= (0, 18):
    CASES["DoRA, Conv1D"] = ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True})
    CASES["lora_bias"] = ("neox", {"target_modules": ["dense"], "lora_bias": True})
    CASES["tokens"] = ("tied", {"target_modules": QV, "trainable_token_indices": [1, 5]})
if TRANSFORMERS >= (5,):
    CASES["fused experts"] = ("mixtral", {"target_modules": QV, "target_parameters": ["gate_up_proj", "down_proj"]})


def adapted(case, folder):
    """With an adapter that is not zero. The base is saved in `folder`."""
    kind, settings = CASES[case]
    sizes = {"vocab_size": 101, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)) if kind == "gpt2" else models.create(kind)
    model.to(torch.bfloat16 if case == "bfloat16" else torch.float32).save_pretrained(folder)
    if case == "classifier":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    if case == "resized":
        model.resize_token_embeddings(107)
    model.name_or_path = model.config.name_or_path = str(folder)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "task_type": "CAUSAL_LM", **settings}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 5
    return model.eval()


def pefts_merge(model, folder):
    merged = copy.deepcopy(model).merge_and_unload()
    merged.save_pretrained(folder)
    return tensors(folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.stacks("4.39", "4.57")
def test_it_equals_pefts_merge(tmp_path, monkeypatch, case):
    monkeypatch.setattr(planning, "BATCH_BYTES", 700)
    model = adapted(case, tmp_path / "base")
    expected, before = pefts_merge(model, tmp_path / "peft"), copy.deepcopy(model.state_dict())
    hfsavefix.save(model, tmp_path / "live", merge_lora=True)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not any(getattr(module, "merged", False) for module in model.modules())
    model.save_pretrained(tmp_path / "adapter")
    hfsavefix.recover(tmp_path / "adapter", tmp_path / "offline", merge_lora=True)
    for folder in (tmp_path / "live", tmp_path / "offline"):
        if case != "tied, both":  # where PEFT adds both changes to one tensor
            torch.testing.assert_close(tensors(folder), expected, atol=1e-6, rtol=0)
        assert hfsavefix.check(folder).ok and not (folder / "adapter_config.json").exists()
        loaded = type(model.get_base_model()).from_pretrained(folder)
        assert loaded.get_input_embeddings().num_embeddings == (107 if case == "resized" else 101)
        if case.startswith("tied"):
            assert not torch.equal(loaded.lm_head.weight, loaded.model.embed_tokens.weight)


class MergesMidway(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            hfsavefix.save(self.trainer, "midway", merge_lora=True)


def merge_while_training(setup, base):
    planning.BATCH_BYTES = 500
    trainer, callback = training.build(setup, base), MergesMidway()
    callback.trainer = trainer
    trainer.add_callback(callback)
    trainer.train()
    hfsavefix.save(trainer, "saved")
    hfsavefix.save(trainer, "merged", merge_lora=True, writers=2)
    hfsavefix.save(trainer.model_wrapped, "cast", merge_lora=True, dtype="bfloat16")
    training.record_logits(trainer, setup)


SETUPS = {
    "fsdp1": Setup("fsdp1", tuning="lora"),
    "fsdp2": Setup("fsdp2", tuning="lora-head"),
    "added by transformers": Setup("ddp", tuning="lora-added"),
    "tensor": distributed(tuning="lora", tp_size=2),
}


@pytest.mark.parametrize("setup", named({"zero3": Setup("zero3", tuning="lora-head")}, SETUPS))
def test_a_sharded_model_is_merged_and_trains_on_unchanged(lab, setup):
    lab.run(merge_while_training, setup)
    if setup.backend != "distributed":  # whose ranks share one batch
        lab.assert_right(setup)
    lab.assert_loads_as_live(setup, "merged")
    base = transformers.LlamaForCausalLM.from_pretrained(lab.base(setup))
    merged = tensors(lab.folder / "merged")
    expected = pefts_merge(peft.PeftModel.from_pretrained(base, lab.folder / "saved"), lab.folder / "peft")
    torch.testing.assert_close(merged, expected, atol=1e-6, rtol=0)
    assert any(not torch.equal(merged[name], tensor) for name, tensor in tensors(lab.base(setup)).items())
    torch.testing.assert_close(
        tensors(lab.folder / "cast"), {n: t.bfloat16() for n, t in merged.items()}, atol=0, rtol=0
    )


def test_what_cannot_be_merged_is_refused_by_name(tmp_path):
    def why(model):
        return refusal(lambda: hfsavefix.save(model, tmp_path / "merged", merge_lora=True))

    assert "has none" in why(models.create("llama"))
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert "PromptTuningConfig" in why(peft.get_peft_model(models.create("llama"), prompt))
    assert not (tmp_path / "merged").exists()


def test_the_wrong_base_is_refused(tmp_path):
    adapted("plain", tmp_path / "base").save_pretrained(tmp_path / "adapter")
    models.create("even").save_pretrained(tmp_path / "other")
    for source, base, why in [
        ("adapter", "other", "layers.2"),
        ("base", "base", "no adapter"),
        ("adapter", "adapter", "no model"),
    ]:
        assert why in refusal(
            partial(hfsavefix.recover, tmp_path / source, tmp_path / "merged", tmp_path / base, merge_lora=True)
        )
    assert "is the base" in refusal(
        partial(hfsavefix.recover, tmp_path / "adapter", tmp_path / "base", merge_lora=True, overwrite=True)
    )
    assert not (tmp_path / "merged").exists()


@pytest.mark.slow
@pytest.mark.hub
def test_the_base_is_the_one_on_the_hub_that_the_adapter_names(tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    model.save_pretrained(tmp_path / "adapter")
    assert cli.main(["recover", str(tmp_path / "adapter"), str(tmp_path / "merged"), "--merge-lora"]) == 0
    torch.testing.assert_close(tensors(tmp_path / "merged"), pefts_merge(model, tmp_path / "peft"), atol=1e-6, rtol=0)
    assert (tmp_path / "merged/tokenizer.json").exists()


def test_a_merge_leaves_no_weights_to_the_garbage_collector(tmp_path):
    """The command line runs with it switched off."""

    def held():
        return sum(
            each.numel() for each in gc.get_objects() if type(each) is torch.nn.Parameter and each.is_contiguous()
        )

    model = adapted("plain", tmp_path / "base")
    gc.collect()
    gc.disable()
    try:
        before = held()
        hfsavefix.save(model, tmp_path / "merged", merge_lora=True)
        assert held() == before
    finally:
        gc.enable()
