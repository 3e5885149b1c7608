"""A run that is moved to other ranks or another backend goes on as the unbroken one."""

import dataclasses
import itertools
import os
import random

import pytest
import torch
import transformers
from support import SINGLE, TRANSFORMERS, moves, named, refusal, slow, snapshot
from support.moves import BACKENDS

import hfsavefix
from hfsavefix.selftest import training
from hfsavefix.selftest.setups import Setup

IN_CI = 10


def pairs():
    """Every pair once, with drawn ranks, tuning and writer. `HFSAVEFIX_MOVES=all` runs them all."""
    draw, found = random.Random(0), []
    for names in itertools.product(BACKENDS, repeat=2):
        ranks = draw.sample((1, 2, 3, 4), 2)
        ranks = [
            1 if name == "single" else max(count, 1 + name.startswith(("ddp", "fsdp")))
            for name, count in zip(names, ranks)
        ]
        tuning, by_stock = draw.choice(("full", "full", "lora")), draw.random() < 0.5
        setups = [dataclasses.replace(BACKENDS[n], ranks=count, tuning=tuning) for n, count in zip(names, ranks)]
        name = f"{names[0]}x{ranks[0]}-to-{names[1]}x{ranks[1]}-{tuning}{'-stock' * by_stock}"
        found.append(slow(*setups, by_stock, id=name))
    return found if os.environ.get("HFSAVEFIX_MOVES") == "all" else draw.sample(found, IN_CI)


@pytest.mark.parametrize(("first", "second", "by_stock"), pairs())
@pytest.mark.stacks(
    "4.57",
    cases=[
        "fsdp2x4-to-fsdp1-fullx2-lora-stock",
        "fsdp1x2-to-fsdp2x2-full",
        "fsdp2x3-to-fsdp1x2-full-stock",
        "fsdp2-fullx2-to-zero1x3-full-stock",
        "fsdp2x2-to-zero1x1-lora-stock",
    ],
)
def test_every_pair_of_backends(lab, first, second, by_stock):
    steps, _ = moves.moved(lab, first, second, by_stock=by_stock)
    moves.assert_as_unbroken(lab, steps, moves.plain(first))


ZERO2, ZERO3, DDP = Setup("zero2"), Setup("zero3"), Setup("ddp")
WITH_A_CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": "auto", "weight_decay": "auto", "torch_adam": True}}
}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}}


def backends(setups):
    return "-to-".join(setup.backend for setup in setups)


def on(setup, ranks, **changes):
    return dataclasses.replace(setup, ranks=ranks, **changes)


@pytest.mark.stacks("4.39")
def test_stock_loses_the_optimizer_and_the_schedule_of_zero_in_one_process(lab):
    lab.run(moves.leg, ZERO2, until=3, fixed=False)
    before = snapshot(lab.folder / "run")
    stock = lab.run(moves.leg, SINGLE, resume=True, fixed=False)
    assert stock.results[0]["rates"]["3"] == 0.01
    assert (moves.logits_in(lab.folder) - moves.unbroken(lab, moves.plain(ZERO2))[1]).abs().max() > 0.01

    ours = lab.run(moves.leg, SINGLE, resume=True)
    assert ours.results[0]["rates"]["3"] == 0.005
    assert (moves.logits_in(lab.folder) - moves.unbroken(lab, moves.plain(ZERO2))[1]).abs().max() < 1e-5
    assert [line for line in ours.logs[0].splitlines() if "converted" in line] == [
        "hfsavefix: converted the weights, the optimizer and the schedule of run/checkpoint-3 from ZeRO-1 or 2 on "
        "2 ranks to one process"
    ]
    assert snapshot(lab.folder / "run") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "setups", [(DDP, SINGLE), (on(ZERO2, 2), Setup("zero1")), (Setup("fsdp1"), Setup("fsdp1", ranks=3))], ids=backends
)
def test_the_backends_own_loader_is_used_where_it_can_be(lab, setups):
    steps, run = moves.moved(lab, *setups)
    moves.assert_as_unbroken(lab, steps, moves.plain(setups[0]))
    assert "converted" not in run.logs[0]


