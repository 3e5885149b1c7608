"""What works on stock keeps working: subclasses, other writers, callbacks that save, and saves from one rank."""

import copy
import dataclasses
import inspect
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from support import (
    EVERY_BACKEND,
    FULL,
    IN_BOTH_MODES,
    SHARDED,
    SINGLE,
    TRANSFORMERS,
    assert_same_tensors,
    named,
    refusal,
    tensors,
    trained,
    warnings_in,
)

import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup

pytestmark = [pytest.mark.slow, IN_BOTH_MODES]
PREPARED = Setup("ddp", wrap=("prepare",), args={"remove_unused_columns": False})


def save_from_rank_0(setup, base):
    hfsavefix.apply(timeout=5)
    trainer = trained(setup, base)
    if trainer.args.process_index == 0:
        trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.parametrize("setup", named({"ddp": PREPARED}, {"zero2": Setup("zero2")}))
def test_an_unsharded_save_from_rank_0_alone(lab, setup):
    lab.run(save_from_rank_0, setup)
    lab.assert_right(setup)


def dvclives_callback():
    """transformers' own, with a stand-in for DVCLive's client. It saves a model as W&B's does."""
    callback = object.__new__(transformers.integrations.DVCLiveCallback)
    vars(callback).update(_initialized=True, _log_model=True, live=mock.Mock())

    class AtTheEnd(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, **kwargs):
            args = copy.copy(args)
            args.output_dir, args.deepspeed, args.deepspeed_plugin = ".", None, None
            callback.on_train_end(args, state, control, **kwargs)
            if state.is_world_process_zero and Path("last").exists():
                Path("last").rename("artifact")

    return AtTheEnd()


