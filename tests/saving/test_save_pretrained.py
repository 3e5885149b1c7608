"""`save-pretrained`: a script's own `save_pretrained` and `merge_and_unload`, and saves without a Trainer."""

import contextlib
import dataclasses
import os
import runpy
import shutil
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
from backends.test_parallel import AUTO_EP, AUTO_TP, distributed
from support import (
    GATHER,
    TRANSFORMERS,
    assert_same_tensors,
    named,
    refusal,
    snapshot,
    tensors,
    trained,
)

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
EVERY_CUT = named(
    {"zero3": Setup("zero3"), "fsdp1": Setup("fsdp1")},
    {
        "zero3, LoRA": Setup("zero3", tuning="lora"),
        "fsdp1, flat parameters": Setup("fsdp1", fsdp={"use_orig_params": "false"}),
        "fsdp1, LoRA": Setup("fsdp1", tuning="lora"),
        "fsdp2": Setup("fsdp2", model="mixtral"),
        "fsdp2, LoRA": Setup("fsdp2", tuning="lora-added"),
        "tensor": distributed(tp_size=2),
        "pipeline": distributed(pp_size=2),
        "AutoTP": Setup("zero1", deepspeed=AUTO_TP),
        "AutoEP": Setup("zero1", model="experts", deepspeed=AUTO_EP),
        "xla": Setup("xla-fsdp"),
    },
)


def save_every_way(setup, base):
    hfsavefix.apply()
    trainer = training.cut(setup, base)
    trainer.save_model("saved")
    trainer.model.save_pretrained("saved")
    trainer.model.save_pretrained("shards", trainer.is_world_process_zero(), max_shard_size="15KB")
    hfsavefix.revert()
    hfsavefix.save(trainer.model_wrapped, "wrapped", processing_class=models.tokenizer())
    hfsavefix.save(trainer.model, "bare")
    hfsavefix.save(trainer=trainer, path="trainer", processing_class=models.tokenizer())
    training.record_logits(trainer, setup)
    return training.is_sharded(trainer, base)


@pytest.mark.parametrize("setup", EVERY_CUT)
@pytest.mark.stacks("xla-4.39", "xla-5.27", cases=["xla"])
def test_on_every_rank_it_saves_the_whole_model(lab, setup):
    assert all(lab.run(save_every_way, setup).results)
    lab.assert_loads_as_live(setup)
    for folder in ("shards", "wrapped", "bare", "trainer"):
        assert_same_tensors(lab.folder / folder, lab.folder / "saved")
        assert (lab.folder / folder / "tokenizer.json").exists() == (folder in ("wrapped", "trainer"))
        assert (lab.folder / folder / "hfsavefix.json").exists()
    assert (lab.folder / "shards/model.safetensors.index.json").exists() == (setup.tuning == "full")


def save_with_arguments(setup, base):
    hfsavefix.apply(dtype="bfloat16")
    trainer = trained(setup, base)
    other_format = {"save_original_format": False} if TRANSFORMERS >= (5,) else {"safe_serialization": False}
    plain = models.load(base, "full") if dist.get_rank() == 0 and setup.backend != "zero3" else None
    for folder, arguments in {"variant": {"variant": "fp32"}, "format": other_format}.items():
        trainer.model.save_pretrained(folder, **arguments)
        plain and plain.save_pretrained(f"stock-{folder}", **arguments)
    trainer.model.save_pretrained("saved", state_dict=trainer.model.state_dict() if setup.backend == "fsdp2" else None)
    training.record_logits(trainer, setup)


def test_its_arguments_are_honoured(lab):
    setup = Setup("fsdp2" if TRANSFORMERS >= (4, 53) else "fsdp1", model="mixtral")
    lab.run(save_with_arguments, setup)
    lab.assert_right(setup)
    for folder in ("variant", "format"):
        ours, stock = lab.folder / folder, lab.folder / f"stock-{folder}"
        assert set(os.listdir(ours)) == {"hfsavefix.json", *os.listdir(stock)}
        assert tensors(ours).keys() == tensors(stock).keys()


def save_on_one_rank(setup, base, rank):
    hfsavefix.apply(timeout=1)
    trainer = trained(setup, base)
    hfsavefix.save(trainer, "saved")
    before, message = snapshot("saved"), None
    if dist.get_rank() == rank:
        message = refusal(lambda: trainer.model.save_pretrained("saved"))
    dist.barrier()
    hfsavefix.apply(timeout=60)
    # Ranks that arrive for different kinds of save all raise, at once.
    save = trainer.model.save_pretrained if dist.get_rank() == rank else trainer.save_model
    mismatch = refusal(lambda: save("saved"))
    assert snapshot("saved") == before
    dist.barrier()
    trainer.model.save_pretrained("saved")
    training.record_logits(trainer, setup)
    return message, mismatch


