"""All that is trained beside an adapter's own tensors is resumed, and loaded with the best step."""

import os
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
from support import FULL, SINGLE, refusal, version

import hfsavefix
from hfsavefix.selftest import models, resuming, scripts
from hfsavefix.selftest.setups import Setup

pytestmark = [pytest.mark.slow, pytest.mark.stacks("4.39")]
ADAPTER = "adapter_model.safetensors"
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "metric_for_best_model": "score"}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3, "encoder_hidden_size": 5}


def adapted(base, kind):
    if kind == "p-tuning":
        return peft.get_peft_model(models.load(base, "full"), peft.PromptEncoderConfig(**PROMPT))
    if kind == "prefix":
        config = peft.PrefixTuningConfig(**PROMPT, prefix_projection=True)
        return peft.get_peft_model(models.load(base, "full", use_cache=True), config)
    model = models.load(base, kind)
    for name, parameter in model.named_parameters():
        if name.endswith(("norm.weight", "lm_head.weight", "0.self_attn.q_proj.base_layer.weight")):
            parameter.requires_grad_()
    return model


def train(setup, base, kind, folder, resume=None):
    """Digests of the weights after step 2, which counts as the best, after the last step, and at the end."""
    model, seen = adapted(base, kind), {}
    trainable = sum(parameter.requires_grad for parameter in model.parameters())
    trainer = resuming.build(setup, base, model=model, max_steps=4, output_dir=folder, **BEST)
    trainer.eval_dataset = trainer.eval_dataset[:2]
    trainer.compute_metrics = lambda _: {"score": -trainer.state.global_step}
    trainer.preprocess_logits_for_metrics = lambda logits, labels: labels
    for name, step in (("best", 2), ("last", 4)):
        trainer.add_callback(scripts.AtStep(step, lambda name=name: seen.update({name: resuming.digest(model)})))
    trainer.train(resume and f"{folder}/checkpoint-{resume}")
    assert sum(parameter.requires_grad for parameter in model.parameters()) == trainable
    return {**seen, "end": resuming.digest(model)}


def is_exact(setup, base, kind, folder):
    through, resumed = train(setup, base, kind, folder), train(setup, base, kind, folder, resume=2)
    return through["best"] == through["end"] == resumed["end"] != resumed["last"] == through["last"]


def with_and_without(setup, base, kinds, stock):
    for kind in kinds:
        hfsavefix.apply()
        assert is_exact(setup, base, kind, kind), kind
        hfsavefix.revert()
        if stock and kind == "prefix":
            with pytest.raises(RuntimeError, match=r"size mismatch|prompt learning"):
                is_exact(setup, base, kind, f"stock-{kind}")
        elif stock:
            assert not is_exact(setup, base, kind, f"stock-{kind}"), kind


UNFROZEN = {
    "single": Setup("single", 1, tuning="lora"),
    "fsdp1": Setup("fsdp1", tuning="lora"),
    "fsdp2": Setup("fsdp2", tuning="lora"),
    "fsdp2-full": Setup("fsdp2", fsdp=FULL, tuning="lora"),
    "fsdp1-full": Setup("fsdp1", fsdp=FULL, tuning="lora"),
    "added": Setup("ddp", tuning="lora-added"),
    "zero2": Setup("zero2", tuning="lora"),
    "zero3": Setup("zero3", tuning="lora"),
}


@pytest.mark.parametrize("name", UNFROZEN if os.environ.get("HFSAVEFIX_EVERY_RESUME") else list(UNFROZEN)[:3])
def test_weights_that_were_unfrozen_by_hand(lab, name):
    setup = UNFROZEN[name]
    lab.run(with_and_without, setup, kinds=[setup.tuning], stock=name in ("single", "fsdp2"))


def infer(setup, base):
    """The encoder's file does not disturb those who load the checkpoint for inference."""
    for kind in ("p-tuning", "prefix"):
        assert hfsavefix.check(f"{kind}/checkpoint-2").ok
        model = peft.PeftModel.from_pretrained(models.load(base, "full", use_cache=True), f"{kind}/checkpoint-2")
        assert torch.isfinite(model(**models.batch("llama")).loss)


def test_prompt_encoders(lab):
    lab.run(with_and_without, SINGLE, kinds=["p-tuning", "prefix"], stock=True)
    lab.run(infer, SINGLE)


@pytest.mark.skipif(version("accelerate") < (1, 16), reason="older releases cannot write this checkpoint")
def test_a_prompt_encoder_under_fsdp2(lab):
    lab.run(with_and_without, Setup("fsdp2", fsdp=FULL), kinds=["p-tuning"], stock=False)


def load_the_best_prompt(setup, base):
    hfsavefix.apply()
    return refusal(lambda: train(setup, base, "p-tuning", "run"))


@pytest.mark.skipif(version("transformers") < (5,), reason="the refusal does not depend on the release")
def test_a_prompt_encoder_that_fsdp1_has_not_saved_is_refused(lab):
    for message in lab.run(load_the_best_prompt, Setup("fsdp1")).results:
        assert "only the output of the prompt encoder" in message


# What callbacks add to a checkpoint.
EXTRAS = {
    "an empty model": lambda folder: torch.save({}, folder / "pytorch_model.bin"),
    "the adapter as a model": lambda folder: shutil.copy(folder / ADAPTER, folder / "model.safetensors"),
    "the adapter in a folder": lambda folder: shutil.copytree(
        folder, folder / "adapter_model", ignore=shutil.ignore_patterns("adapter_model", "*.p*")
    ),
}


def lora_b(model):
    return [each for name, each in model.named_parameters() if "lora_B.default" in name]


def resume_beside_other_files(setup, base):
    train(setup, base, "lora", "run")
    hfsavefix.apply()
    for name, add in EXTRAS.items():
        add(folder := shutil.copytree("run/checkpoint-2", Path(name, "checkpoint-2")))
        resumed = resuming.build(setup, base, model=models.load(base, "lora"))
        before = [each.clone() for each in lora_b(resumed.model)]
        resumed._load_from_checkpoint(str(folder))
        assert before and not any(map(torch.equal, before, lora_b(resumed.model))), name


@pytest.mark.stacks("4.39", "4.57")
def test_other_weight_files_do_not_hide_the_adapter(lab):
    lab.run(resume_beside_other_files, SINGLE)


def load_beside_unusable_files(setup, base):
    train(setup, base, "lora", "run")
    folder, trainer = Path("run/checkpoint-2"), resuming.build(setup, base, model=models.load(base, "lora"))
    hfsavefix.apply()
    (folder / "pytorch_model.bin").touch()
    trainer.state.best_model_checkpoint = str(folder)
    trainer._load_best_model()
    best = resuming.digest(trainer.model)

    torch.save(trainer.model.state_dict(), folder / "pytorch_model.bin")
    stored = safetensors.torch.load((folder / ADAPTER).read_bytes())
    of_another_rank = {name: torch.cat([each, each]) for name, each in stored.items()}
    safetensors.torch.save_file(of_another_rank, folder / ADAPTER)  # as PiSSA's, once it is converted
    resumed = resuming.build(setup, base, model=models.load(base, "lora"))
    assert resuming.digest(resumed.model) != best
    resumed._load_from_checkpoint(str(folder))
    assert resuming.digest(resumed.model) == best


def test_a_file_that_stock_does_not_load_may_hold_anything(lab):
    lab.run(load_beside_unusable_files, SINGLE)
