"""Real torch-xla on the CPU, with its collectives over gloo."""

import dataclasses
import logging
import os
from pathlib import Path

import pytest
import torch
import transformers
from accelerate.state import GradientState
from support import CHECKPOINTS, TRANSFORMERS, assert_same_tensors, tensors, trained

import hfsavefix
from hfsavefix.selftest import models, scripts, training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.stacks("xla-5.27")
V1 = Setup("xla-fsdp")
FLAT = {"flatten_parameters": True}
CASES = {
    "tied": Setup("xla-fsdp", model="tied"),
    "buffers": Setup("xla-fsdp", model="resnet"),
    "flattened": Setup("xla-fsdp", model="tied", tuning="frozen", fsdp=FLAT),
    "three-ranks-dim-0": Setup("xla-fsdp", ranks=3, fsdp={"shard_param_on_dim_0": True}),
    "lora": Setup("xla-fsdp", tuning="lora"),
    "data-parallel": Setup("xla", model="tied"),
    "spmd": Setup("xla-spmd", ranks=1),
}


def save(setup, base):
    logging.getLogger("hfsavefix").setLevel("INFO")  # importing torch-xla configures logging, at WARNING
    hfsavefix.apply()
    trainer = training.build(setup, base, tokenizer=models.tokenizer())
    trainer.save_model("before")
    trainer.train()
    Path("saved").mkdir(exist_ok=True)
    Path("saved/rank5-of-8-pytorch_model.bin").write_text("from a run on eight ranks")
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return training.is_sharded(trainer, base)


@pytest.mark.parametrize("setup", CASES.values(), ids=CASES)
@pytest.mark.stacks("xla-4.39", cases=["tied"])
def test_one_rank_writes_the_complete_model(lab, setup):
    run = lab.run(save, setup)
    assert run.results[0] == (setup.backend != "xla")
    assert [log.count("saved /") for log in run.logs] == [2] + [0] * (setup.ranks - 1)
    lab.assert_loads_as_live(setup)
    saved, before = tensors(lab.folder / "saved"), tensors(lab.folder / "before")
    assert saved.keys() == tensors(lab.reference(setup)).keys()
    assert any(not torch.equal(saved[name], before[name]) for name in saved)
    if setup.tuning != "lora":
        assert_same_tensors(lab.folder / "before", lab.base(setup))
    assert (lab.folder / "saved/rank5-of-8-pytorch_model.bin").exists()


class WithoutAveraging(transformers.TrainerCallback):
    """Keeps stock from averaging the gradients of different shards, so that its run can be compared with ours."""

    def on_step_begin(self, *_, **__):
        GradientState().is_xla_gradients_synced = True


def train(setup, base, resume=None, own_disk=False, fixed=True, decayed=None):
    if fixed:
        hfsavefix.apply()
    if own_disk:
        os.makedirs(f"node{os.environ['HFSAVEFIX_RANK']}", exist_ok=True)
        os.chdir(f"node{os.environ['HFSAVEFIX_RANK']}")
    # Three batches an epoch, so that a resume has to skip some, in the first epoch and in the second.
    settings = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 5, "lr_scheduler_type": "linear"}
    trainer = training.build(setup, base, rows=36, **CHECKPOINTS, **settings, save_on_each_node=own_disk)
    if not fixed:
        trainer.add_callback(WithoutAveraging())
    if decayed:
        trainer.get_decay_parameter_names = lambda model: [n for n, _ in model.named_parameters() if decayed in n]
    trainer.train(resume)
    trainer.save_model("resumed" if resume else "saved")


@pytest.mark.parametrize("setup", [V1, dataclasses.replace(V1, fsdp=FLAT), Setup("xla")], ids=["v1", "flat", "dp"])
@pytest.mark.stacks("xla-4.39")
def test_a_resumed_run_equals_an_uninterrupted_one(lab, setup):
    lab.run(train, setup)
    if setup.backend == "xla-fsdp":
        for rank in range(2):
            shard = torch.load(lab.folder / f"run/checkpoint-1/rank{rank}-of-2-optimizer.pt", weights_only=True)
            assert shard["shard_metadata"]["rank"] == rank and shard["optimizer"]["state"]
    for step in (4, 1):
        lab.run(train, setup, resume=f"run/checkpoint-{step}")
        assert_same_tensors(lab.folder / "resumed", lab.folder / "saved")


@pytest.mark.skipif(not (4, 45) <= TRANSFORMERS < (5,), reason="stock resumes XLA FSDP on 4.45 to 4.57 only")
@pytest.mark.stacks("xla-4.57")
def test_our_checkpoints_resume_on_stock(lab):
    lab.run(train, V1)
    lab.run(train, V1, resume="run/checkpoint-1", fixed=False)
    assert_same_tensors(lab.folder / "resumed", lab.folder / "saved")


@pytest.mark.skipif(TRANSFORMERS >= (4, 45), reason="upstream writes the optimizer shards")
def test_a_checkpoint_resumes_where_parameters_are_grouped_differently(lab):
    """As after an upgrade. Weight decay is zero, so the groups change no result."""
    lab.run(train, V1)
    lab.run(train, V1, resume="run/checkpoint-1", decayed="proj")
    assert_same_tensors(lab.folder / "resumed", lab.folder / "saved")


def test_no_shared_disk(lab):
    setup = dataclasses.replace(V1, ranks_per_node=1)
    lab.run(train, setup, own_disk=True)
    lab.run(train, setup, own_disk=True, resume="run/checkpoint-4")
    assert_same_tensors(lab.folder / "node0/saved", lab.folder / "node1/resumed")
    assert len(list((lab.folder / "node1/run/checkpoint-4").glob("rank*"))) == 1


