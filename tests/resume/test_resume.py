"""`fsdp-resume` and `load-best`: a resumed run ends as the uninterrupted one, and the best step is loaded.

HFSAVEFIX_EVERY_RESUME=1 runs the whole matrix of backends, state-dict types and kinds of tuning.
"""

import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import FULL, SINGLE, TRANSFORMERS, refusal, version

import hfsavefix
from hfsavefix.selftest import models, resuming, scripts, training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "metric_for_best_model": "score"}


def answers(trainer, setup):
    model = trainer.model_wrapped
    model.eval()
    with torch.no_grad():
        logits = model(**models.batch(setup.model))["logits"]
    model.train()
    return logits.flatten()[::7].tolist()


def with_scores(setup, base, **overrides):
    trainer = resuming.build(setup, base, **BEST, **overrides)
    trainer.compute_metrics = lambda _: {"score": -trainer.state.global_step}
    return trainer


def train(setup, base, fixed, resume=None, model=None):
    """The model's answers after step 2, which counts as the best, after the last step, and when train() returns."""
    hfsavefix.apply() if fixed else hfsavefix.revert()
    trainer, seen = with_scores(setup, base, model=model), {}
    for name, step in (("best", 2), ("last", resuming.STEPS)):
        trainer.add_callback(scripts.AtStep(step, lambda name=name: seen.update({name: answers(trainer, setup)})))
    trainer.train(resume)
    seen["end"] = answers(trainer, setup)
    if setup.backend in ("fsdp2", "distributed"):
        assert any(type(parameter).__name__ == "DTensor" for parameter in trainer.model.parameters())
    else:
        assert training.is_sharded(trainer, base) == (setup.backend in ("fsdp1", "zero3"))
    return seen


BACKENDS = {
    "single": {"backend": "single", "ranks": 1},
    "ddp": {"backend": "ddp"},
    "fsdp1": {"backend": "fsdp1"},
    "fsdp1-full": {"backend": "fsdp1", "fsdp": FULL},
    "fsdp1-local": {"backend": "fsdp1", "fsdp": {"state_dict_type": "LOCAL_STATE_DICT"}},
    "fsdp1-flat": {"backend": "fsdp1", "fsdp": {"use_orig_params": "false"}},
    "fsdp1-hybrid": {"backend": "fsdp1", "ranks": 4, "ranks_per_node": 2, "fsdp": {"strategy": "hybrid_shard"}},
    "fsdp2": {"backend": "fsdp2"},
    "fsdp2-full": {"backend": "fsdp2", "fsdp": FULL},
    "zero1": {"backend": "zero1"},
    "zero2": {"backend": "zero2"},
    "zero3": {"backend": "zero3"},
    "tensor": {"backend": "distributed", "model": "even", "parallel": {"tp_size": 2}},
    "experts": {"backend": "distributed", "model": "experts", "parallel": {"tp_size": 2}},
    "own-fsdp": {"backend": "distributed", "parallel": {"fsdp_size": 2}},
    "2d": {"backend": "distributed", "ranks": 4, "model": "even", "parallel": {"fsdp_size": 2, "tp_size": 2}},
}
MATRIX = {f"{name}:all": Setup(**fields) for name, fields in BACKENDS.items()}
for name, fields in BACKENDS.items():
    if name != "experts":
        MATRIX[f"{name}:lora"] = Setup(**fields, tuning="lora" if "parallel" in fields else "lora-head")
USUAL = ("fsdp1:lora", "fsdp1-local:all", "fsdp2:all", "fsdp2-full:lora", "zero3:lora", "experts:all", "own-fsdp:all")


