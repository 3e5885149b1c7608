"""The optimizer may train parameters that the model does not hold, as with sentence-transformers' `SoftmaxLoss`."""

import pytest
import torch
import transformers
from support import SINGLE, named, warnings_in

import hfsavefix
from hfsavefix.selftest import models, resuming, scripts
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow


class WithAHead(transformers.Trainer):
    """Nothing clears the head's gradients, so they add up."""

    def create_optimizer(self, *_):
        self.optimizer = torch.optim.AdamW(
            [{"params": self.model.parameters()}, {"params": self.head.parameters()}], 0.01
        )
        return self.optimizer

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        loss = outputs.loss + self.head(outputs.logits).square().mean()
        return (loss, outputs) if return_outputs else loss


def freeze(parameter):
    parameter.requires_grad, parameter.grad = False, None


def train(setup, base, folder, resume=None):
    """Returns the digests of the model and of the head."""
    trainer = resuming.build(setup, base, trainer_class=WithAHead, output_dir=folder)
    trainer.head = torch.nn.Linear(models.VOCABULARY, 2)
    for parameter in trainer.head.parameters() if setup.ranks > 1 else ():  # only rank 0's moments are saved
        parameter.register_hook(lambda gradient: trainer.accelerator.reduce(gradient, "mean"))
    if not resume:
        trainer.add_callback(scripts.AtStep(1, lambda: freeze(trainer.head.bias)))
    trainer.head.bias.requires_grad_(not resume)
    trainer.train(resume and f"{folder}/checkpoint-{resume}")
    return resuming.digest(trainer.model), resuming.digest(trainer.head)


def with_and_without(setup, base):
    assert train(setup, base, "stock") != train(setup, base, "stock", resume=2)
    hfsavefix.apply()
    train(setup, base, "stock", resume=4)
    assert train(setup, base, "run") == train(setup, base, "run", resume=2)


@pytest.mark.parametrize("setup", named({"single": SINGLE, "ddp": Setup("ddp")}))
@pytest.mark.stacks("4.39", cases=["single"])
def test_they_are_restored_by_a_resume(lab, setup):
    (warning,) = warnings_in(lab.run(with_and_without, setup).logs[0])
    assert "stock/checkpoint-4 is missing 1 parameters" in warning
