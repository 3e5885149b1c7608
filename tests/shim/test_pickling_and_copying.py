"""Whatever could be pickled, copied or subclassed on stock still can."""

import copy
import dataclasses
import importlib
import io
import json
import pickle
import weakref
from pathlib import Path

import pytest
import transformers
from support import CHECKPOINTS, SINGLE, TRANSFORMERS, trained

import hfsavefix
from hfsavefix.selftest import training

pytestmark = pytest.mark.stacks("4.39")


def copy_the_wrapped(setup, base):
    hfsavefix.apply()
    from transformers.trainer_utils import get_last_checkpoint

    trainer = trained(setup, base, **CHECKPOINTS)
    for function in (get_last_checkpoint, transformers.Trainer.save_model):
        assert b"hfsavefix" not in pickle.dumps(function)
        assert pickle.loads(pickle.dumps(function)) == copy.deepcopy(function) == copy.copy(function) == function
    method = copy.deepcopy(trainer.model.save_pretrained)
    assert method.__self__ is not trainer.model
    method("copied")
    pickle.loads(pickle.dumps(trainer.model.save_pretrained))("saved")
    training.record_logits(trainer, setup)

    def job():
        return get_last_checkpoint("run")

    return job() if TRANSFORMERS < (5,) else pickle.loads(importlib.import_module("cloudpickle").dumps(job))()


def test_wrapped_functions_and_methods_pickle_and_copy(lab):
    assert lab.run(copy_the_wrapped, SINGLE).results == ["run/checkpoint-2"]
    lab.assert_right(SINGLE)
    lab.assert_right(SINGLE, "copied")


def without_weak_references(trainer):
    """Pickles it. torch and accelerate hold such references, on stock too."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value):
            return (type(None), ()) if isinstance(value, weakref.ref) else super().reducer_override(value)

    Pickler(file := io.BytesIO()).dump(trainer)
    return file.getvalue()


class Copies(transformers.Trainer):
    """Copies itself in a step, and in the middle of a checkpoint."""

    seen = None

    def training_step(self, *args, **kwargs):
        self.copy_itself()
        return super().training_step(*args, **kwargs)

    def _save(self, *args, **kwargs):
        self.copy_itself()
        super()._save(*args, **kwargs)

    def copy_itself(self):
        pickled = without_weak_references(self)
        Copies.seen.append(any(f"hfsavefix.{part}".encode() in pickled for part in ("shim", "training")))
        for clone in (copy.deepcopy(self), pickle.loads(pickled)):
            assert clone.get_train_dataloader.__self__ is clone and clone.state.global_step == self.state.global_step


def copy_a_trainer(setup, base):
    hfsavefix.apply()
    Copies.seen = []
    for steps, resumes in ((1, None), (2, True), (2, True)):  # the last has finished already
        trainer = training.build(setup, base, Copies, max_steps=steps, **CHECKPOINTS)
        trainer.train(resumes)
        trainer.copy_itself()
    clone = copy.deepcopy(trainer)
    clone.save_model("saved")
    training.record_logits(trainer, setup)
    return Copies.seen


@pytest.mark.skipif(TRANSFORMERS < (5,), reason="an older Trainer holds what cannot be copied")
def test_a_trainer_pickles_and_copies_during_and_after_training(lab):
    assert lab.run(copy_a_trainer, SINGLE).results[0] == [False] * 8
    lab.assert_right(SINGLE)


@dataclasses.dataclass
class RicherState(transformers.TrainerState):
    tokens: int = 7


class Unhashable(transformers.Trainer):
    def __eq__(self, other):
        return self is other


def resume_an_odd_trainer(setup, base):
    hfsavefix.apply(save_at_end=True)
    transformers.trainer.TrainerState = RicherState
    for steps, resumes in ((1, None), (2, True)):
        trainer = training.build(setup, base, Unhashable, max_steps=steps, **CHECKPOINTS)
        trainer.train(resumes)
    training.record_logits(trainer, setup)
    return json.loads(Path("run/checkpoint-2/trainer_state.json").read_text())["tokens"]


def test_a_trainer_may_be_unhashable_and_its_state_may_have_more_fields(lab):
    assert lab.run(resume_an_odd_trainer, SINGLE).results == [7]
    lab.assert_right(SINGLE, "run")