@pytest.mark.parametrize("name", MATRIX if os.environ.get("HFSAVEFIX_EVERY_RESUME") else USUAL)
@pytest.mark.stacks("4.39", cases=["fsdp1:lora", "fsdp1-local:all"])
@pytest.mark.stacks("4.57", cases=["fsdp2:all", "fsdp2-full:lora"])
def test_a_resume_is_exact_and_the_best_step_is_loaded(lab, name):
    setup = MATRIX[name]
    if name == "fsdp1-local:all" and version("torch") < (2, 6):
        pytest.skip("needs torch 2.6")
    through = lab.run(train, setup, fixed=True).results[0]
    assert through["end"] == through["best"] != through["last"]
    resumed = lab.run(train, setup, fixed=True, resume="run/checkpoint-4").results[0]
    assert resumed["last"] == through["last"]
    assert resumed["end"] == through["best"]


@pytest.mark.skipif(not (4, 53) <= TRANSFORMERS < (5,), reason="the fault is accelerate 1.12's")
@pytest.mark.stacks("4.57")
def test_stock_mixes_two_steps_of_an_adapter_under_fsdp2(lab):
    stock = lab.run(train, Setup("fsdp2", fsdp=FULL, tuning="lora"), fixed=False).results[0]
    assert stock["end"] not in (stock["best"], stock["last"])


def adapted(base, kind):
    import peft

    if kind == "added":
        return models.load(base, "lora-added")
    config = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    names = ["mine"] if kind == "named" else ["default", "mine"]
    model = peft.get_peft_model(models.load(base, "full"), peft.LoraConfig(**config), adapter_name=names[0])
    for name in names[1:]:
        model.add_adapter(name, peft.LoraConfig(**config))
        model.set_adapter(name)
    return model


def other_adapters(setup, base, kinds):
    outcomes = {}
    for kind in kinds:
        Path(kind).mkdir(exist_ok=True)
        os.chdir(kind)
        if kind != "added" and setup.ranks == 1:
            stock = train(setup, base, fixed=False, model=adapted(base, kind))
            assert stock["end"] != stock["best"]
        through = train(setup, base, fixed=True, model=adapted(base, kind))
        resumed = train(setup, base, fixed=True, model=adapted(base, kind), resume="run/checkpoint-2")
        outcomes[kind] = through["best"] == through["end"] == resumed["end"] != resumed["last"] == through["last"]
        os.chdir("..")
    return outcomes


@pytest.mark.parametrize(("setup", "kinds"), [(SINGLE, ["named", "two", "added"]), (Setup("ddp"), ["named"])])
def test_adapters_that_are_not_pefts_default(lab, setup, kinds):
    assert lab.run(other_adapters, setup, kinds=kinds).results[0] == dict.fromkeys(kinds, True)


def load_nothing(setup, base):
    hfsavefix.apply()
    resuming.build(setup, base, max_steps=2).train()
    if int(os.environ.get("RANK", 0)) == 0:
        (weights,) = Path("run/checkpoint-2").glob("*.safetensors")
        safetensors.torch.save_file({"other.weight": torch.ones(2)}, weights, {"format": "pt"})
    return refusal(lambda: resuming.build(setup, base).train("run/checkpoint-2"))


@pytest.mark.parametrize("setup", [SINGLE, Setup("single", 1, tuning="lora"), Setup("fsdp1", tuning="lora")])
def test_a_load_that_would_restore_nothing_raises(lab, setup):
    for message in lab.run(load_nothing, setup).results:
        assert "run/checkpoint-2" in message and "holds no" in message


def lose_the_best(setup, base):
    hfsavefix.apply()
    trainer = with_scores(setup, base)
    trainer.add_callback(scripts.AtStep(3, lambda: Path("run/checkpoint-2/model.safetensors").unlink()))
    return refusal(trainer.train)


def test_a_best_checkpoint_without_weights_raises(lab):
    assert "run/checkpoint-2, holds no weights" in lab.run(lose_the_best, SINGLE).results[0]


def refuse_to_checkpoint(setup, base):
    with pytest.raises(ValueError, match="Resuming is not supported"):
        resuming.build(setup, base)
    hfsavefix.apply()
    assert not resuming.build(setup, base).args.save_only_model


def test_stock_refuses_to_checkpoint_a_model_that_transformers_has_cut(lab):
    lab.run(refuse_to_checkpoint, MATRIX["tensor:all"])
