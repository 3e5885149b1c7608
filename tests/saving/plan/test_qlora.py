"""A merge into a quantized base answers as the live model does, from memory and from files."""

import peft
import pytest
import torch
import transformers
from support import qlora, read_json, refusal, tensors
from support.qlora import NF4

import hfsavefix
from hfsavefix.selftest import models

pytest.importorskip("bitsandbytes")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
QV = {"target_modules": ["q_proj", "v_proj"]}
INT8 = {"load_in_8bit": True, "llm_int8_threshold": 1e-9}  # all inputs are outliers, so none of them is rounded
# The model, its quantization, and LoraConfig's arguments.
CASES = {
    "nf4": ("llama", NF4, QV),
    "fp4, nested": ("llama", {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, QV),
    "stored as floats": ("llama", {**NF4, "bnb_4bit_quant_storage": torch.float32}, {"target_modules": "all-linear"}),
    "int8": ("llama", INT8, QV),
    "DoRA": ("llama", NF4, {**QV, "use_dora": True}),
    "tied, head saved": ("tied", NF4, {**QV, "modules_to_save": ["lm_head"]}),
    "a layer skipped": ("llama", {**NF4, "llm_int8_skip_modules": ["lm_head", "v_proj"]}, QV),
    "renamed, with biases": ("neox", NF4, {"target_modules": ["query_key_value"], "bias": "all"}),
    "experts": ("mixtral", NF4, QV),
    "Conv1D": ("gpt2", NF4, {"target_modules": ["c_attn"]}),
    "Conv1D, DoRA": ("gpt2", NF4, {"target_modules": ["c_proj"], "use_dora": True}),
    "lora_bias": ("neox", NF4, {"target_modules": ["dense"], "lora_bias": True}),
    "Conv1D, int8": ("gpt2", INT8, {"target_modules": ["c_attn"]}),
}


def write_base(kind, folder):
    config = transformers.GPT2Config(vocab_size=101, n_embd=16, n_layer=1, n_head=2)
    (transformers.GPT2LMHeadModel(config) if kind == "gpt2" else models.create(kind)).save_pretrained(folder)


def distance(folder, live):
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert "quantization_config" not in read_json(folder / "config.json") and hfsavefix.check(folder).ok
    return (qlora.logits(loaded) - live).abs().max()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("base", ["base", "packed"])
@pytest.mark.stacks("4.57", cases=["base-nf4", "packed-int8", "base-experts", "packed-Conv1D"])
def test_the_merge_is_the_model_that_was_trained(tmp_path, case, base):
    kind, quantization, settings = CASES[case]
    write_base(kind, tmp_path / "base")
    qlora.load(tmp_path / "base", quantization).save_pretrained(tmp_path / "packed")
    model = qlora.adapted(qlora.load(tmp_path / base, quantization if base == "base" else None), **settings)
    live = qlora.logits(model)
    hfsavefix.save(model, tmp_path / "live", merge_lora=True)
    hfsavefix.save(model, tmp_path / "adapter")
    assert torch.equal(qlora.logits(model), live)
    assert distance(tmp_path / "live", live) < 1e-5
    for number, given in enumerate([None, tmp_path / "base", tmp_path / "packed"]):
        hfsavefix.recover(tmp_path / "adapter", tmp_path / str(number), given, merge_lora=True)
        torch.testing.assert_close(tensors(tmp_path / str(number)), tensors(tmp_path / "live"), atol=1e-6, rtol=0)

    model.save_pretrained(tmp_path / "stock")  # nothing there says that the base was quantized
    hfsavefix.recover(tmp_path / "stock", tmp_path / "unrounded", tmp_path / "base", merge_lora=True)
    assert distance(tmp_path / "unrounded", live) > 1e-4


@pytest.mark.parametrize(
    ("computes_in", "is_upcast", "asked", "expected"),
    [
        ("bfloat16", True, None, "bfloat16"),
        ("float32", False, None, "bfloat16"),
        ("float32", True, None, "float32"),
        ("bfloat16", True, "float32", "float32"),
    ],
)
def test_it_is_merged_in_the_dtype_in_which_the_model_computes(tmp_path, computes_in, is_upcast, asked, expected):
    models.create("llama").bfloat16().save_pretrained(tmp_path / "base")
    model = qlora.load(tmp_path / "base", {**NF4, "bnb_4bit_compute_dtype": computes_in}, torch.bfloat16)
    model = qlora.adapted(peft.prepare_model_for_kbit_training(model) if is_upcast else model, **QV)
    hfsavefix.save(model, tmp_path / "live", merge_lora=True, dtype=asked)
    hfsavefix.save(model, tmp_path / "adapter")
    hfsavefix.recover(tmp_path / "adapter", tmp_path / "offline", dtype=asked, merge_lora=True)
    live, offline = (
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / each, torch_dtype="auto").state_dict()
        for each in ("live", "offline")
    )
    torch.testing.assert_close(live, offline, atol=0, rtol=0)
    merged = live["model.layers.0.self_attn.q_proj.weight"]
    assert merged.dtype == getattr(torch, expected)
    assert torch.equal(merged, merged.bfloat16().to(merged.dtype)) == (expected == "bfloat16")


@pytest.mark.parametrize("is_nested", [False, True])
def test_layers_that_an_evaluation_on_a_cpu_has_rearranged(tmp_path, is_nested):
    from bitsandbytes import functional

    sizes = {"vocab_size": 101, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(tmp_path / "base")
    model = qlora.adapted(qlora.load(tmp_path / "base", {**NF4, "bnb_4bit_use_double_quant": is_nested}), **QV)
    hfsavefix.save(model, tmp_path / "before", merge_lora=True)
    for weight in (each for each in model.parameters() if hasattr(each, "quant_state")):
        weight.data, _ = functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    hfsavefix.save(model, tmp_path / "after", merge_lora=True)
    # That has rounded the scales to bfloat16.
    torch.testing.assert_close(tensors(tmp_path / "after"), tensors(tmp_path / "before"), atol=5e-4, rtol=0)


def test_a_base_that_another_library_has_quantized_is_refused(tmp_path):
    write_base("llama", tmp_path / "base")
    hfsavefix.save(qlora.adapted(qlora.load(tmp_path / "base", None), **QV), tmp_path / "adapter")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "base")
    config.quantization_config = {"quant_method": "gptq", "bits": 4}
    config.save_pretrained(tmp_path / "base")
    message = refusal(lambda: hfsavefix.recover(tmp_path / "adapter", tmp_path / "merged", merge_lora=True))
    assert "not by bitsandbytes" in message
