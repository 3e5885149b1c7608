"""Ties, settings and vocabularies: `check` says sound if a fresh process computes what the live model did."""

import subprocess
import sys

import peft
import pytest
import torch
import transformers
from support import TRANSFORMERS, read_json
from support.model_folders import adapted, codes, edit, llama, lora, rewrite, trained

import hfsavefix
from hfsavefix.selftest import models

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.stacks("4.57")]

LOADER = """
import json, pathlib, sys
import peft, torch, transformers

def loads(folder):
    live = torch.load(folder.with_name("live.pt"))
    kind, base = getattr(transformers, live["class"]), folder.with_name("base")
    model = kind.from_pretrained(base if base.exists() else folder)
    if live["rows"]:
        model.resize_token_embeddings(live["rows"])
    if base.exists():
        model = peft.PeftModel.from_pretrained(model, str(folder))
    if (folder / "tokenizer_config.json").exists():
        ids = transformers.AutoTokenizer.from_pretrained(folder)(["w3 new w5", "w3"], padding=True)["input_ids"]
        model.get_input_embeddings()(torch.tensor(ids))
    return torch.allclose(model.eval()(**live["inputs"]).logits, live["logits"], atol=1e-5)

verdicts = {}
for folder in pathlib.Path(sys.argv[1]).glob("*/model"):
    try:
        verdicts[folder.parent.name] = loads(folder)
    except Exception:
        verdicts[folder.parent.name] = False
assert "hfsavefix" not in sys.modules
pathlib.Path(sys.argv[1], "verdicts.json").write_text(json.dumps(verdicts))
"""
SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SEQ2SEQ = {"vocab_size": 32, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
T5 = {"vocab_size": 32, "d_model": 16, "num_layers": 1, "d_ff": 8, "d_kv": 4}
IS_4, LOADS_ON_META = TRANSFORMERS < (5,), (4, 51) <= TRANSFORMERS < (5,)


def tiny(name, sizes, **settings):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return trained(kind(kind.config_class(**sizes, **settings)), 0)


def save(model, folder, rows=None, **options):
    model.save_pretrained(folder, **options)
    inputs = {"input_ids": torch.tensor([[3, 5, 7, 11, 13, 17]])}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    name = type(model.get_base_model() if isinstance(model, peft.PeftModel) else model).__name__
    live = {"class": name, "rows": rows, "inputs": inputs, "logits": model(**inputs).logits.detach()}
    torch.save(live, folder.with_name("live.pt"))


def untied(name, sizes):
    return lambda folder: save(tiny(name, sizes, tie_word_embeddings=False), folder)


def kept_as(name, sizes, usual, other):
    def write(folder):
        save(tiny(name, sizes, tie_word_embeddings=True), folder)
        rewrite(folder / "model.safetensors", lambda state: {n.replace(usual, other): t for n, t in state.items()})

    return write


def tied_by_the_config_alone(folder):
    save(llama(), folder)
    edit(folder / "config.json", tie_word_embeddings=True)


def as_5_writes(name, parameters, **settings):
    def write(folder):
        save(tiny(name, SMALL, **settings), folder)
        if IS_4:
            rope = {"rope_type": "default", "rope_theta": 10000.0, **parameters}
            old = [*settings, "rope_theta", "rope_scaling", "partial_rotary_factor", "rotary_pct", "rotary_emb_base"]
            edit(folder / "config.json", drop=old, rope_parameters=rope, transformers_version="5.0.0")

    return write


def t5_as_5_writes(folder):
    save(tiny("T5ForConditionalGeneration", T5, tie_word_embeddings=False), folder)
    edit(folder / "config.json", tie_word_embeddings=True, scale_decoder_outputs=False, transformers_version="5.0.0")


def tokenizer_as_5_writes(folder):
    with_tokens(folder)
    edit(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")


def with_tokens(folder, model=None, words=(), rows=None, special=None, **options):
    tokenizer = models.tokenizer()
    tokenizer.add_tokens(list(words))
    tokenizer.add_special_tokens(special or {})
    save(model or llama(), folder, rows, **options)
    tokenizer.save_pretrained(folder)


def adapter(words, rows=None, tied=False, embeddings="auto", **settings):
    def write(folder):
        llama(tie_word_embeddings=tied).save_pretrained(folder.with_name("base"))
        model = adapted(folder.with_name("base"), lora(**settings), vocabulary=rows)
        with_tokens(folder, model, words, rows, save_embedding_layers=embeddings)

    return write


TIE, NEWER, TOKENS = ["broken-tie"] * LOADS_ON_META, ["bad-config"] * IS_4, ["extra-tokens"]
LINEAR = {"type": "linear", "factor": 4.0}
# name: (how it is written, the problems)
CASES = {
    "untied BART": (untied("BartForConditionalGeneration", SEQ2SEQ), TIE),
    "untied M2M100": (untied("M2M100ForConditionalGeneration", SEQ2SEQ), TIE),
    "untied Pegasus": (untied("PegasusForConditionalGeneration", SEQ2SEQ), []),
    "untied T5": (untied("T5ForConditionalGeneration", T5), []),
    "only the head": (kept_as("LlamaForCausalLM", SMALL, "model.embed_tokens", "lm_head"), TIE),
    "only the encoder's": (kept_as("T5ForConditionalGeneration", T5, "shared", "encoder.embed_tokens"), []),
    "tied but different": (tied_by_the_config_alone, NEWER),
    "usual theta": (as_5_writes("LlamaForCausalLM", {}), []),
    "theta": (as_5_writes("LlamaForCausalLM", {"rope_theta": 50.0}, rope_theta=50.0), NEWER),
    "scaling": (as_5_writes("LlamaForCausalLM", {**LINEAR, "rope_type": "linear"}, rope_scaling=dict(LINEAR)), NEWER),
    "fraction": (as_5_writes("GPTNeoXForCausalLM", {"partial_rotary_factor": 0.5}, rotary_pct=0.5), NEWER),
    "T5's scale": (t5_as_5_writes, NEWER * 2),
    "tokenizer's class": (tokenizer_as_5_writes, NEWER),
    "added word": (lambda folder: with_tokens(folder, words=["new"]), TOKENS),
    "added padding": (lambda folder: with_tokens(folder, special={"pad_token": "[PAD]"}), TOKENS),
    "added mask": (lambda folder: with_tokens(folder, special={"mask_token": "<mask>"}), []),
    "spare rows": (lambda folder: with_tokens(folder, llama(vocab_size=128), ["new"]), []),
    "short base": (adapter(["new"]), TOKENS),
    "resized adapter": (adapter(["new"], 102, embeddings=True), []),
    "short adapter": (adapter(["other", "new"], 102, embeddings=True), TOKENS),
    "short module": (adapter(["other", "new"], 102, modules_to_save=["embed_tokens", "lm_head"]), TOKENS),
}
if hasattr(peft.LoraConfig, "trainable_token_indices"):
    CASES["trained tokens"] = (adapter(["new"], 102, tied=True, trainable_token_indices=[101]), [])


@pytest.mark.slow
def test_check_has_the_loaders_verdict(tmp_path):
    for name, (write, _) in CASES.items():
        write(tmp_path / name / "model")
    subprocess.run([sys.executable, "-c", LOADER, tmp_path], check=True, timeout=300)
    expected = {name: problems for name, (_, problems) in CASES.items()}
    assert read_json(tmp_path / "verdicts.json") == {name: not problems for name, problems in expected.items()}
    assert {name: codes(tmp_path / name / "model") for name in CASES} == expected


def test_both_numbers_are_given_and_the_weights_are_still_recovered(tmp_path):
    with_tokens(tmp_path / "model", words=["new", "newer"])
    report = hfsavefix.check(tmp_path / "model")
    assert "103 tokens" in str(report) and "101 rows" in str(report) and "resize_token_embeddings" in report.remedy
    hfsavefix.recover(tmp_path / "model", tmp_path / "saved")


def test_a_special_token_without_a_row_matters_once_a_template_emits_it(tmp_path):
    with_tokens(tmp_path / "model", special={"additional_special_tokens": ["<turn>"]})
    report = hfsavefix.check(tmp_path / "model")
    assert report.ok and "102 tokens" in report.notes[0] and "<turn>" in report.notes[0]
    edit(tmp_path / "model/tokenizer_config.json", chat_template="<turn>{{ messages[0].content }}")
    assert codes(tmp_path / "model") == ["extra-tokens"]


def test_a_vocabulary_without_a_tokenizer_config_is_loaded_by_the_models_type(tmp_path):
    tiny("BertForMaskedLM", SMALL).save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(27))]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    assert not hfsavefix.check(tmp_path).notes
    (tmp_path / "vocab.txt").write_text("\n".join([*words, "new"]))
    assert codes(tmp_path) == ["extra-tokens"]