def train_with_a_logging_callback(setup, base, from_all_ranks, late=0):
    class SavesOnAllRanks(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            args = copy.copy(args)
            args.deepspeed = args.deepspeed_plugin = None
            second = transformers.Trainer(args=args, model=model, eval_dataset=["fake"])
            time.sleep(late * args.process_index)
            second.save_model("artifact")

    hfsavefix.apply()
    trainer = training.build(setup, base)
    trainer.add_callback(SavesOnAllRanks() if from_all_ranks else dvclives_callback())
    trainer.train()
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.parametrize(
    "setup",
    named(
        {"fsdp1": Setup("fsdp1"), "ddp": Setup("ddp")},
        {"fsdp1-full": Setup("fsdp1", fsdp=FULL), "fsdp2": Setup("fsdp2"), "zero3": Setup("zero3")},
    ),
)
@pytest.mark.long(cases=["fsdp1-full-diffs"])  # it sits out its timeout
@pytest.mark.fails_with_diffs(
    "only the shim warns that the second Trainer saved nothing",
    match="not enough values to unpack",
    cases=["fsdp1-diffs", "fsdp2-diffs"],
)
@pytest.mark.fails_with_diffs(
    "rank 0 gathers alone and hangs, as on stock", match="exit codes", cases=["fsdp1-full-diffs"]
)
@pytest.mark.fails_with_diffs(
    "the second Trainer has no DeepSpeed engine, as on stock",
    match="no attribute 'save_checkpoint'",
    cases=["zero3-diffs"],
)
def test_the_wandb_pattern(lab, setup):
    run = lab.run(train_with_a_logging_callback, setup, from_all_ranks=False)
    lab.assert_right(setup)
    if setup.backend == "ddp":
        lab.assert_right(setup, "artifact")
    else:
        (warning,) = warnings_in(run.logs[0])
        assert "another Trainer sharded this model" in warning
        assert not list((lab.folder / "artifact").iterdir())


@pytest.mark.parametrize("setup", named({"fsdp1": Setup("fsdp1", fsdp=FULL)}, {"one-rank": Setup("zero3", ranks=1)}))
@pytest.mark.fails_with_diffs(
    "the second Trainer has no DeepSpeed engine, as on stock",
    match="no attribute 'save_checkpoint'",
    cases=["one-rank-diffs"],
)
def test_a_second_trainer_on_all_ranks_saves_the_model(lab, setup):
    lab.run(train_with_a_logging_callback, setup, from_all_ranks=True)
    lab.assert_right(setup, "artifact")


@pytest.mark.fails_with_diffs("the second Trainer saves nothing, as on stock", match="no folder")
def test_a_second_trainer_waits_for_a_late_rank(lab):
    lab.run(train_with_a_logging_callback, Setup("fsdp2"), from_all_ranks=True, late=4)
    lab.assert_right(Setup("fsdp2"), "artifact")


def save_through_an_override(setup, base):
    class IgnoresTheStateDict(transformers.Trainer):
        calls = 0

        def _save(self, output_dir=None, state_dict=None):
            self.calls += 1
            if "should_save" in inspect.getsource(transformers.Trainer._save) and dist.is_initialized():
                dist.barrier()  # all ranks come here on this release
            if self.args.should_save:
                self.model.save_pretrained(output_dir)
                Path(output_dir, "extra").mkdir()
                Path(output_dir, "extra/notes.txt").write_text("mine")

    hfsavefix.apply()
    trainer = trained(setup, base, trainer_class=IgnoresTheStateDict)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return trainer.calls


@pytest.mark.parametrize("setup", EVERY_BACKEND)
@pytest.mark.stacks("4.39", cases=["single-diffs", "ddp-diffs", "fsdp1-diffs", "zero3-diffs", "fsdp2-diffs"])
@pytest.mark.fails_with_diffs(
    "an overridden `_save` is not called, as on stock", match="assert 0 == 1", cases=["fsdp1-diffs", "fsdp2-diffs"]
)
@pytest.mark.fails_with_diffs(
    "only DeepSpeed's checkpoint is left, as on stock", match="no weights", cases=["zero3-diffs"]
)
def test_an_overridden_writer_that_ignores_the_state_dict(lab, setup):
    assert lab.run(save_through_an_override, setup).results[0] == 1
    lab.assert_right(setup)
    assert (lab.folder / "saved/extra/notes.txt").read_text() == "mine"


def save_as_bin(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base, save_safetensors=False)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.skipif(TRANSFORMERS >= (5,), reason="v5 writes safetensors only")
@pytest.mark.parametrize("setup", SHARDED)
@pytest.mark.stacks("4.39", cases=["fsdp1-diffs", "zero3-diffs", "fsdp2-diffs"])
def test_bin_output(lab, setup):
    lab.run(save_as_bin, setup)
    assert (lab.folder / "saved/pytorch_model.bin").exists()
    lab.assert_right(setup)


def save_a_plain_module(setup, base):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = models.load(base, "full")
            self.register_buffer("marker", torch.empty(0))

        def forward(self, input_ids, labels):
            return {"loss": self.inner(input_ids=input_ids, labels=labels).loss}

    hfsavefix.apply()
    model = Plain()
    model.config = model.inner.config  # DeepSpeed's integration reads it
    trained(setup, base, model=model).save_model("saved")


@pytest.mark.parametrize("setup", EVERY_BACKEND)
@pytest.mark.fails_with_diffs(
    "safetensors refuses tied tensors, as on stock", match="share memory", cases=["single-diffs", "ddp-diffs"]
)
@pytest.mark.fails_with_diffs(
    "only DeepSpeed's checkpoint is left, as on stock", match="no tensors in", cases=["zero3-diffs"]
)
def test_a_plain_module_with_ties_and_an_empty_buffer(lab, setup):
    setup = dataclasses.replace(setup, model="tied")
    lab.run(save_a_plain_module, setup)
    expected = {f"inner.{name}": tensor for name, tensor in tensors(lab.reference(setup)).items()}
    expected |= {"inner.lm_head.weight": expected["inner.model.embed_tokens.weight"], "marker": torch.empty(0)}
    torch.testing.assert_close(tensors(lab.folder / "saved"), expected)


def save_an_adapter_and_count_bytes(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base)
    Path("saved").mkdir(exist_ok=True)
    if trainer.is_world_process_zero():
        Path("saved/README.md").write_text("My own words.")
    moved, transfer = [], dist.batch_isend_irecv
    dist.batch_isend_irecv = lambda messages: moved.extend(m.tensor.nbytes for m in messages) or transfer(messages)
    trainer.save_model("saved")
    return sum(moved)


@pytest.mark.parametrize("setup", SHARDED)
@pytest.mark.stacks("4.39")
@pytest.mark.fails_with_diffs("it counts the shim's own transfers", match="assert 0 < 0")
def test_an_adapter_is_saved_without_gathering_its_base_and_keeps_the_model_card(lab, setup):
    moved = lab.run(save_an_adapter_and_count_bytes, dataclasses.replace(setup, tuning="lora")).results[0]
    assert 0 < moved <= sum(tensor.nbytes for tensor in tensors(lab.folder / "saved").values())
    assert "My own words." in (lab.folder / "saved/README.md").read_text()


def save_a_prompt(setup, base):
    import peft

    hfsavefix.apply()
    torch.manual_seed(0)
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=5)
    trainer = trained(setup, base, model=peft.get_peft_model(models.load(base, "full"), config))
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.stacks("4.39", cases=["shim"])  # with the diffs it would sit out its timeout there
@pytest.mark.fails_with_diffs("rank 0 runs the sharded encoder alone, as on stock", match="exit codes")
def test_an_adapter_that_is_computed_when_saved(lab):
    lab.run(save_a_prompt, Setup("zero3"))
    lab.assert_loads_as_live(Setup("zero3"))


