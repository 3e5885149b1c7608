"""Stock leaves weights that were unfrozen beside LoRA out of the adapter's file, but ZeRO's shards hold them."""

import pytest
from support import CHECKPOINTS, GATHER, named, refusal, tensors

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
SETUPS = {
    "zero2": Setup("zero2", tuning="lora"),
    "zero3, tied": Setup("zero3", model="tied", tuning="lora", zero=GATHER),
    "zero3, no gather": Setup("zero3", tuning="lora"),
}


def train_on_stock(setup, base):
    model = models.load(base, setup.tuning)
    for name, parameter in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "0.self_attn.q_proj.base_layer.weight")):
            parameter.requires_grad_()
    trainer = training.build(setup, base, model=model, **CHECKPOINTS)
    trainer.train()
    training.record_logits(trainer, setup)


@pytest.mark.parametrize("setup", named(SETUPS))
@pytest.mark.stacks("4.39", cases=["zero2", "zero3, no gather"])
def test_recover_takes_all_that_the_optimizer_held(lab, setup):
    lab.run(train_on_stock, setup)
    checkpoint = lab.folder / "run/checkpoint-2"
    assert lab.reload(setup, checkpoint).get("difference", 1) > 1e-4
    report = hfsavefix.check(checkpoint)
    assert not report.ok and "global_step2" in report.command
    hfsavefix.recover(lab.folder / "run", lab.folder / "saved")
    hfsavefix.recover(lab.folder / "run", lab.folder / "merged", merge_lora=True)
    hfsavefix.recover(f"file://{lab.folder}/run", lab.folder / "fetched")
    for folder in ("saved", "merged", "fetched"):
        lab.assert_loads_as_live(setup, folder)
    assert not any("mlp" in name for name in tensors(lab.folder / "saved"))

    for file in checkpoint.glob("*/*optim_states.pt"):
        file.unlink()
    assert "optim_states" in refusal(lambda: hfsavefix.recover(checkpoint, lab.folder / "without"))
