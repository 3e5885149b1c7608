"""transformers 5 drops a prefix from the names of many published models on loading, and restores it on saving."""

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import TRANSFORMERS, tensors

import hfsavefix

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(TRANSFORMERS < (5,), reason="its loader drops no prefix"),
    pytest.mark.filterwarnings("ignore"),
]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 32, "num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 32}
TOKENS = torch.arange(3, 11)[None]


def gemma3():
    """Writes the tower under `vision_model`, as transformers 4 did."""
    vision = {**SIZES, "num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=TEXT, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained("base")
    old = {name.replace("tower.", "tower.vision_model."): each.clone() for name, each in tensors("base").items()}
    safetensors.torch.save_file(old, "base/model.safetensors", {"format": "pt"})


def qwen3_5():
    """`AutoModelForCausalLM` loads only its language model."""
    text, vision = {**TEXT, "layer_types": ["full_attention"]}, {"depth": 1, "hidden_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=text, vision_config={**vision, "intermediate_size": 16})
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained("base")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def adapted(base, **settings):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **settings)
    return peft.get_peft_model(base, config)


def test_a_tuned_model_passes_the_check_and_is_recovered():
    gemma3()
    hfsavefix.save(transformers.AutoModelForCausalLM.from_pretrained("base"), "saved")
    assert tensors("saved").keys() == tensors("base").keys()
    report = hfsavefix.check("saved", base="base")
    assert report.ok and not report.only_in_base
    hfsavefix.recover("saved/model.safetensors", "recovered", base="base")
    assert tensors("recovered").keys() == tensors("base").keys()


@pytest.mark.parametrize("is_quantized", [False, True], ids=["LoRA", "QLoRA"])
@pytest.mark.parametrize("write_base", [gemma3, qwen3_5])
def test_an_adapter_holds_nothing_of_the_base_and_merges_under_its_names(write_base, is_quantized):
    write_base()
    loading = {}
    if is_quantized:
        pytest.importorskip("bitsandbytes")
        loading = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained("base", **loading)).train()
    hfsavefix.save(model, "adapter")
    assert all("lora_" in name for name in tensors("adapter"))

    hfsavefix.save(model, "live", merge_lora=True)
    hfsavefix.recover("adapter", "from files", merge_lora=True)
    for folder in ("live", "from files"):
        assert tensors(folder).keys() <= tensors("base").keys() and hfsavefix.check(folder).ok
        merged = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits, atol=1e-5, rtol=0)


def test_a_setting_of_the_language_model_reaches_its_merge():
    qwen3_5()
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained("base"), task_type="CAUSAL_LM")
    model.config.max_position_embeddings = 77
    hfsavefix.save(model, "adapter")
    hfsavefix.recover("adapter", "merged", merge_lora=True)
    assert transformers.AutoConfig.from_pretrained("merged").max_position_embeddings == 77


def test_layers_under_other_names_are_not_taken_for_missing():
    text = {**TEXT, "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained("base")
    hfsavefix.save(adapted(transformers.AutoModel.from_pretrained("base")), "adapter")
    assert all("lora_" in name for name in tensors("adapter"))


@pytest.mark.parametrize("targets", [["q_proj"], r".*language_model.*q_proj"])
def test_an_adapter_of_the_whole_is_merged_into_the_whole(targets):
    qwen3_5()
    config = peft.LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained("base"), config)
    model.save_pretrained("adapter")
    hfsavefix.recover("adapter", "merged", merge_lora=True)
    assert tensors("merged").keys() == tensors("base").keys()
    merged = transformers.AutoModelForImageTextToText.from_pretrained("merged")
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits, atol=1e-5, rtol=0)