def train_with_saves(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base, **CHECKPOINTS)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.stacks("xla-4.39")
def test_saving_at_every_step_changes_no_training_result(lab):
    lab.run(train_with_saves, V1)
    lab.assert_right(V1)


def clipping(limit, accumulation=1, setup=V1):
    """Every step sees the same global batch, however it is split."""
    settings = {"max_grad_norm": limit, "gradient_accumulation_steps": accumulation}
    rows = models.ROWS // setup.ranks // accumulation
    return dataclasses.replace(setup, args={**settings, "per_device_train_batch_size": rows})


def train_one_process(base, tuning, limit):
    model, norms = models.load(base, tuning).train(), []
    optimizer = torch.optim.SGD(model.parameters(), models.LEARNING_RATE)
    for _ in range(training.STEPS):
        model(**models.batch("llama")).loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), limit or float("inf")).item())
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("plain")
    return norms


def compare_with_plain_sgd(lab, setup):
    """The largest difference between a saved weight and plain SGD's, and the norm of each of its gradients."""
    job = {"base": lab.base(setup), "tuning": setup.tuning, "limit": setup.args["max_grad_norm"]}
    norms = lab.launcher.call(f"{__name__}:train_one_process", lab.folder, **job).checked().results[0]
    saved, plain = tensors(lab.folder / "saved"), tensors(lab.folder / "plain")
    return max((saved[name] - plain[name]).abs().max().item() for name in plain), norms


def train_and_log_norms(setup, base, fixed=True, wrap_by_hand=False):
    if fixed:
        hfsavefix.apply()
    trainer = build_around_own_fsdp(setup, base) if wrap_by_hand else training.build(setup, base)
    trainer.train()
    assert not {"prepare_optimizer", "clip_grad_norm_"} & vars(trainer.accelerator).keys()
    assert not trainer.accelerator.gradient_state.is_xla_gradients_synced  # all Trainers of a process share it
    hfsavefix.save(trainer, "saved")
    return [entry.get("grad_norm") for entry in trainer.state.log_history[: training.STEPS]]


def build_around_own_fsdp(setup, base):
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    args = training.arguments(setup, remove_unused_columns=False)
    model = XlaFullyShardedDataParallel(training.load(setup, base))
    optimizer = torch.optim.SGD(model.parameters(), models.LEARNING_RATE)
    return transformers.Trainer(model, args, train_dataset=models.dataset(setup.model), optimizers=(optimizer, None))


GRADIENTS = {
    "unclipped": clipping(0.0),
    "clipped": clipping(0.1),
    "accumulated": clipping(0.1, accumulation=2),
    "lora": clipping(0.001, setup=CASES["lora"]),
    "data-parallel": clipping(0.1, accumulation=2, setup=Setup("xla")),
    "spmd": clipping(0.1, accumulation=2, setup=CASES["spmd"]),
}


@pytest.mark.parametrize("setup", GRADIENTS.values(), ids=GRADIENTS)
@pytest.mark.stacks("xla-4.39", "xla-4.57")
def test_gradients_are_those_of_plain_sgd(lab, setup):
    logged = lab.run(train_and_log_norms, setup).results
    difference, norms = compare_with_plain_sgd(lab, setup)
    assert difference < 1e-7
    assert min(norms) > setup.args["max_grad_norm"]
    if setup.args["max_grad_norm"] or TRANSFORMERS >= (5, 3):  # earlier releases log a norm only when they clip
        assert logged == [pytest.approx(norms, rel=1e-5)] * setup.ranks


@pytest.mark.skipif(TRANSFORMERS >= (5, 3), reason="stock cannot train")
@pytest.mark.parametrize("limit", [0.0, 0.1])
@pytest.mark.stacks("xla-4.39", "xla-4.57")
def test_stock_averages_the_gradients_of_different_shards(lab, limit):
    lab.run(train_and_log_norms, clipping(limit), fixed=False)
    assert compare_with_plain_sgd(lab, clipping(limit))[0] > 1e-3


@pytest.mark.parametrize("fixed", [False, True], ids=["stock", "shim"])
@pytest.mark.stacks("xla-4.39", "xla-4.57")
def test_gradients_of_a_scripts_own_wrapper_and_optimizer(lab, fixed):
    setup = clipping(0.1, setup=Setup("xla"))
    lab.run(train_and_log_norms, setup, fixed=fixed, wrap_by_hand=True)
    difference, _ = compare_with_plain_sgd(lab, setup)
    assert difference < 1e-7 if fixed else difference > 1e-3


@pytest.mark.parametrize("setup", [V1, dataclasses.replace(V1, fsdp=FLAT)], ids=["v1", "flat"])
@pytest.mark.stacks("xla-4.39")
def test_load_best_reaches_the_shards(lab, setup):
    lab.run(scripts.run, setup, script="load_best_and_save", fixed=True)
    lab.assert_loads_as_live(setup)
    assert_same_tensors(lab.folder / "saved", lab.folder / "run/checkpoint-1")


def count_compilations(setup, base):
    import torch_xla.debug.metrics as metrics

    hfsavefix.apply()
    trainer = trained(setup, base)
    counts = [metrics.metric_data("CompileTime")[0]]
    for _ in range(2):
        trainer.save_model("saved")
        counts.append(metrics.metric_data("CompileTime")[0])
    return counts[1] - counts[0], counts[2] - counts[1]


def test_a_save_compiles_few_graphs_and_the_next_none(lab):
    first, second = lab.run(count_compilations, V1).results[0]
    assert first < len(tensors(lab.folder / "saved"))
    assert second == 0