def test_a_tokenizers_remote_code_is_never_run(tmp_path):
    with_tokens(tmp_path / "model", words=["new"])
    edit(tmp_path / "model/tokenizer_config.json", auto_map={"AutoTokenizer": ["code.Own", None]})
    (tmp_path / "model/code.py").write_text("raise SystemExit('it ran')")
    report = hfsavefix.check(tmp_path / "model")
    assert report.ok and "Skipped loading the tokenizer and comparing" in report.notes[0]


def test_a_multimodal_models_text_config(tmp_path):
    models.write_base("llava", tmp_path)
    config = read_json(tmp_path / "config.json")
    tokenizer = models.tokenizer()
    tokenizer.add_tokens([f"x{number}" for number in range(len(tokenizer), config["text_config"]["vocab_size"])])
    tokenizer.save_pretrained(tmp_path)
    assert not hfsavefix.check(tmp_path).notes
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained(tmp_path)
    assert codes(tmp_path) == ["extra-tokens"]


@pytest.mark.skipif(not IS_4, reason="transformers 5 reads its own settings")
def test_the_settings_that_are_asked_for_mend_a_nested_config(tmp_path):
    models.write_base("llava", tmp_path)
    text = read_json(tmp_path / "config.json")["text_config"] | {"rope_parameters": {"rope_theta": 50.0}, "novel": 1}
    edit(tmp_path / "config.json", text_config=text, transformers_version="5.0.0")
    report = hfsavefix.check(tmp_path)
    assert "set text_config.rope_theta to 50.0" in report.problems[0].message and "text_config.novel" in str(report)
    edit(tmp_path / "config.json", text_config=text | {"rope_theta": 50.0})
    assert hfsavefix.check(tmp_path).ok


@pytest.mark.parametrize("name", ["untied BART", "only the head"])
def test_recover_mends_a_broken_tie(tmp_path, name):
    CASES[name][0](tmp_path / "model")
    hfsavefix.recover(tmp_path / "model", tmp_path / "saved")
    live = torch.load(tmp_path / "live.pt")
    model = getattr(transformers, live["class"]).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(model(**live["inputs"]).logits, live["logits"])
