"""Tensor, expert, context, sequence and pipeline parallelism: the cut model is saved whole."""

import dataclasses
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import assert_same_tensors, named, read_json, refusal, slow, snapshot, tensors, version

import hfsavefix
from hfsavefix.saving.plan import planning
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup


def distributed(model="even", tuning="full", **sizes):
    ranks = 1
    for way in ("tp_size", "fsdp_size", "pp_size", "dp_replicate_size"):
        ranks *= sizes.get(way, 1)
    return Setup("distributed", ranks, model=model, tuning=tuning, parallel=sizes)


AUTO_TP = {"tensor_parallel": {"autotp_size": 2}}
PACKED = [
    {"patterns": [r".*gate_up_proj\.weight$"], "partition_type": "column", "shape": [2, -1], "partition_dim": 0},
    {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
]
PACKED_AUTO_TP = {
    "tensor_parallel": {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": PACKED}}
}
# With an optimizer of its own, DeepSpeed makes the experts' parameter groups.
OWN_OPTIMIZER = {"optimizer": {"type": "SGD", "params": {"lr": "auto"}}}
AUTO_EP = {
    **OWN_OPTIMIZER,
    "expert_parallel": {"enabled": True, "autoep_size": 2, "use_grouped_mm": False, "preset_model": "mixtral"},
}
ONE_ROW = {"per_device_train_batch_size": 1}
CUTS = named(
    {"tensor": distributed(tp_size=2), "pipeline": distributed(pp_size=2)},
    {
        "tensor, tied": distributed("even-tied", tp_size=2),
        "tensor, packed": distributed("phi3", tp_size=2),
        "tensor, packed experts": distributed("experts", tp_size=2),
        "tensor, LoRA": distributed(tuning="lora", tp_size=2),
        "expert": distributed("experts", tp_size=2, ep_size=2),
        "FSDP, uneven": distributed("llama", fsdp_size=3),
        "FSDP with tensor": distributed("even-tied", fsdp_size=2, tp_size=2),
        "FSDP with expert": distributed("experts", fsdp_size=4, ep_size=2),
        "pipeline, tied": distributed("even-tied", pp_size=3),
        "pipeline, LoRA": distributed(tuning="lora", pp_size=2),
        "context with FSDP2": Setup("fsdp2", model="tied", parallel={"cp_size": 2}),
        "Ulysses with ZeRO-3": Setup("zero3", parallel={"sp_size": 2, "sp_backend": "deepspeed"}, args=ONE_ROW),
        "AutoTP, uneven": Setup("zero1", deepspeed=AUTO_TP),
        "AutoTP, tied": Setup("zero1", model="even-tied", deepspeed=AUTO_TP),
        "AutoTP, packed": Setup("zero1", model="phi3", deepspeed=PACKED_AUTO_TP),
        "AutoTP with ZeRO-3": Setup("zero3", 4, model="even", deepspeed=AUTO_TP),
        "AutoEP": Setup("zero1", model="experts", deepspeed=AUTO_EP),
        "AutoEP with ZeRO-3": Setup("zero3", 4, model="experts", deepspeed=AUTO_EP),
    },
)


def save_three_ways(setup, base):
    hfsavefix.apply()
    planning.BATCH_BYTES = 1000  # so that most tensors travel in pieces, which end in the middle of a row
    trainer = training.cut(setup, base)
    trainer.save_model("saved")
    hfsavefix.save(trainer, "spread", dtype="bfloat16", writers=setup.ranks)
    training.record_logits(trainer, setup)
    return training.is_sharded(trainer, base)


@pytest.mark.parametrize("setup", CUTS)
def test_a_cut_model_is_saved_whole(lab, setup):
    assert all(lab.run(save_three_ways, setup).results)
    lab.assert_loads_as_live(setup)
    saved, base = tensors(lab.folder / "saved"), tensors(lab.base(setup))
    if setup.tuning == "full":
        assert {name: t.shape for name, t in saved.items()} == {name: t.shape for name, t in base.items()}
        is_cut_twice = setup.backend == "zero3" and setup.deepspeed  # DeepSpeed gathers those, for one writer
        assert len(list(lab.folder.glob("spread/*.safetensors"))) == (1 if is_cut_twice else setup.ranks)
        assert "distributed_config" not in read_json(lab.folder / "saved/config.json")
    torch.testing.assert_close(
        tensors(lab.folder / "spread"), {n: t.bfloat16() for n, t in saved.items()}, atol=0, rtol=0
    )
    assert hfsavefix.check(lab.folder / "saved", deep=True).ok and (lab.folder / "saved/hfsavefix.json").exists()


def with_deepspeed_experts(base, ep_size):
    from deepspeed.moe.layer import MoE

    class Experts(MoE):
        def forward(self, hidden):
            return super().forward(hidden)[0]

    model = models.load(base, "full")
    layer = model.model.layers[0]
    layer.mlp = Experts(16, layer.mlp, num_experts=4, ep_size=ep_size, drop_tokens=False, use_rts=False)
    torch.manual_seed(dist.get_rank())
    for parameter in layer.mlp.deepspeed_moe.experts.parameters():
        parameter.data.normal_(std=0.3)
    return model


def save_deepspeed_experts(setup, base):
    trainer = training.cut(setup, base, model=with_deepspeed_experts(base, ep_size=2))
    trainer.save_model("stock")
    hfsavefix.apply()
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


def load_deepspeed_experts(setup, base):
    """`from_pretrained` cannot build a model that a script has edited."""
    model, live = with_deepspeed_experts(base, ep_size=1).eval(), torch.load("live.pt", weights_only=True)
    model.model.layers[0].mlp.set_deepspeed_parallelism()
    missing = model.load_state_dict(tensors("stock"), strict=False).missing_keys
    model.load_state_dict(tensors("saved"))
    with torch.no_grad():
        return missing, float((model(**live["inputs"]).logits - live["logits"]).abs().max())


@pytest.mark.slow
def test_deepspeed_moe_saves_every_ranks_experts(lab):
    setup = Setup("zero1", deepspeed=OWN_OPTIMIZER)
    if version("deepspeed") < (0, 20):
        pytest.skip("its MoE layers need a GPU")
    lab.run(save_deepspeed_experts, setup)
    ((missing_on_stock, difference),) = lab.run(load_deepspeed_experts, dataclasses.replace(setup, ranks=1)).results
    assert {name.split(".")[7] for name in missing_on_stock} == {"2", "3"}
    assert difference < 1e-5


def fail_and_rescue(setup, base):
    hfsavefix.apply()
    trainer = training.cut(setup, base)
    trainer.save_model("saved")
    Path("file").touch()
    return refusal(lambda: trainer.save_model("file/saved"))


@pytest.mark.parametrize(
    "setup",
    [slow(distributed("phi3", tp_size=2), id="packed"), slow(distributed("even-tied", pp_size=2), id="pipeline")],
)
def test_a_rescue_can_be_recovered(lab, setup):
    assert "_rescue" in lab.run(fail_and_rescue, setup).results[0]
    hfsavefix.recover(next(lab.folder.glob("run/_rescue*")), lab.folder / "recovered")
    assert_same_tensors(lab.folder / "recovered", lab.folder / "saved")


@pytest.mark.slow
@pytest.mark.parametrize("config", [AUTO_TP, AUTO_EP], ids=["AutoTP", "AutoEP"])
def test_recover_never_takes_one_ranks_part_for_the_model(lab, config):
    lab.run(fail_and_rescue, Setup("zero1", model="experts" if config is AUTO_EP else "even", deepspeed=config))
    with pytest.raises(hfsavefix.SaveError, match="ds_to_universal"):
        hfsavefix.recover(next(lab.folder.glob("run/_rescue*")), lab.folder / "recovered")


def save_an_unclaimed_model(setup, base):
    """Cut by hand, with Megatron's mark: half of the vocabulary on each rank."""
    hfsavefix.apply()
    trainer = training.cut(setup, base)
    head = trainer.model.lm_head.weight
    head.tensor_model_parallel = True
    trainer.save_model("saved")
    before = snapshot("saved")
    head.data = head.data.chunk(2)[dist.get_rank()].clone()
    if dist.get_rank() == 0:
        return refusal(lambda: trainer.save_model("saved")), snapshot("saved") == before
    return None


def test_an_unclaimed_model_is_published_only_if_it_fits_its_architecture(lab):
    message, is_untouched = lab.run(save_an_unclaimed_model, Setup("ddp")).results[0]
    assert "does not handle tensor parallelism" in message and "lm_head.weight" in message and is_untouched
    assert hfsavefix.check(lab.folder / "saved").ok
