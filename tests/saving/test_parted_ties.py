"""A config that ties two different tensors loads as another model on transformers 4."""

import peft
import pytest
import torch
import transformers
from support import TRANSFORMERS, read_json, refusal

import hfsavefix
from hfsavefix.selftest import models

pytestmark = [
    pytest.mark.skipif(TRANSFORMERS >= (5,), reason="its loader keeps both tensors"),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.stacks("4.39", "4.57"),
]


@pytest.fixture(autouse=True)
def reverted():
    yield
    hfsavefix.revert()


def merged(kind, tables):
    model = models.create(kind)
    config = peft.LoraConfig(target_modules=["q_proj", "q"], modules_to_save=tables)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 5 * parameter.requires_grad
    model = model.merge_and_unload()
    model.config.tie_word_embeddings = True  # some releases of PEFT change that
    return model.eval()


def loads_as(model, folder):
    batch = models.batch("llama")
    return torch.equal(type(model).from_pretrained(folder)(**batch).logits, model(**batch).logits)


def with_a_trainer(model, folder):
    transformers.Trainer(model, transformers.TrainingArguments(folder, report_to=[], use_cpu=True)).save_model()


@pytest.mark.parametrize(
    "save",
    [lambda model, folder: model.save_pretrained(folder), with_a_trainer, hfsavefix.save],
    ids=["save_pretrained", "save_model", "save"],
)
def test_a_merge_with_both_tables_is_saved_untied(tmp_path, save):
    model = merged("tied", ["embed_tokens", "lm_head"])
    model.save_pretrained(tmp_path / "stock")
    assert not loads_as(model, tmp_path / "stock")
    hfsavefix.apply()
    save(model, str(tmp_path / "saved"))
    assert loads_as(model, tmp_path / "saved") and hfsavefix.check(tmp_path / "saved").ok


def test_the_live_config_stays_tied(tmp_path):
    hfsavefix.apply()
    model = merged("tied", ["lm_head"])
    model.save_pretrained(tmp_path / "parted")
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "tied again")
    assert loads_as(model, tmp_path / "tied again")


def test_a_state_dict_that_is_tied_is_saved_as_on_stock(tmp_path):
    hfsavefix.apply()
    other = models.create("tied").eval()
    merged("tied", ["lm_head"]).save_pretrained(tmp_path, state_dict=other.state_dict())
    assert loads_as(other, tmp_path)


def test_a_copy_with_the_same_values_stays_tied(tmp_path):
    hfsavefix.apply()
    model = models.create("tied")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.save_pretrained(tmp_path)
    assert read_json(tmp_path / "config.json").get("tie_word_embeddings", True)


@pytest.mark.parametrize("table", ["lm_head", "embed_tokens"] if TRANSFORMERS >= (4, 57) else ["lm_head"])
def test_t5_is_refused_since_its_config_cannot_untie_just_that(tmp_path, table):
    hfsavefix.apply()
    model = merged("t5", [table])
    assert "merge_lora=True" in refusal(lambda: model.save_pretrained(tmp_path / "saved"))
    assert model.config.tie_word_embeddings and not (tmp_path / "saved").exists()


def bart(**settings):
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    config = transformers.BartConfig(vocab_size=101, **sizes, **heads, **settings)
    return transformers.BartForConditionalGeneration(config).eval()


def test_bart_is_refused_unless_it_loads_right(tmp_path):
    hfsavefix.apply()
    model = bart()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    if TRANSFORMERS >= (4, 51):  # whose loader would leave the encoder's embeddings empty
        assert "merge_lora=True" in refusal(lambda: model.save_pretrained(tmp_path))
    else:
        model.save_pretrained(tmp_path)
        assert loads_as(model, tmp_path)


def test_a_bart_that_was_loaded_untied_is_saved_as_on_stock(tmp_path):
    model = bart(tie_word_embeddings=False)
    model.save_pretrained(tmp_path / "base", state_dict={n: each.clone() for n, each in model.state_dict().items()})
    model = type(model).from_pretrained(tmp_path / "base")
    model.model.encoder.embed_tokens.weight.data += 1
    hfsavefix.apply()
    model.save_pretrained(tmp_path / "saved")
    assert loads_as(model, tmp_path / "saved")


def test_a_model_that_never_ties_is_saved_as_on_stock(tmp_path):
    class Own(transformers.LlamaForCausalLM):
        def __init__(self, config, needed):
            super().__init__(config)

        def tie_weights(self):
            pass

    hfsavefix.apply()
    Own(models.create("tied").config, needed=1).save_pretrained(tmp_path)
    assert read_json(tmp_path / "config.json").get("tie_word_embeddings", True)
