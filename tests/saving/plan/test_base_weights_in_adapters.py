"""What an adapter holds of its base, apart from what the optimizer has trained."""

import peft
import pytest
import torch
import transformers
from support import SINGLE, TRANSFORMERS, refusal, tensors

import hfsavefix
from hfsavefix.selftest import models, training

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.stacks("4.39")]
TOKENS = torch.arange(3, 11)[None]


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.write_base("llama", "base")


def lora(*targets, **settings):
    return peft.LoraConfig(r=2, target_modules=list(targets or ["q_proj"]), init_lora_weights=False, **settings)


def adapted(config=None, **loading):
    return peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained("base", **loading), config or lora())


def loaded(folder, **options):
    return peft.PeftModel.from_pretrained(transformers.LlamaForCausalLM.from_pretrained("base"), folder, **options)


def assert_same_answers(first, second):
    torch.testing.assert_close(first.eval()(TOKENS).logits, second.eval()(TOKENS).logits, atol=1e-5, rtol=0)


def of_the_base(folder):
    return {name.removeprefix("base_model.model.") for name in tensors(folder) if "lora_" not in name}


def merge_and_adapt_again(setup, base):
    hfsavefix.apply()
    first = peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained(base), lora())
    first.save_pretrained("first")
    second = peft.get_peft_model(first.merge_and_unload(), lora("v_proj"))
    second.save_pretrained("second")
    served = peft.PeftModel.from_pretrained(transformers.LlamaForCausalLM.from_pretrained(base), "first", "first")
    served.load_adapter("second", "second")
    served.base_model.set_adapter(["first", "second"])
    assert_same_answers(served, second)
    return refusal(lambda: hfsavefix.recover("second", "merged", merge_lora=True))


def test_a_second_adapter_holds_nothing_of_the_first_and_says_that_its_base_has_changed(lab):
    run = lab.run(merge_and_adapt_again, SINGLE)
    assert not of_the_base(lab.folder / "second")
    assert run.logs[0].count("has other weights") == 1 and "other weights" in run.results[0]


def test_a_pooler_that_was_drawn_at_random_is_saved():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=101, **sizes)).save_pretrained("bert")
    load = transformers.BertForSequenceClassification.from_pretrained
    model = peft.get_peft_model(load("bert"), lora("query", task_type="SEQ_CLS"))
    model.save_pretrained("stock")
    with pytest.raises(AssertionError, match="not close"):
        assert_same_answers(peft.PeftModel.from_pretrained(load("bert"), "stock"), model)
    hfsavefix.save(model, "saved")
    assert_same_answers(peft.PeftModel.from_pretrained(load("bert"), "saved"), model)
    hfsavefix.recover("saved", "merged", merge_lora=True)
    assert_same_answers(load("merged"), model)


def test_frozen_weights_that_the_base_has_are_not_added():
    hfsavefix.save(adapted(torch_dtype=torch.bfloat16).float(), "cast")
    merged = adapted()
    merged.base_model.model.model.norm.weight.data += 0.5  # nothing shows that, short of reading the base
    merged.merge_adapter()
    hfsavefix.save(merged, "merged in")
    assert not of_the_base("cast") and not of_the_base("merged in")


def test_a_tied_embedding_loads_through_transformers_too():
    models.write_base("tied", "base")
    model = adapted()
    model.get_input_embeddings().weight.requires_grad_().data += 0.1
    hfsavefix.save(model, "saved")
    assert_same_answers(transformers.AutoModelForCausalLM.from_pretrained("saved"), model)


def test_several_adapters():
    model = adapted()
    model.add_adapter("second", lora("v_proj"))
    model.set_adapter("default")
    model.base_model.model.model.layers[0].self_attn.v_proj.base_layer.weight.requires_grad_().data += 0.1
    hfsavefix.save(model, "saved")
    assert_same_answers(loaded("saved"), model)

    model.set_adapter("second")
    hfsavefix.save(model, "saved")
    assert "with second active" in refusal(lambda: hfsavefix.recover("saved", "merged", merge_lora=True))
    hfsavefix.recover("saved/second", "merged", merge_lora=True)
    assert_same_answers(transformers.LlamaForCausalLM.from_pretrained("merged"), model)
    model.merge_adapter()
    model.base_model.model.model.layers[0].self_attn.v_proj.base_layer.weight.requires_grad_()
    assert "unmerge_adapter()" in refusal(lambda: hfsavefix.save(model, "saved"))


def train_only_the_adapter(setup, base):
    hfsavefix.apply()
    model = models.load(base, "lora").requires_grad_()
    trainer = training.build(setup, base, model=model)
    trainer.optimizer = torch.optim.AdamW([each for name, each in model.named_parameters() if "lora_" in name])
    trainer.train()
    model.save_pretrained("saved")


def test_save_pretrained_asks_the_trainers_optimizer(lab):
    lab.run(train_only_the_adapter, SINGLE)
    assert not of_the_base(lab.folder / "saved")


@pytest.mark.slow
@pytest.mark.skipif(TRANSFORMERS < (4, 57), reason="needs sentence-transformers")
def test_a_sentence_transformer_keeps_its_other_modules_in_a_merge():
    library = pytest.importorskip("sentence_transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=101, **sizes)).save_pretrained("bert")
    models.tokenizer().save_pretrained("bert")
    model = library.SentenceTransformer("bert", device="cpu").append(
        pytest.importorskip("sentence_transformers.models").Dense(16, 4)
    )
    model.add_adapter(lora("query"))
    model.save("saved")
    assert "recover FOLDER" in refusal(lambda: hfsavefix.save(model, "live", merge_lora=True))
    hfsavefix.recover("saved", "merged", merge_lora=True)
    merged = library.SentenceTransformer("merged", device="cpu")
    torch.testing.assert_close(merged.encode(["w5 w9"]), model.encode(["w5 w9"]), atol=1e-5, rtol=0)


def test_a_trained_bias_is_saved_while_the_adapter_is_merged_in():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=101, attention_bias=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    model = adapted(lora(bias="all"))
    model.base_model.model.model.layers[0].self_attn.q_proj.base_layer.bias.data += 0.5
    model.merge_adapter()
    hfsavefix.save(model, "saved")
    assert_same_answers(loaded("saved"), model)


def test_a_frozen_layer_that_the_script_has_wrapped_is_not_added(tmp_path):
    models.write_base("llama", tmp_path / "base")
    model = models.load(tmp_path / "base", "full")
    model.lm_head = torch.nn.Sequential(model.lm_head)
    hfsavefix.save(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])), tmp_path / "saved")
    assert all("lora_" in name for name in tensors(tmp_path / "saved"))


def test_a_vision_tower_is_not_taken_for_resized():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(text_config=sizes, vision_config={**sizes, "image_size": 8, "patch_size": 4})
    transformers.CLIPModel(config).save_pretrained("clip")
    hfsavefix.save(peft.get_peft_model(transformers.CLIPVisionModel.from_pretrained("clip"), lora()), "saved")
    assert not of_the_base("saved")