@pytest.mark.stacks("4.39")
def test_a_run_that_is_moved_twice(lab):
    steps, _ = moves.moved(lab, on(ZERO3, 3), Setup("fsdp1"), SINGLE, stops=(2, 4))
    moves.assert_as_unbroken(lab, steps, moves.plain(ZERO3))


MODELS = {
    "tied": (on(ZERO3, 2, model="tied"), Setup("fsdp1", ranks=3, model="tied")),
    "renamed experts": (on(SINGLE, 1, model="mixtral"), on(ZERO3, 2, model="mixtral")),
    "frozen layers": (on(ZERO2, 2, tuning="frozen"), on(ZERO3, 3, tuning="frozen")),
    "a trained head": (Setup("fsdp1", tuning="lora-head"), on(ZERO2, 3, tuning="lora-head")),
    "resized": (on(SINGLE, 1, tuning="lora-resized"), on(ZERO3, 2, tuning="lora-resized")),
    "add_adapter": (on(SINGLE, 1, tuning="lora-added"), on(ZERO2, 2, tuning="lora-added")),
    "zero.Init": (DDP, on(ZERO3, 3, zero_init=True)),
    "sub-groups": (on(ZERO3, 2, zero={"sub_group_size": 500}), on(ZERO3, 3, zero={"sub_group_size": 900})),
    "gathered parameters": (DDP, on(ZERO3, 2, zero={"stage3_param_persistence_threshold": 300})),
    "round robin": (
        on(ZERO2, 3, zero={"round_robin_gradients": True}),
        on(ZERO2, 2, zero={"round_robin_gradients": True}),
    ),
    "offloaded": (DDP, on(ZERO2, 2, zero={"offload_optimizer": {"device": "cpu"}})),
    "hybrid": (ZERO2, Setup("fsdp1", ranks=4, ranks_per_node=2, fsdp={"strategy": "hybrid_shard"})),
    "no_shard": (ZERO2, Setup("fsdp1", fsdp={"strategy": "no_shard"})),
    "accumulation": (ZERO2, on(ZERO3, 3, args={"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2})),
}


@pytest.mark.slow
@pytest.mark.parametrize("setups", MODELS.values(), ids=MODELS)
@pytest.mark.stacks("4.39", cases=["round robin"])
def test_models_and_settings(lab, setups):
    steps, _ = moves.moved(lab, *setups)
    moves.assert_as_unbroken(lab, steps, moves.plain(setups[0]))


@pytest.mark.slow
@pytest.mark.stacks("4.39")
def test_flat_parameters_of_fsdp1(lab):
    """They are one group, so weight decay cannot tell the norms from the rest."""
    flat, no_decay = Setup("fsdp1", ranks=3, fsdp={"use_orig_params": "false"}), {"weight_decay": 0.0}
    steps, _ = moves.moved(lab, ZERO2, flat, ZERO3, stops=(2, 4), **no_decay)
    moves.assert_as_unbroken(lab, steps, dataclasses.replace(moves.plain(ZERO2), args=no_decay))


@pytest.mark.slow
@pytest.mark.parametrize("config", [WITH_A_CONFIG, {**WITH_A_CONFIG, **WARMUP}], ids=["optimizer", "and scheduler"])
def test_what_deepspeeds_config_makes(lab, config):
    first = on(ZERO2, 2, deepspeed=config, args={"warmup_steps": 5})
    steps, _ = moves.moved(lab, first, on(ZERO3, 3, deepspeed=config, args=first.args))
    moves.assert_as_unbroken(lab, steps, first)


@pytest.mark.slow
def test_one_group_of_deepspeeds_becomes_two_of_trainers(lab):
    first = on(ZERO2, 2, deepspeed=WITH_A_CONFIG)  # it decays the norms too
    steps, _ = moves.moved(lab, first, SINGLE)
    moves.assert_as_unbroken(lab, steps, first)


@pytest.mark.slow
def test_another_kind_of_scheduler_is_stepped_as_often(lab):
    steps, _ = moves.moved(lab, on(ZERO2, 2, deepspeed={**WITH_A_CONFIG, **WARMUP}, args={"warmup_steps": 5}), SINGLE)
    assert [steps[step][1] for step in "345"] == [moves.unbroken(lab, SINGLE)[0][step][1] for step in "345"]


def masters(setup, base, resume):
    """ZeRO's own view of its state, as soon as the run has begun or else at its end."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    hfsavefix.apply()
    trainer, found = moves.build(setup, base, max_steps=3, save_strategy="steps", save_steps=3), {}
    trainer.train(resume_from_checkpoint=resume)
    if setup.backend == "zero2":  # it has linked the slots of only its first group
        trainer.deepspeed.optimizer._hp_optimizer_states_linked = False
        trainer.deepspeed.optimizer._lazy_init_hp_params_optimizer_state()
    for name, parameter in trainer.model.named_parameters():
        slots = [safe_get_full_optimizer_state(parameter, slot) for slot in ("exp_avg", "exp_avg_sq")]
        found[name] = [each.flatten().tolist() for each in (safe_get_full_fp32_param(parameter), *slots)]
    return found


@pytest.mark.slow
def test_bf16_keeps_every_bit_of_the_master_copy_and_the_moments(lab):
    bf16 = {"bf16": True}
    before = lab.run(masters, on(ZERO2, 2, args=bf16), resume=None).results[0]
    assert before == lab.run(masters, on(ZERO3, 3, args=bf16), resume=True).results[0]
    values = torch.tensor(before["lm_head.weight"][0])
    assert not torch.equal(values, values.bfloat16().float())


@pytest.mark.slow
@pytest.mark.stacks("4.39")
def test_bf16_goes_on_within_its_own_rounding(lab):
    """The yardstick: two unbroken runs, which differ only in how their ranks round and sum the gradients."""
    first, second = (on(setup, ranks, args={"bf16": True}) for setup, ranks in ((ZERO2, 2), (ZERO3, 3)))
    noise = float((moves.unbroken(lab, first)[1] - moves.unbroken(lab, second)[1]).abs().max())
    steps, _ = moves.moved(lab, first, second)
    moves.assert_as_unbroken(lab, steps, first, tolerance=noise)
    assert 0 < noise < 0.1


def with_a_scale(setup, base, resume):
    hfsavefix.apply()
    trainer = moves.build(setup, base, max_steps=3, save_strategy="steps", save_steps=3)
    if setup.backend == "single":  # accelerate makes none for a CPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=8.0 if resume else 512.0)
    else:
        import deepspeed

        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    trainer.train(resume_from_checkpoint=resume)
    if setup.backend == "single":
        return [trainer.accelerator.scaler.state_dict()[key] for key in ("scale", "_growth_tracker")]
    scaler = trainer.deepspeed.optimizer.loss_scaler
    return [scaler.cur_scale, scaler.cur_iter - scaler.last_overflow_iter - 1]


@pytest.mark.slow
@pytest.mark.skipif(TRANSFORMERS < (4, 49), reason="Trainer saves no scaler")
@pytest.mark.parametrize("is_zero_first", [True, False])
def test_the_loss_scale(lab, is_zero_first):
    fp16 = {"enabled": True, "initial_scale_power": 9 if is_zero_first else 3}
    zero = on(ZERO2, 2, deepspeed={"fp16": fp16}, args={"fp16": True})
    first, second = (zero, SINGLE) if is_zero_first else (SINGLE, zero)
    assert lab.run(with_a_scale, first, resume=None).results[0] == [512, 3]
    assert lab.run(with_a_scale, second, resume=True).results[0] == [512, 3]


def with_groups(setup, base, resume=None, until=None, is_reversed=False, fixed=True):
    """A script's own optimizer, with a rate for each layer."""
    if fixed:
        hfsavefix.apply()
    trainer = moves.build(setup, base)
    layers = [
        [p for name, p in trainer.model.named_parameters() if (".0." in name) is first] for first in (True, False)
    ]
    groups = [{"params": each, "lr": rate} for each, rate in zip(layers, (0.01, 0.003))]
    groups = [{**group, "params": group["params"][::-1]} for group in groups[::-1]] if is_reversed else groups
    trainer.optimizer = torch.optim.AdamW(groups, eps=1e-5)
    trainer.add_callback(moves.Watcher(trainer, until))
    trainer.train(resume_from_checkpoint=resume)
    training.record_logits(trainer, setup)


@pytest.mark.slow
@pytest.mark.parametrize(("second", "is_reversed"), [(SINGLE, True), (Setup("fsdp2"), False)], ids=["order", "stock"])
def test_a_scripts_own_groups_are_matched_by_name(lab, second, is_reversed):
    lab.run(with_groups, SINGLE, fixed=False)
    expected = moves.logits_in(lab.folder)
    lab.run(with_groups, SINGLE, until=3, fixed=is_reversed)
    lab.run(with_groups, second, resume=True, is_reversed=is_reversed)
    torch.testing.assert_close(moves.logits_in(lab.folder), expected, atol=1e-5, rtol=0)


BEST = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
BEST.update({"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True})


@pytest.mark.slow
@pytest.mark.parametrize("setups", [(ZERO2, Setup("fsdp1")), (Setup("fsdp1"), ZERO3), (ZERO3, SINGLE)], ids=backends)
@pytest.mark.stacks("4.39")
def test_the_best_checkpoint_may_be_from_before_the_move(lab, setups):
    """The highest loss, the first step's, counts as best."""
    moves.moved(lab, *setups, **BEST)
    expected = moves.unbroken(lab, dataclasses.replace(moves.plain(setups[0]), args=BEST))[1]
    torch.testing.assert_close(moves.logits_in(lab.folder), expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_checkpoint_of_weights_alone_gives_those(lab):
    lab.run(moves.leg, SINGLE, until=3, save_only_model=True)
    lab.run(moves.leg, SINGLE, resume=True, fixed=False)
    expected = moves.logits_in(lab.folder)
    run = lab.run(moves.leg, ZERO3, resume=True)
    torch.testing.assert_close(moves.logits_in(lab.folder), expected, atol=1e-5, rtol=0)
    assert "neither is restored" in run.logs[0]


def refused(setup, base, **overrides):
    hfsavefix.apply()
    trainer = moves.build(setup, base, **overrides)
    weights = [each.clone() for each in trainer.model.parameters()]
    message = refusal(lambda: trainer.train(resume_from_checkpoint="run/checkpoint-3"))
    assert setup.backend not in ("single", "ddp") or all(map(torch.equal, weights, trainer.model.parameters()))
    return message


REFUSED = {
    "another optimizer": (ZERO2, on(SINGLE, 1, args={"optim": "sgd"}), "another optimizer"),
    "factored": (on(SINGLE, 1, args={"optim": "adafactor"}), on(ZERO3, 2, args={"optim": "adafactor"}), "factored"),
    "factored by shard": (
        on(ZERO2, 2, args={"optim": "adafactor"}),
        on(DDP, 2, args={"optim": "adafactor"}),
        "factored",
    ),
    "fewer parameters": (ZERO2, on(DDP, 2, tuning="frozen"), "other parameters"),
    "more parameters": (on(SINGLE, 1, tuning="frozen"), Setup("fsdp1"), "other parameters"),
    "another model": (Setup("fsdp1"), on(SINGLE, 1, model="even"), "other parameters"),
    "a local state dict": (Setup("fsdp1", fsdp={"state_dict_type": "LOCAL_STATE_DICT"}), DDP, "converts only"),
}


@pytest.mark.parametrize("by_stock", [False, slow(True)], ids=["ours", "stocks"])
@pytest.mark.parametrize("case", named(dict(list(REFUSED.items())[:1]), dict(list(REFUSED.items())[1:])))
def test_state_that_cannot_be_carried_is_refused(lab, case, by_stock):
    first, second, cause = case
    lab.run(moves.leg, first, until=3, fixed=not by_stock)
    before = snapshot(lab.folder / "run")
    for message in lab.run(refused, second).results:
        assert cause in message
        assert "Resume it as it was written" in message
        assert "hfsavefix recover" in message
    assert snapshot(lab.folder / "run") == before


@pytest.mark.slow
def test_a_missing_ranks_file_is_refused(lab):
    lab.run(moves.leg, ZERO2, until=3, fixed=False)
    next(lab.folder.glob("run/*/*/zero_pp_rank_1_*")).unlink()
    assert "is missing zero_pp_rank_1_mp_rank_00_optim_states.pt" in lab.run(refused, SINGLE).results[0]


@pytest.mark.slow
def test_a_full_fsdp_checkpoint_whose_second_copy_of_the_weights_was_deleted(lab):
    steps = moves.steps_of(lab.run(moves.leg, BACKENDS["fsdp1-full"], until=3))
    (lab.folder / "run/checkpoint-3/pytorch_model_fsdp.bin").unlink()
    steps.update(moves.steps_of(lab.run(moves.leg, SINGLE, resume="run/checkpoint-3")))
    moves.assert_as_unbroken(lab, steps, moves.plain(DDP))


class Counting(torch.nn.Module):
    """A script's own model, with a submodule called `module`, and state that is neither parameter nor buffer."""

    def __init__(self, module):
        super().__init__()
        self.module, self.steps = module, 0

    def forward(self, input_ids, labels):
        self.steps += self.training
        output = self.module(input_ids=input_ids, labels=labels)
        return {"loss": output.loss * self.steps, "logits": output.logits}

    def get_extra_state(self):
        return torch.tensor([self.steps])

    def set_extra_state(self, state):
        self.steps = int(state)


class SortsItsParameters(transformers.Trainer):
    """As minGPT does."""

    def create_optimizer(self, *_):
        trained = sorted((item for item in self.model.named_parameters() if item[1].requires_grad), key=lambda i: i[0])
        groups = [{"params": [each for name, each in trained if ("norm" in name) is norms]} for norms in (False, True)]
        self.optimizer = self.optimizer or torch.optim.AdamW(groups, 0.01, eps=1e-5, weight_decay=0.1)
        return self.optimizer


def unusual(setup, base, kind, resume=None, until=None, fixed=True):
    import peft

    if fixed:
        hfsavefix.apply()
    model, prompts = training.load(setup, base), {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    if kind == "prompts":
        model = peft.get_peft_model(model, peft.PromptTuningConfig(**prompts))
    if kind == "p-tuning":
        model = peft.get_peft_model(model, peft.PromptEncoderConfig(**prompts, encoder_hidden_size=8))
    given = {"model": Counting(model) if kind == "counting" else model}
    trainer = moves.build(setup, base, **given, trainer_class=SortsItsParameters if kind == "sorted" else None)
    trainer.add_callback(moves.Watcher(trainer, until))
    trainer.train(resume_from_checkpoint=resume)
    training.record_logits(trainer, setup)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["counting", "prompts", "p-tuning", "sorted"])
def test_unusual_models_and_optimizers(lab, kind):
    lab.run(unusual, SINGLE, kind=kind, fixed=False)
    expected = moves.logits_in(lab.folder)
    lab.run(unusual, SINGLE, kind=kind, until=3, fixed=kind != "sorted")
    lab.run(unusual, on(ZERO2, 2, deepspeed=WITH_A_CONFIG if kind == "sorted" else {}), kind=kind, resume=True)
    torch.testing.assert_close(moves.logits_in(lab.folder), expected, atol=1e-5, rtol=0)
