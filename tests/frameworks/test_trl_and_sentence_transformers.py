"""The real trainers and models of libraries that build on transformers."""

import importlib.util

import pytest
import torch
import transformers
from support import CHECKPOINTS, SHARDED, SINGLE, named, tensors

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
TEXTS = [f"w{n} w{n + 1} w{n + 2} w9" for n in range(3, 15)]


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"{package} is not installed")


def train_with_trl(setup, base):
    import datasets
    import trl

    hfsavefix.apply()
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    options = {"model": models.load(base, setup.tuning), "train_dataset": rows}
    if hasattr(trl, "SFTConfig"):
        args = training.arguments(setup, trl.SFTConfig, **CHECKPOINTS, bf16=False, gradient_checkpointing=False)
        if hasattr(args, "loss_type"):
            args.loss_type = "nll"
        trainer = trl.SFTTrainer(args=args, processing_class=models.tokenizer(), **options)
    else:
        args = training.arguments(setup, **CHECKPOINTS)
        trainer = trl.SFTTrainer(args=args, tokenizer=models.tokenizer(), dataset_text_field="text", **options)
    if setup.tuning != "full":
        training.fill_both_parameter_groups(trainer)
    trainer.train()
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return training.is_sharded(trainer, base)


@needs("trl")
@pytest.mark.parametrize("setup", [*SHARDED, *named({"zero3-lora": Setup("zero3", tuning="lora-head")})])
@pytest.mark.stacks("4.39")
def test_trl_sft_trainer(lab, setup):
    assert lab.run(train_with_trl, setup).results[0]
    lab.assert_loads_as_live(setup)
    assert (lab.folder / "saved/tokenizer.json").exists()


def write_an_encoder(base):
    transformers.AutoModel.from_pretrained(base).save_pretrained("encoder")
    models.tokenizer().save_pretrained("encoder")


def train_a_sentence_transformer(setup, base):
    import datasets
    import sentence_transformers as library
    from sentence_transformers.losses import CosineSimilarityLoss

    hfsavefix.apply()
    # On 4.57 stock's ZeRO-3 checkpoint hangs: the model card runs the model, on rank 0 alone.
    checkpoints = {} if setup.backend == "zero3" else CHECKPOINTS
    model = library.SentenceTransformer("encoder", device="cpu")
    trainer = library.SentenceTransformerTrainer(
        model=model,
        args=training.arguments(setup, library.SentenceTransformerTrainingArguments, **checkpoints),
        train_dataset=datasets.Dataset.from_dict({"a": TEXTS, "b": TEXTS[::-1], "score": [0.0, 1.0] * 6}),
        loss=CosineSimilarityLoss(model),
    )
    trainer.train()
    trainer.save_model("saved")
    with torch.no_grad():
        features = dict(models.tokenizer()(TEXTS[:4], return_tensors="pt", return_token_type_ids=False))
        return training.is_sharded(trainer, "encoder"), trainer.model_wrapped(features)["sentence_embedding"].tolist()


def embed(saved):
    import sentence_transformers

    return sentence_transformers.SentenceTransformer(saved, device="cpu").encode(TEXTS[:4]).tolist()


@needs("sentence_transformers")
@pytest.mark.parametrize("setup", [*named({"ddp": Setup("ddp")}), *SHARDED])
def test_sentence_transformers(lab, setup):
    lab.launcher.call(
        "test_trl_and_sentence_transformers:write_an_encoder", lab.folder, base=lab.base(setup)
    ).checked()
    sharded, live = lab.run(train_a_sentence_transformer, setup).results[0]
    assert sharded == (setup.backend != "ddp")
    loaded = lab.launcher.call(f"{__name__}:embed", lab.folder, saved="saved").checked().results[0]
    torch.testing.assert_close(torch.tensor(loaded), torch.tensor(live))


def save_quantized(setup, base, with_adapter):
    import peft

    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization)
    if with_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        trainer = training.build(setup, base, model=model)
        training.fill_both_parameter_groups(trainer)
        trainer.train()
    else:
        model._hf_peft_config_loaded = True  # Trainer refuses a model with nothing to train
        trainer = training.build(setup, base, model=model)
        model._hf_peft_config_loaded = False
    trainer.save_model("stock")
    hfsavefix.apply()
    trainer.save_model("saved")


@needs("bitsandbytes")
@pytest.mark.parametrize(
    ("setup", "with_adapter"),
    [(SINGLE, False), (Setup("ddp"), True), (Setup("zero2"), True)],
    ids=["whole", "ddp", "zero2"],
)
@pytest.mark.long(cases=["ddp"])
def test_four_bit_models_are_saved_as_stock_saves_them(lab, setup, with_adapter):
    lab.run(save_quantized, setup, with_adapter=with_adapter)
    torch.testing.assert_close(tensors(lab.folder / "saved"), tensors(lab.folder / "stock"), atol=0, rtol=0)
    assert hfsavefix.check(lab.folder / "saved", deep=True).ok


def resume_with_a_softmax_loss(setup, base):
    import datasets
    import sentence_transformers as library
    from sentence_transformers.losses import SoftmaxLoss

    def head_after(resume):
        torch.manual_seed(0)
        model = library.SentenceTransformer("encoder", device="cpu")
        loss = SoftmaxLoss(model, 16, 2)
        library.SentenceTransformerTrainer(
            model=model,
            args=training.arguments(setup, library.SentenceTransformerTrainingArguments, **CHECKPOINTS),
            train_dataset=datasets.Dataset.from_dict({"a": TEXTS, "b": TEXTS[::-1], "label": [0, 1] * 6}),
            loss=loss,
        ).train(resume)
        return loss.classifier.weight

    write_an_encoder(base)
    assert not torch.allclose(head_after(None), head_after("run/checkpoint-1"), atol=1e-6)
    hfsavefix.apply()
    torch.testing.assert_close(head_after(None), head_after("run/checkpoint-1"), atol=1e-7, rtol=0)


@needs("sentence_transformers")
def test_the_head_of_a_softmax_loss_is_resumed(lab):
    lab.run(resume_with_a_softmax_loss, SINGLE)
