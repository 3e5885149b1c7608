"""The recipes that people copy, each through checkpoint, resume, load-best, save and merge. CI runs a few of them."""

import itertools
import os

import pytest
import torch
from resume.test_adapters import BEST
from support import FULL, qlora

import hfsavefix
from hfsavefix.selftest import resuming, scripts, training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
BACKENDS = ("single", "ddp", "fsdp1", "fsdp1-full", "fsdp2", "fsdp2-full", "zero3")
RECIPES = [
    " ".join(cell) for cell in itertools.product(("lora", "qlora"), BACKENDS, ("plain", "recomputed", "compiled"))
]
IN_CI = ("lora fsdp2 recomputed", "qlora ddp recomputed", "qlora fsdp1 recomputed", "qlora fsdp2 plain")


def setup_of(recipe):
    _, backend, way = recipe.split()
    fsdp, args = dict(FULL if backend.endswith("full") else {}), {}
    if way == "compiled":
        args = {"torch_compile": True, "torch_compile_backend": "eager"}
    elif way == "recomputed" and backend.startswith("fsdp"):
        fsdp["activation_checkpointing"] = True
    elif way == "recomputed":
        args = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": backend == "zero3"}}
    ranks = 1 if backend == "single" else 2
    return Setup(backend.removesuffix("-full"), ranks, model="even", tuning="lora", fsdp=fsdp, args=args)


def train(setup, base, recipe, resume=None):
    """Returns the Trainer, and the weights' digests at step 2, which counts as the best, and at the last."""
    quantization = {**qlora.NF4, "bnb_4bit_quant_storage": torch.float32} if recipe.startswith("q") else None
    model, seen = qlora.adapted(qlora.load(base, quantization), target_modules="all-linear").train(), {}
    trainer = resuming.build(setup, base, model=model, max_steps=4, **BEST)
    trainer.eval_dataset = trainer.eval_dataset[:2]
    trainer.compute_metrics = lambda _: {"score": -trainer.state.global_step}
    trainer.preprocess_logits_for_metrics = lambda logits, labels: labels
    for name, step in (("best", 2), ("last", 4)):
        trainer.add_callback(scripts.AtStep(step, lambda name=name: seen.update({name: resuming.digest(model)})))
    with training.without_tracing():
        trainer.train(resume)
    return trainer, {**seen, "end": resuming.digest(model)}


def train_through(setup, base, recipe):
    hfsavefix.apply()
    trainer, seen = train(setup, base, recipe)
    trainer.save_model("saved")
    hfsavefix.save(trainer, "merged", merge_lora=True)
    training.record_logits(trainer, setup)
    adapter = [each for name, each in trainer.model.named_parameters() if "lora_A" in name or "flat_param" in name]
    return seen, sum(getattr(each, "ds_tensor", getattr(each, "_local_tensor", each)).numel() for each in adapter)


def resume(setup, base, recipe, fixed=True):
    hfsavefix.apply() if fixed else None
    return train(setup, base, recipe, "run/checkpoint-2")[1]


@pytest.mark.parametrize("recipe", RECIPES if os.environ.get("HFSAVEFIX_EVERY_RECIPE") else IN_CI)
def test_a_recipe(lab, recipe):
    pytest.importorskip("bitsandbytes")
    setup = setup_of(recipe)
    results = lab.run(train_through, setup, recipe=recipe).results
    whole = 3 * 2 * (6 * 16 + 40)  # of the A matrices: layers, rank, inputs
    assert (min(held for _, held in results) < whole) == setup.backend.startswith(("fsdp", "zero"))
    if recipe == IN_CI[0]:
        assert any(lab.start(resume, setup, recipe=recipe, fixed=False).codes)
    for (through, _), resumed in zip(results, lab.run(resume, setup, recipe=recipe).results):
        assert (resumed["last"], resumed["end"], through["end"]) == (through["last"], through["best"], through["best"])
    assert any(through["best"] != through["last"] for through, _ in results)
    for source in ("saved", "run/checkpoint-2"):
        hfsavefix.recover(lab.folder / source, lab.folder / f"{source}-merged", merge_lora=True)
    for folder in ("merged", "saved-merged", "run/checkpoint-2-merged"):
        lab.assert_loads_as_live(setup, folder)
