"""Every kind of model on every backend."""

import dataclasses
import os
from pathlib import Path

import pytest
import torch
from support import FULL, GATHER, TRANSFORMERS, named, read_json, tensors, trained

import hfsavefix
from hfsavefix.saving.plan import planning
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup

BACKENDS = {
    "ddp": Setup("ddp", wrap=("prepare",)),
    "fsdp1": Setup("fsdp1"),
    "fsdp2": Setup("fsdp2"),
    "zero3": Setup("zero3"),
}
VARIANTS = {
    **{model: {"model": model} for model in ("tied", "resnet", "t5", "mixtral", "qwen3-moe", "llava", "neox")},
    **{tuning: {"tuning": tuning} for tuning in ("frozen", "lora-head", "lora-resized", "lora-added")},
    "three-ranks": {"ranks": 3, "model": "tied"},
}
CASES = {
    f"{backend}-{variant}": dataclasses.replace(setup, **changes)
    for backend, setup in BACKENDS.items()
    for variant, changes in VARIANTS.items()
}
OFFLOAD = {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
CASES |= {
    "fsdp1-local": Setup("fsdp1", fsdp={"state_dict_type": "LOCAL_STATE_DICT"}),
    "fsdp1-full": Setup("fsdp1", fsdp=FULL),
    "fsdp1-flat": Setup("fsdp1", model="tied", fsdp={"use_orig_params": "false"}),
    "fsdp1-hybrid": Setup("fsdp1", ranks=4, ranks_per_node=2, fsdp={"strategy": "hybrid_shard"}),
    "fsdp1-grad-op": Setup("fsdp1", fsdp={"strategy": "shard_grad_op"}),
    "fsdp1-no-shard": Setup("fsdp1", fsdp={"strategy": "no_shard"}),
    "fsdp1-no-shard-flat": Setup("fsdp1", fsdp={"strategy": "no_shard", "use_orig_params": "false"}),
    "fsdp1-bf16": Setup("fsdp1", args={"bf16": True}),
    "fsdp1-bf16-buffers": Setup("fsdp1", model="resnet", args={"bf16": True}),
    "fsdp1-checkpointing": Setup("fsdp1", fsdp={"activation_checkpointing": True}),
    "fsdp2-full": Setup("fsdp2", fsdp=FULL),
    "fsdp2-bf16": Setup("fsdp2", args={"bf16": True}),
    "fsdp2-checkpointing": Setup("fsdp2", fsdp={"activation_checkpointing": True}),
    "zero3-flag-on": Setup("zero3", zero=GATHER),
    "zero3-init": Setup("zero3", model="tied", zero_init=True),
    "zero3-persistent": Setup("zero3", zero={"stage3_param_persistence_threshold": 100}),
    "zero3-bf16-offload": Setup("zero3", zero=OFFLOAD, zero_init=True, args={"bf16": True}),
    "zero2": Setup("zero2", model="tied"),
    "zero1-lora": Setup("zero1", tuning="lora"),
    "single-t5": Setup("single", ranks=1, model="t5"),
}
QUICK = ("fsdp1-three-ranks", "fsdp1-flat", "fsdp2-mixtral", "fsdp1-llava", "zero3-init", "zero3-lora-head", "ddp-t5")


def save(setup, base):
    hfsavefix.apply(max_shard_size="20KB")
    planning.BATCH_BYTES = 3000  # many batches, as a real model has
    trainer = trained(setup, base, tokenizer=models.tokenizer())
    sharded = training.is_sharded(trainer, base)
    if setup.backend == "fsdp1":
        assert trainer.model.sharding_strategy.name == setup.fsdp.get("strategy", "full_shard").upper()
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return sharded


@pytest.mark.parametrize(
    "setup", named({n: CASES[n] for n in QUICK}, {n: s for n, s in CASES.items() if n not in QUICK})
)
@pytest.mark.stacks(
    "4.39",
    cases=[
        "ddp-tied",
        "ddp-lora-resized",
        "fsdp1-tied",
        "fsdp1-lora-resized",
        "fsdp2-tied",
        "fsdp2-lora-resized",
        "zero3-tied",
        "zero3-lora-resized",
    ],
)
@pytest.mark.stacks("4.57", cases=["fsdp1-llava", "ddp-llava", "fsdp2-llava", "zero3-llava"])
def test_the_saved_model_is_the_trained_one(lab, setup):
    run = lab.run(save, setup)
    shards = setup.backend.startswith(("fsdp", "zero3")) and setup.fsdp.get("strategy") != "no_shard"
    assert run.results[0] == shards
    lab.assert_right(setup)

    saved, reference = lab.folder / "saved", lab.reference(setup)
    assert {"tokenizer.json", "training_args.bin", "hfsavefix.json"} <= set(os.listdir(saved))
    assert not list(saved.glob("_*"))
    sixteen_bit = setup.backend == "zero3" and setup.args.get("bf16")
    floats = {tensor.dtype for tensor in tensors(saved).values() if tensor.is_floating_point()}
    assert floats == {torch.bfloat16 if sixteen_bit else torch.float32}
    for name in ("config.json", "generation_config.json"):
        assert (saved / name).exists() == (reference / name).exists()
    if (saved / "config.json").exists():
        config = read_json(saved / "config.json")
        assert config["architectures"] == read_json(reference / "config.json")["architectures"]
        assert config.get("dtype", config.get("torch_dtype")) == ("bfloat16" if sixteen_bit else "float32")


def save_on_own_disks(setup, base, each_node):
    hfsavefix.apply()
    node = Path(f"node{int(os.environ['RANK']) // setup.ranks_per_node}")
    node.mkdir(exist_ok=True)
    os.chdir(node)
    trainer = trained(setup, base, save_on_each_node=each_node, tokenizer=models.tokenizer())
    trainer.save_model("saved")
    training.record_logits(trainer, setup, "../live.pt")


NODES = {name: dataclasses.replace(setup, ranks_per_node=1) for name, setup in BACKENDS.items()}
NODES["zero3-lora"] = Setup("zero3", ranks_per_node=1, tuning="lora-added")
NODES["fsdp1-hybrid"] = CASES["fsdp1-hybrid"]


@pytest.mark.parametrize("each_node", [False, True])
@pytest.mark.parametrize("setup", named({"zero3": NODES.pop("zero3")}, NODES))
def test_ranks_that_share_no_disk(lab, setup, each_node):
    lab.run(save_on_own_disks, setup, each_node=each_node)
    lab.assert_right(setup, "node0/saved")
    if each_node:
        lab.assert_right(setup, "node1/saved")
        assert sorted(os.listdir(lab.folder / "node0/saved")) == sorted(os.listdir(lab.folder / "node1/saved"))
    else:
        assert not (lab.folder / "node1/saved").exists()


def save_on_each_node(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base, save_on_each_node=True)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.parametrize(("backend", "writers"), [("fsdp1", 1), ("ddp", 2)])
def test_nodes_that_share_a_disk(lab, backend, writers):
    setup = Setup(backend, ranks_per_node=1)
    run = lab.run(save_on_each_node, setup)
    assert sum("hfsavefix: saved" in log for log in run.logs) == writers
    lab.assert_right(setup)


def save_hybrid_fsdp2(setup, base):
    import accelerate

    hfsavefix.apply()
    accelerate.ParallelismConfig._validate_accelerator = lambda *_: None  # refuses CPUs
    trainer = trained(
        setup, base, parallelism_config=accelerate.ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
    )
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return next(trainer.model.parameters()).device_mesh.shape


@pytest.mark.slow
@pytest.mark.skipif(TRANSFORMERS < (4, 57), reason="needs parallelism_config")
def test_hybrid_fsdp2(lab):
    setup = Setup("fsdp2", ranks=4)
    assert lab.run(save_hybrid_fsdp2, setup).results[0] == [2, 2]
    lab.assert_right(setup)
