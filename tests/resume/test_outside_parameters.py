"""The optimizer may train parameters that the model does not hold, as with sentence-transformers' `SoftmaxLoss`."""

import pytest
import torch
import transformers
from support import SINGLE, named, warnings_in

import hfsavefix
from hfsavefix.selftest import models, resuming, scripts
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}


class WithAHead(transformers.Trainer):
    def create_optimizer(self, *_):
        self.optimizer = torch.optim.AdamW(
            [{"params": self.model.parameters()}, {"params": self.head.parameters()}], 0.01
        )
        return self.optimizer

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        self.head.zero_grad()  # Trainer clears only the model's
        outputs = model(**inputs)
        loss = outputs.loss + self.head(outputs.logits).square().mean()
        return (loss, outputs) if return_outputs else loss


def train(setup, base, folder, resume=None, **settings):
    """Returns the digests of the model and of the head, after step 2 and at the end."""
    trainer = resuming.build(setup, base, trainer_class=WithAHead, output_dir=folder, **settings)
    trainer.head, seen = torch.nn.Linear(models.VOCABULARY, 2), []
    for parameter in trainer.head.parameters() if setup.ranks > 1 else ():  # only rank 0's moments are saved
        parameter.register_hook(lambda gradient: trainer.accelerator.reduce(gradient, "mean"))

    def note():
        seen.append((resuming.digest(trainer.model), resuming.digest(trainer.head)))

    trainer.add_callback(scripts.AtStep(2, note))
    if not resume:
        trainer.add_callback(scripts.AtStep(1, lambda: trainer.head.bias.requires_grad_(False)))
    trainer.head.bias.requires_grad_(not resume)
    trainer.train(resume and f"{folder}/checkpoint-{resume}")
    note()
    return seen


def with_and_without(setup, base):
    assert train(setup, base, "stock")[-1] != train(setup, base, "stock", resume=2)[-1]
    hfsavefix.apply()
    train(setup, base, "stock", resume=4)
    assert train(setup, base, "run")[-1] == train(setup, base, "run", resume=2)[-1]
    best, end = train(setup, base, "best", metric_for_best_model="loss", **BEST)
    assert best == end


@pytest.mark.parametrize("setup", named({"single": SINGLE, "ddp": Setup("ddp")}))
@pytest.mark.stacks("4.39", cases=["single"])
def test_they_are_restored_by_a_resume_and_by_load_best(lab, setup):
    (warning,) = warnings_in(lab.run(with_and_without, setup).logs[0])
    assert "stock/checkpoint-4 is missing 1 parameters" in warning
