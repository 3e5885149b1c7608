"""Nothing that was trained is dropped: the folder, loaded by stock libraries, answers as the live model does."""

import copy

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import CHECKPOINTS, SINGLE, TRANSFORMERS, named, tensors, trained

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup

NORM, HEAD = "base_model.model.model.norm.weight", "base_model.model.lm_head.weight"


def with_unfrozen(base, tuning="lora"):
    model = models.load(base, tuning)
    for name, parameter in model.named_parameters():
        if name.endswith(("norm.weight", "lm_head.weight", "0.self_attn.q_proj.base_layer.weight")):
            parameter.requires_grad_()
    return model


def train_unfrozen(setup, base):
    class Overrides(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)

    hfsavefix.apply()
    trainer = trained(setup, base, model=with_unfrozen(base, setup.tuning), **CHECKPOINTS)
    training.record_logits(trainer, setup)
    trainer.model.save_pretrained("pretrained")
    hfsavefix.save(trainer, "merged", merge_lora=True)
    trainer.model.requires_grad_(False)  # only the optimizer knows now
    trainer.save_model("saved")
    trainer.__class__ = Overrides
    trainer.save_model("overridden")
    return training.is_sharded(trainer, base)


@pytest.mark.parametrize(
    "setup",
    named(
        {"single": Setup("single", ranks=1, tuning="lora")},
        {
            "added": Setup("ddp", tuning="lora-added"),
            "fsdp1": Setup("fsdp1", tuning="lora"),
            "fsdp2": Setup("fsdp2", tuning="lora"),
            "zero2": Setup("zero2", tuning="lora"),
            "zero3": Setup("zero3", tuning="lora"),
        },
    ),
)
@pytest.mark.stacks("4.39", cases=["single", "fsdp1"])
def test_weights_that_were_unfrozen_by_hand_are_in_the_adapter(lab, setup):
    is_sharded = lab.run(train_unfrozen, setup).results[0]
    assert is_sharded == (setup.backend in ("fsdp1", "fsdp2", "zero3"))
    hfsavefix.recover(lab.folder / "run", lab.folder / "offline", merge_lora=True)
    for folder in ("saved", "merged", "offline"):
        lab.assert_loads_as_live(setup, folder)
    saved = tensors(lab.folder / "saved")
    assert len([name for name in saved if "lora_" not in name]) == 7
    for folder in ("pretrained", "overridden", "run/checkpoint-2"):
        torch.testing.assert_close(tensors(lab.folder / folder), saved, atol=0, rtol=0)
    assert hfsavefix.check(lab.folder / "saved", deep=True).ok


def save_by_choice(setup, base):
    model = with_unfrozen(base)
    model.save_pretrained("stock")
    hfsavefix.apply()
    model.save_pretrained("chosen", state_dict={n: t for n, t in model.state_dict().items() if "lora_" in n})
    model.save_pretrained("everything", state_dict=model.state_dict())
    model.save_pretrained("no embeddings", save_embedding_layers=False)
    model.save_pretrained("bin", safe_serialization=False)

    def save_with(parameters, folder):
        trainer = training.build(setup, base, model=model)
        trainer.optimizer = torch.optim.AdamW(parameters)
        hfsavefix.save(trainer, folder)

    save_with([p for name, p in model.named_parameters() if "lora_" in name], "not optimized")
    save_with(model.parameters(), "frozen ones too")


def test_the_callers_choice_and_the_optimizer_decide(lab):
    lab.run(save_by_choice, SINGLE)
    stock, everything = (tensors(lab.folder / folder).keys() for folder in ("stock", "everything"))
    assert NORM not in stock and len(everything - stock) == 7
    expected = {"chosen": stock, "not optimized": stock, "no embeddings": everything - {HEAD}}
    for folder, names in {**expected, "frozen ones too": everything}.items():
        assert tensors(lab.folder / folder).keys() == names, folder
    assert torch.load(lab.folder / "bin/adapter_model.bin", weights_only=True).keys() == everything


def test_batch_norms_statistics_are_in_the_adapter(tmp_path):
    models.create("resnet").save_pretrained(tmp_path / "base")
    base = transformers.ResNetForImageClassification.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, target_modules=["convolution"]))
    model.train()(**models.batch("resnet"))
    hfsavefix.save(model, tmp_path / "saved")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "saved")
    assert torch.equal(loaded(**models.batch("resnet")).logits, model.eval()(**models.batch("resnet")).logits)


def save_with_a_filtered_state_dict(setup, base):
    hfsavefix.apply()
    trainer = training.build(setup, base)
    model, unfiltered = trainer.model, trainer.model.state_dict
    model.state_dict = (lambda self, *_, **__: peft.get_peft_model_state_dict(self, unfiltered())).__get__(model)
    trainer.train()
    trainer.save_model("saved")
    model.save_pretrained("pretrained")
    training.record_logits(trainer, setup)


@pytest.mark.stacks("4.39")
def test_a_state_dict_that_a_script_has_filtered_already(lab):
    setup = Setup("single", ranks=1, tuning="lora")
    lab.run(save_with_a_filtered_state_dict, setup)
    lab.assert_right(setup)
    torch.testing.assert_close(tensors(lab.folder / "pretrained"), tensors(lab.folder / "saved"))


def save_views_on_rank_0(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base)
    if trainer.is_world_process_zero():
        trainer.model.save_pretrained("saved")
        trainer.model.save_pretrained("given", state_dict=trainer.model.state_dict())
        trainer._save("direct", state_dict=trainer.model.state_dict())
    training.record_logits(trainer, setup)


@pytest.mark.slow
@pytest.mark.stacks("4.39")
def test_parameters_that_are_views_of_one_buffer(lab):
    setup = Setup("zero2", model="tied")
    lab.run(save_views_on_rank_0, setup)
    for folder in ("saved", "given", "direct"):
        lab.assert_right(setup, folder)


def save_signed_views(setup, base):
    hfsavefix.apply()
    model = models.load(base, "full")
    model.register_buffer("negative", torch._neg_view(torch.tensor([1.0, 2.0])))
    model.register_buffer("imaginary", torch.tensor([1 + 2j]).conj().imag)
    if TRANSFORMERS >= (5,):  # an older safetensors has no complex numbers
        model.register_buffer("conjugate", torch.tensor([1 + 2j]).conj())
    model.save_pretrained("pretrained")
    model.save_pretrained("given", state_dict=model.state_dict())
    training.build(setup, base, model=model).save_model("saved")


def test_a_negative_view_keeps_its_sign(lab):
    lab.run(save_signed_views, SINGLE)
    for folder in ("pretrained", "given", "saved"):
        saved = safetensors.torch.load_file(lab.folder / folder / "model.safetensors")
        assert (saved["negative"].tolist(), saved["imaginary"].tolist()) == ([-1, -2], [-2])
        assert TRANSFORMERS < (5,) or saved["conjugate"].tolist() == [1 - 2j]