def save_without_patching(setup, base):
    stock = dict(vars(transformers.Trainer))
    trainer = trained(setup, base)
    hfsavefix.save(trainer, Path("saved"), max_shard_size=10_000)
    training.record_logits(trainer, setup)
    assert all(value is vars(transformers.Trainer)[name] for name, value in stock.items())


@pytest.mark.parametrize("setup", EVERY_BACKEND)
def test_save_needs_no_monkeypatch(lab, setup):
    lab.run(save_without_patching, setup)
    assert len(list((lab.folder / "saved").glob("model-*.safetensors"))) > 2
    lab.assert_right(setup)


def save_a_model_that_cannot_be_listed(setup, base):
    hfsavefix.apply()
    model = models.load(base, "full")
    model.unused = torch.nn.LazyLinear(3)
    model.state_dict = lambda: {
        name: tensor for name, tensor in model.named_parameters() if not name.startswith("unused")
    }
    trainer = training.build(setup, base, model=model)
    trainer.save_model("saved")


@pytest.mark.fails_with_diffs("only the shim writes the manifest", match="hfsavefix.json")
def test_a_model_that_only_upstream_can_save(lab):
    lab.run(save_a_model_that_cannot_be_listed, SINGLE)
    assert_same_tensors(lab.folder / "saved", lab.base(SINGLE))
    assert (lab.folder / "saved/hfsavefix.json").exists()


def evaluate_around_a_lonely_save(setup, base):
    hfsavefix.apply(timeout=0.2)
    trainer = trained(setup, base, bf16=True)
    before = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        refusal(lambda: trainer.save_model("lonely"))
    assert trainer.evaluate()["eval_loss"] == before
    hfsavefix.save(trainer, "saved")


@pytest.mark.fails_with_diffs("only the shim refuses a save from one rank", match="exit codes")
def test_fsdp2_stays_in_step_after_one_rank_has_looked_at_it(lab):
    lab.run(evaluate_around_a_lonely_save, Setup("fsdp2", model="tied"))
    assert all(not torch.equal(tensor, tensor.bfloat16().float()) for tensor in tensors(lab.folder / "saved").values())


class WithAHead(torch.nn.DataParallel):
    def __init__(self):
        super().__init__(torch.nn.Linear(2, 2))
        self.head = torch.nn.Linear(2, 2)


def save_and_load_a_wrapper_with_weights(setup, base):
    hfsavefix.apply()
    saved, loaded = WithAHead(), WithAHead()
    training.build(setup, base, model=saved).save_model("saved")
    training.build(setup, base, model=loaded)._load_from_checkpoint("saved")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0)


def test_a_subclass_of_a_wrapper_keeps_its_own_weights(lab):
    lab.run(save_and_load_a_wrapper_with_weights, SINGLE)
    assert tensors(lab.folder / "saved").keys() == WithAHead().state_dict().keys()