@pytest.mark.parametrize(("backend", "rank"), [("zero3", 0), ("fsdp1", 0), ("fsdp2", 1)])
def test_on_one_rank_it_raises_and_does_not_pair_with_another_kind_of_save(lab, backend, rank):
    results = lab.run(save_on_one_rank, Setup(backend), rank=rank, timeout=40).results
    message = results[rank][0]
    assert f"rank {1 - rank} of 2 did not join" in message and "Every rank must call save_pretrained()" in message
    for _, mismatch in results:
        assert f"rank {rank} has called save_pretrained()" in mismatch
        assert f"rank {1 - rank} has called save_model()" in mismatch
    lab.assert_right(Setup(backend))


def gathered(trainer, setup, **options):
    if setup.backend == "zero3":
        import deepspeed

        return deepspeed.zero.GatheredParameters(list(trainer.model.parameters()))
    return type(trainer.model).summon_full_params(trainer.model, **options)


def save_as_people_do_on_stock(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base)
    is_main = trainer.is_world_process_zero()
    state = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    if is_main or setup.backend == "zero3":  # where the others have None
        trainer.model.save_pretrained("given", is_main_process=is_main, state_dict=state)
    with gathered(trainer, setup):
        if is_main:
            whole = {name: p.detach().clone() for name, p in trainer.model.named_parameters()}
            trainer.model.save_pretrained("saved", **({} if setup.backend == "zero3" else {"state_dict": whole}))
    training.record_logits(trainer, setup)
    if is_main and setup.backend == "zero3":
        assert "placeholders" in refusal(
            lambda: trainer.model.save_pretrained("no", state_dict={"lm_head.weight": torch.empty(0)})
        )


@pytest.mark.parametrize("setup", named({}, {"zero3": Setup("zero3", zero=GATHER), "fsdp1": Setup("fsdp1")}))
def test_with_whole_weights_it_is_stocks(lab, setup):
    lab.run(save_as_people_do_on_stock, setup)
    lab.assert_right(setup)
    assert_same_tensors(lab.folder / "given", lab.folder / "saved")
    assert (lab.folder / "given/hfsavefix.json").exists() and not (lab.folder / "no").exists()


def save_a_small_adapter_from_rank_0(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base)
    if trainer.is_world_process_zero():
        trainer.model.save_pretrained("saved")
    training.record_logits(trainer, setup)


def test_an_adapter_that_zero3_keeps_gathered_still_saves_from_one_rank(lab):
    setup = Setup("zero3", tuning="lora", zero={"stage3_param_persistence_threshold": 100})
    lab.run(save_a_small_adapter_from_rank_0, setup)
    lab.assert_right(setup)


def merge_and_unload(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base, learning_rate=3.0)
    training.record_logits(trainer, setup)
    units = [module for module in trainer.model.modules() if hasattr(module, "reshard")]
    for unit in units:  # FSDP2's gathered copies, as reshard_after_forward=False leaves them
        unit.unshard()
    assert "merge_lora=True" in refusal(trainer.model.merge_and_unload)
    for unit in units:
        unit.reshard()
    with contextlib.nullcontext() if setup.backend == "fsdp2" else gathered(trainer, setup):
        merged = trainer.model.merge_and_unload()
    merged.save_pretrained("saved")
    trainer.model = merged
    trainer.save_model("by the trainer")


@pytest.mark.parametrize("setup", named({"zero3": Setup("zero3")}, {"fsdp1": Setup("fsdp1"), "fsdp2": Setup("fsdp2")}))
@pytest.mark.stacks("4.39")
def test_merge_and_unload_merges_rightly_or_raises(lab, setup):
    setup = dataclasses.replace(setup, tuning="lora")
    lab.run(merge_and_unload, setup)
    assert not (lab.folder / "saved/adapter_config.json").exists()
    assert_same_tensors(lab.folder / "saved", lab.folder / "by the trainer")
    lab.assert_loads_as_live(setup)


def run_the_accelerate_loop(setup, base):
    own = shutil.copytree(base, f"base-{dist.get_rank()}")
    models.tokenizer().save_pretrained(own)
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2) if setup.backend == "fsdp2" else None
    os.environ["ACCELERATE_USE_CPU"] = "true"
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/accelerate_loop.py"))
    model = example["main"](own, "saved", accelerate.Accelerator(cpu=True, fsdp_plugin=plugin))
    inputs = models.batch("llama")
    with torch.no_grad():
        logits = model.eval()(**inputs).logits
    if dist.get_rank() == 0:
        torch.save({"inputs": inputs, "logits": logits}, "live.pt")
    return type(model).__name__


@pytest.mark.parametrize(
    ("backend", "kind"),
    [("ddp", "DistributedDataParallel"), ("fsdp2", "FSDPLlamaForCausalLM")],
)
def test_the_accelerate_example(lab, backend, kind):
    assert lab.run(run_the_accelerate_loop, Setup(backend)).results == [kind] * 2
    lab.assert_loads_as_live(Setup(backend))
    assert (lab.folder / "saved/tokenizer.json").exists()


def shard_a_plain_module(setup, base):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5))
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    hfsavefix.save(fully_shard(model), "saved")
    torch.testing.assert_close(tensors("saved"), expected, atol=0, rtol=0)
    with pytest.raises(ValueError, match="path"):
        hfsavefix.save(model)


def test_a_plain_module_under_fully_shard(lab):
    lab.run(shard_a_plain_module, Setup("fsdp2"))
