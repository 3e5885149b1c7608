"""A merge, live or offline, is the model that it was made from: its ties, its settings, and its base."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import TRANSFORMERS, read_json, refusal, tensors

import hfsavefix
from hfsavefix.selftest import models

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.stacks("4.39", "4.57")]
TOKENS = torch.arange(3, 11)[None]


def create(kind):
    if kind == "bart":
        sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
        config = transformers.BartConfig(vocab_size=101, d_model=16, encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes)
        return transformers.BartForConditionalGeneration(config)
    return models.create("t5" if kind == "flan" else kind)


def write_base(kind, folder):
    model = create(kind)
    model.save_pretrained(folder)
    if kind == "flan":  # as published: the head is a tensor of its own, and is not scaled
        add_tensors(folder, {"lm_head.weight": torch.randn(101, 16)})
        edit(folder / "config.json", tie_word_embeddings=False, scale_decoder_outputs=None)
    return type(model)


def add_tensors(folder, more):
    weights = {name: tensor.clone() for name, tensor in tensors(folder).items()}
    safetensors.torch.save_file({**weights, **more}, folder / "model.safetensors", {"format": "pt"})


def edit(path, **values):
    """None removes a key."""
    content = {**read_json(path), **values}
    path.write_text(json.dumps({key: value for key, value in content.items() if values.get(key, 0) is not None}))


def adapted(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], **settings}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 5
    return model.eval()


def merges(model, folder):
    hfsavefix.save(model, folder / "live", merge_lora=True)
    hfsavefix.save(model, folder / "adapter")
    hfsavefix.recover(folder / "adapter", folder / "offline", merge_lora=True)
    return folder / "live", folder / "offline"


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(input_ids=tokens, labels=tokens).logits


TIES = {
    "FLAN-T5": ("flan", {"target_modules": ["q", "v"]}),
    "FLAN-T5, head": ("flan", {"target_modules": ["q", "lm_head"]}),
    "T5, head saved": ("t5", {"target_modules": ["q"], "modules_to_save": ["lm_head"]}),
    "T5, head": ("t5", {"target_modules": ["lm_head"]}),
    "BART, head saved": ("bart", {"modules_to_save": ["lm_head"]}),
    "embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "head": ("tied", {"target_modules": ["lm_head"]}),
    "both": ("tied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "embedding saved": ("tied", {"modules_to_save": ["embed_tokens"]}),
}
if "ensure_weight_tying" in vars(peft.LoraConfig()) and TRANSFORMERS >= (5,):
    TIES["kept tied"] = ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True})
    TIES["saved, kept tied"] = ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True})


@pytest.mark.parametrize("case", TIES)
def test_a_merge_that_parts_tied_tensors_answers_as_the_live_model(tmp_path, case):
    kind, settings = TIES[case]
    model_class = write_base(kind, tmp_path / "base")
    model = adapted(model_class.from_pretrained(tmp_path / "base"), **settings)
    for folder in merges(model, tmp_path):
        loaded, report = model_class.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"] and hfsavefix.check(folder).ok
        torch.testing.assert_close(logits(loaded), logits(model), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["MT5", "UMT5", "LongT5", "SwitchTransformers"])
def test_the_output_scale_of_t5s_kin_goes_into_the_head(tmp_path, family):
    model_class = getattr(transformers, f"{family}ForConditionalGeneration")
    sizes = {"vocab_size": 101, "d_model": 16, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_decoder_layers": 1}
    config = model_class.config_class(**sizes, tie_word_embeddings=True, decoder_start_token_id=0, num_experts=2)
    model_class(config).save_pretrained(tmp_path / "base")
    model = adapted(model_class.from_pretrained(tmp_path / "base"), target_modules=["lm_head"])
    for folder in merges(model, tmp_path):
        torch.testing.assert_close(logits(model_class.from_pretrained(folder)), logits(model), atol=2e-5, rtol=1e-4)


def test_a_subclass_of_t5_keeps_its_output_scale(tmp_path):
    class Own(transformers.T5ForConditionalGeneration):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model_class = write_base("t5", tmp_path / "base")
    model = adapted(Own.from_pretrained(tmp_path / "base"), target_modules=["lm_head"])
    hfsavefix.save(model, tmp_path / "live", merge_lora=True)
    loaded = model_class.from_pretrained(tmp_path / "live")
    torch.testing.assert_close(logits(loaded), logits(model), atol=2e-5, rtol=1e-4)


def test_a_tie_that_the_loader_would_not_make_again_is_saved_under_each_name(tmp_path):
    model = create("bart").eval()
    model.config.tie_word_embeddings = False
    hfsavefix.save(model, tmp_path)
    torch.testing.assert_close(logits(type(model).from_pretrained(tmp_path)), logits(model))


@pytest.mark.slow
@pytest.mark.hub
def test_the_published_flan_t5(tmp_path):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    model = adapted(model, target_modules=["v"], task_type="SEQ_2_SEQ_LM")
    for folder in merges(model, tmp_path):
        loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        torch.testing.assert_close(logits(loaded), logits(model), atol=1e-2, rtol=1e-3)


def test_the_bases_files_are_kept_but_for_what_the_run_changed(tmp_path):
    base, draft = tmp_path / "base", {"mtp.fc.weight": torch.randn(3, 2)}
    write_base("llama", base)
    add_tensors(base, draft)
    edit(
        base / "config.json", rope_parameters=None, rope_theta=500.0, use_cache=True, own_setting=[1]
    )  # as 4.x writes
    edit(base / "generation_config.json", use_cache=None)
    model = transformers.LlamaForCausalLM.from_pretrained(base)
    model.config.use_cache, model.config.eos_token_id = False, 7
    model.generation_config.eos_token_id = [7, 9]
    for folder in merges(adapted(model), tmp_path):
        assert read_json(folder / "config.json") == {**read_json(base / "config.json"), "eos_token_id": 7}
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [7, 9]
        assert torch.equal(tensors(folder)["mtp.fc.weight"], draft["mtp.fc.weight"])
    assert "use_cache" not in read_json(tmp_path / "offline/generation_config.json")

    hfsavefix.recover(tmp_path / "adapter", tmp_path / "copy")
    hfsavefix.recover(tmp_path / "copy", tmp_path / "again", merge_lora=True)
    assert read_json(tmp_path / "again/config.json")["eos_token_id"] == 7


def test_the_labels_are_the_runs(tmp_path):
    write_base("llama", tmp_path / "base")
    labels = {0: "no", 1: "yes", 2: "maybe"}
    model = transformers.LlamaForSequenceClassification.from_pretrained(tmp_path / "base", id2label=labels)
    for folder in merges(adapted(model, task_type="SEQ_CLS"), tmp_path):
        assert transformers.AutoModelForSequenceClassification.from_pretrained(folder).config.id2label == labels
        assert "lm_head.weight" not in tensors(folder)


def test_a_speech_models_language_is_the_runs(tmp_path):
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.WhisperConfig(d_model=4, **sizes)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    edit(tmp_path / "base/generation_config.json", _from_model_config=None)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path / "base")
    model.generation_config.language = "hindi"
    for folder in merges(adapted(model), tmp_path):
        assert transformers.GenerationConfig.from_pretrained(folder).language == "hindi"


def test_a_base_that_was_overwritten_is_refused_unless_it_is_named(tmp_path, caplog):
    base, adapter, merged = (tmp_path / name for name in ("base", "adapter", "merged"))
    model = write_base("llama", base).from_pretrained(base)
    hfsavefix.save(adapted(type(model).from_pretrained(base)), adapter)
    hfsavefix.save(model, base, max_shard_size="10KB")  # the same weights in other files
    hfsavefix.recover(adapter, tmp_path / "same", merge_lora=True)

    model.model.layers[1].self_attn.v_proj.weight.data += 1e-3
    hfsavefix.save(model, base)
    assert "other weights" in refusal(lambda: hfsavefix.recover(adapter, merged, merge_lora=True))
    assert not merged.exists()
    hfsavefix.recover(adapter, merged, base, merge_lora=True)
    assert "other weights" in caplog.text and hfsavefix.check(merged).ok
