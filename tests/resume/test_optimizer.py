"""FSDP's optimizer comes back as it was, through Trainer or through accelerate's `save_state` and `load_state`."""

import os

import accelerate
import pytest
import torch
from support import FULL, version
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import hfsavefix
from hfsavefix.selftest import models, resuming, training
from hfsavefix.selftest.setups import Setup

pytestmark = [pytest.mark.slow, pytest.mark.stacks("4.39")]


def with_a_tower(setup, base):
    """The model has a trainable block that text never reaches, as a vision tower is."""
    model = training.load(setup, base)
    config = getattr(model, "get_base_model", lambda: model)().config
    if setup.backend == "distributed":  # it is cut already, so its last block is left out instead
        config.num_hidden_layers = 1
    else:
        model.tower = LlamaDecoderLayer(config, 0)
    return model


def train_with_a_tower(setup, base):
    def run(resume=None):
        trainer = resuming.build(setup, base, model=with_a_tower(setup, base), max_steps=3)
        trainer.train(resume)
        assert all(parameter.requires_grad for parameter in trainer.model.parameters())
        return resuming.digest(trainer.model), state_of(trainer.optimizer)

    hfsavefix.apply()
    unbroken = run()
    assert run("run/checkpoint-2") == unbroken
    if setup.backend == "fsdp2" and setup.fsdp != FULL:  # with that, rank 0 raises alone and the other waits
        hfsavefix.revert()
        if version("accelerate") < (1, 13):
            assert run("run/checkpoint-2") != unbroken
        else:
            with pytest.raises(BaseException, match=r"Missing key.*tower"):
                run("run/checkpoint-2")


TOWERS = {
    "fsdp1": Setup("fsdp1"),
    "fsdp2": Setup("fsdp2"),
    "fsdp2-full": Setup("fsdp2", fsdp=FULL),
    "own-fsdp": Setup("distributed", parallel={"fsdp_size": 2}),
}


@pytest.mark.parametrize("name", TOWERS)
def test_a_layer_that_never_had_a_gradient(lab, name):
    lab.run(train_with_a_tower, TOWERS[name])


def state_of(optimizer):
    """This rank's part of the moments and step counts, by position. A step count of 0 is as good as no state."""
    state = optimizer.state_dict()["state"]
    return {
        position: {name: getattr(value, "_local_tensor", value).tolist() for name, value in slots.items()}
        for position, slots in state.items()
        if slots and slots["step"] > 0 and slots["exp_avg"].numel()
    }


def loop(setup, base, save_at=(), resume=None):
    """Three steps without a Trainer. Returns this rank's weights and optimizer state."""
    plugin = accelerate.FullyShardedDataParallelPlugin(use_orig_params=True, sync_module_states=False)
    accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin)
    model = with_a_tower(setup, base).train()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1)  # which decays through the moments
    size = sum(parameter.numel() for parameter in model.parameters())
    model, optimizer = accelerator.prepare(model, optimizer)
    assert sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters()) < 0.7 * size
    if resume is not None:
        accelerator.load_state(f"state-{resume}")
    for step in range(resume or 0, 3):
        if step in save_at:
            accelerator.save_state(f"state-{step}")
        accelerator.backward(model(**models.batch("llama", 2 + accelerator.process_index + step)).loss)
        optimizer.step()
        optimizer.zero_grad()
    return resuming.digest(model), state_of(optimizer)


def is_same_everywhere(first, second):
    votes = torch.tensor(float(first == second))
    torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN)
    return bool(votes)


def save_and_load_state(setup, base):
    training.backend_settings(setup)  # for what it puts into the environment
    os.environ.update(
        ACCELERATE_USE_FSDP="true",
        FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP",
        FSDP_TRANSFORMER_CLS_TO_WRAP="LlamaDecoderLayer",
        FSDP_SYNC_MODULE_STATES="false",
        FSDP_USE_ORIG_PARAMS="true",
    )
    unbroken = loop(setup, base)
    hfsavefix.apply()
    assert loop(setup, base, save_at=(0, 2)) == unbroken
    assert loop(setup, base, resume=0) == unbroken
    assert loop(setup, base, resume=2) == unbroken
    hfsavefix.revert()
    if setup.backend == "fsdp2":  # there, the save itself takes a step
        return is_same_everywhere(loop(setup, base, save_at=(0,)), unbroken)
    return is_same_everywhere(loop(setup, base, resume=2), unbroken)


LOOPS = {
    f"{backend}-{kind}:{tuning}": Setup(backend, fsdp=fsdp, tuning=tuning)
    for backend in ("fsdp1", "fsdp2")
    for kind, fsdp in (("sharded", {}), ("full", FULL))
    for tuning in ("full", "lora")
}
USUAL = ("fsdp1-sharded:lora", "fsdp1-full:full", "fsdp2-sharded:full", "fsdp2-full:lora")


@pytest.mark.parametrize("name", LOOPS if os.environ.get("HFSAVEFIX_EVERY_RESUME") else USUAL)
def test_a_loop_without_a_trainer(lab, name):
    is_right_on_stock = name.startswith("fsdp1-full") or version("accelerate") < (0, 29)
    assert lab.run(save_and_load_state, LOOPS[name]).results[0] == is_right_on_stock
