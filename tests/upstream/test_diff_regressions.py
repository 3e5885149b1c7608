"""Programs that a diff could make worse. The working programs and the drawn ones run with the diffs too."""

import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from support import CHECKPOINTS, GATHER, SINGLE, TRANSFORMERS, assert_same_tensors, diffs, tensors, trained

from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup, version

pytestmark = pytest.mark.slow
FSDP1, FSDP2, ZERO3 = Setup("fsdp1"), Setup("fsdp2"), Setup("zero3")
SHARDED = pytest.mark.parametrize("setup", [FSDP1, FSDP2, ZERO3], ids=lambda setup: setup.backend)


def resume_and_load_best(setup, base):
    """The learning rate is so large that the first step is the best."""

    def train(checkpoint=None, **settings):
        trainer = training.build(
            setup, base, **CHECKPOINTS, optim="adamw_torch", remove_unused_columns=False, **settings
        )
        trainer.train(checkpoint)
        return trainer

    diffs.stop_tracing()
    first = {name: tensor.clone() for name, tensor in train(max_steps=1, output_dir="one").model.state_dict().items()}
    unbroken, resumed = train(), train("run/checkpoint-1", output_dir="resumed")
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=1e-4, rtol=0)
    load_best(resumed, "run/checkpoint-1")
    torch.testing.assert_close(resumed.model.state_dict(), first, atol=0, rtol=0)


@pytest.mark.parametrize("model", ["neox", "mixtral"])
@pytest.mark.parametrize("wrap", [(), ("compile",)], ids=["plain", "compiled"])
def test_a_model_whose_tensors_are_renamed_on_saving(diff_lab, model, wrap):
    diff_lab.run(resume_and_load_best, Setup("single", ranks=1, model=model, wrap=wrap))


def save_through_a_writer_that_ignores_the_state_dict(setup, base):
    class Ignores(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            if self.args.should_save:
                os.makedirs(output_dir, exist_ok=True)
                safetensors.torch.save_file({"head": torch.ones(2)}, Path(output_dir, "head.safetensors"))
                self.model.save_pretrained(output_dir)

    trainer = trained(setup, base, trainer_class=Ignores, **CHECKPOINTS)
    trainer.save_model("empty")
    trainer.save_model("older")


@SHARDED
@pytest.mark.stacks("4.39")
def test_a_writer_that_ignores_the_state_dict_leaves_what_stock_leaves(diff_lab, setup):
    shutil.copytree(diff_lab.base(setup), diff_lab.folder / "older")
    diff_lab.run(save_through_a_writer_that_ignores_the_state_dict, setup, timeout=60)
    if setup == ZERO3:
        for folder in ("run/checkpoint-2", "empty", "older"):
            assert len(list((diff_lab.folder / folder).glob("global_step2/*optim_states.pt"))) == 2
            assert [path.name for path in (diff_lab.folder / folder).glob("*.safetensors")] == ["head.safetensors"]
    else:
        assert_same_tensors(diff_lab.folder / "older", diff_lab.base(setup))


def free_memory_and_save(setup, base):
    trainer = trained(setup, base)
    training.record_logits(trainer, setup)
    trainer.accelerator.free_memory()
    trainer.save_model("saved")


@SHARDED
@pytest.mark.stacks("4.39")
def test_a_save_after_free_memory(diff_lab, setup):
    diff_lab.run(free_memory_and_save, setup, timeout=60)
    diff_lab.assert_right(setup)


def save_as_fastchat_does(setup, base):
    trainer = trained(setup, base)
    state_dict = {name: tensor.cpu() for name, tensor in trainer.model.state_dict().items()}
    if trainer.args.should_save:
        trainer._save("saved", state_dict=state_dict)


@pytest.mark.stacks("4.39")
def test_placeholders_that_rank_0_passes_to_the_writer_give_an_error_line(diff_lab):
    assert "gets empty tensors" in diff_lab.run(save_as_fastchat_does, ZERO3).logs[0]


def save_the_config_and_then_the_weights(setup, base):
    trainer = trained(setup, base)
    for _ in range(2):
        if trainer.is_world_process_zero():
            trainer.model.save_pretrained("saved")
            os.remove("saved/model.safetensors")
        trainer.deepspeed.save_16bit_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.stacks("4.39")
def test_save_pretrained_for_the_config_may_come_before_each_real_save(diff_lab):
    diff_lab.run(save_the_config_and_then_the_weights, Setup("zero3", zero=GATHER))
    diff_lab.assert_right(ZERO3)


class Plain(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.config = inner, inner.config

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids=input_ids, labels=labels).loss}


def save_through_a_writer_that_gathers(setup, base, is_plain):
    class Gathers(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            state_dict = state_dict or self.deepspeed._zero3_consolidated_16bit_state_dict()
            if self.args.should_save:
                os.makedirs(output_dir, exist_ok=True)
                torch.save(state_dict, Path(output_dir, "mine.pt"))

    model = models.load(base, "full")
    trained(setup, base, trainer_class=Gathers, model=Plain(model) if is_plain else model).save_model("saved")


@pytest.mark.skipif(TRANSFORMERS < (5,), reason="only rank 0 enters _save")
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_writer_that_gathers_for_itself_does_not_hang(diff_lab, is_plain):
    diff_lab.run(save_through_a_writer_that_gathers, Setup("zero3", model="tied"), is_plain=is_plain)
    assert all(tensor.numel() for tensor in torch.load(diff_lab.folder / "saved/mine.pt", weights_only=True).values())


def save_where_the_weights_cannot_go(setup, base):
    trainer = trained(setup, base)
    os.makedirs("saved/model.safetensors", exist_ok=True)
    try:
        trainer.save_model("saved")
    except safetensors.SafetensorError as error:
        return str(error)


@pytest.mark.parametrize("setup", [FSDP1, ZERO3], ids=["fsdp1", "zero3"])
@pytest.mark.stacks("4.39", cases=["fsdp1"])  # under ZeRO-3, stock itself first writes an empty file there
def test_a_write_that_fails_raises(diff_lab, setup):
    assert "Is a directory" in diff_lab.run(save_where_the_weights_cannot_go, setup).results[0]


def save_a_model(setup, base):
    trained(setup, base).save_model("saved")


def test_an_adapter_that_peft_reads_from_the_shards_is_not_gathered(diff_lab):
    assert "No weights were saved" in diff_lab.run(save_a_model, Setup("fsdp1", tuning="lora-head")).logs[0]


def save_on_two_nodes(setup, base):
    trainer = trained(setup, base, save_on_each_node=True)
    trainer.save_model(f"node-{trainer.args.process_index}")


@pytest.mark.stacks("4.39")
def test_a_later_node_gets_no_empty_weights(diff_lab):
    diff_lab.run(save_on_two_nodes, Setup("fsdp1", ranks_per_node=1))
    assert [path.parent.name for path in diff_lab.folder.glob("*/*.safetensors")] == ["node-0"]


def save_with_a_refused_generation_config(setup, base):
    trainer = trained(setup, base, **CHECKPOINTS)
    trainer.model.generation_config.temperature = 0.5
    trainer.save_model("saved")


@pytest.mark.stacks("4.39")
def test_a_refused_generation_config_lets_the_script_go_on_to_the_shards(diff_lab):
    assert "could not be saved" in diff_lab.run(save_with_a_refused_generation_config, FSDP1).logs[0]
    assert (diff_lab.folder / "run/checkpoint-2/pytorch_model_fsdp_0").is_dir()


def resume_through_an_override(setup, base):
    class Passes(transformers.Trainer):
        def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
            super()._load_from_checkpoint(resume_from_checkpoint, self.model)

    diffs.stop_tracing()
    settings = {**CHECKPOINTS, "trainer_class": Passes, "remove_unused_columns": False}
    unbroken, resumed = trained(setup, base, **settings), training.build(setup, base, **settings, output_dir="resumed")
    unbroken.accelerator.wait_for_everyone()
    resumed.train("run/checkpoint-1")
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize(
    "setup", [Setup("single", 1, wrap=("compile",)), Setup("ddp", wrap=("ddp",))], ids=["compiled", "ddp"]
)
@pytest.mark.stacks("4.39")
def test_an_override_may_pass_the_wrapped_model_to_the_loader(diff_lab, setup):
    diff_lab.run(resume_through_an_override, setup)


def save_shards_into_the_folder_that_is_read_from(setup, base):
    shutil.copytree(base, "model")
    places = {"model.layers": "disk", "model.embed_tokens": "cpu", "model.norm": "cpu", "lm_head": "cpu"}
    places.update({"model.rotary_emb": "cpu"} if TRANSFORMERS >= (4, 43) else {})
    model = transformers.AutoModelForCausalLM.from_pretrained("model", device_map=places)
    before = model(**models.batch("llama")).logits
    try:
        model.save_pretrained("model", max_shard_size="10KB")
    except NotImplementedError:  # 4.39 cannot save such a model
        assert TRANSFORMERS < (5,)
    assert torch.equal(model(**models.batch("llama")).logits, before)


@pytest.mark.stacks("4.39")
def test_an_offloaded_model_keeps_the_file_that_it_reads_from(diff_lab):
    diff_lab.run(save_shards_into_the_folder_that_is_read_from, SINGLE)


def rotate_around_marked_checkpoints(setup, base):
    """A marked one without a state may be torn, or written by a Trainer that has its own `_save_checkpoint`."""
    for step in (1, 2, 3):
        Path(f"run/checkpoint-{step}").mkdir(parents=True)
    Path("run/checkpoint-3/checkpoint-is-incomplete.txt").touch()
    transformers.trainer_utils.rotate_checkpoints("run", save_total_limit=1)


@pytest.mark.skipif(TRANSFORMERS < (5,), reason="has no JIT checkpoints")
@pytest.mark.stacks("4.39")
def test_rotation_keeps_the_newest_checkpoint_and_the_newest_unmarked_one(diff_lab):
    diff_lab.run(rotate_around_marked_checkpoints, SINGLE)
    assert sorted(os.listdir(diff_lab.folder / "run")) == ["checkpoint-2", "checkpoint-3"]


def resume_an_older_wrapped_adapter(setup, base):
    model = torch.nn.DataParallel(models.load(base, "lora"))
    model.module.save_pretrained("older")
    prefixed = {f"module.{name}": tensor for name, tensor in tensors("older").items()}
    safetensors.torch.save_file(prefixed, "older/adapter_model.safetensors")
    with pytest.raises(ValueError):
        training.build(setup, base, model=model)._load_from_checkpoint("older")


@pytest.mark.stacks("4.39")
def test_an_adapter_with_prefixed_keys_is_still_refused(diff_lab):
    diff_lab.run(resume_an_older_wrapped_adapter, SINGLE)


@pytest.mark.stacks("4.39", "xla-4.39", "xla-5.27")
def test_an_adapter_that_transformers_added_is_saved_on_xla(diff_lab):
    diff_lab.run(save_a_model, Setup("xla", tuning="lora-added"))
    assert any(tensor.any() for name, tensor in tensors(diff_lab.folder / "saved").items() if "lora_B" in name)


def load_the_first_step_as_the_best(setup, base):
    trainer = trained(setup, base, **CHECKPOINTS)
    trainer.evaluate()  # after which v1's root unit keeps its gathered parameters
    load_best(trainer, "a checkpoint from other devices")
    load_best(trainer, "run/checkpoint-1")
    training.record_logits(trainer, setup)
    trainer.save_model("saved")


@pytest.mark.parametrize("setup", [Setup("xla-spmd", ranks=1, model="neox"), Setup("xla-fsdp")], ids=["v2", "v1"])
@pytest.mark.stacks("4.39", "xla-4.39", "xla-5.27")
def test_xla_fsdp_loads_the_best_model(diff_lab, setup):
    diff_lab.run(load_the_first_step_as_the_best, setup)
    assert_same_tensors(diff_lab.folder / "saved", diff_lab.folder / "run/checkpoint-1")
    diff_lab.assert_loads_as_live(setup)


def train_and_save(setup, base):
    trainer = trained(setup, base)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.skipif(version("deepspeed") < (0, 16, 4), reason="needs AutoTP")
@pytest.mark.stacks("4.39")
def test_autotp_still_leaves_a_deepspeed_checkpoint(diff_lab):
    setup = Setup("zero1", deepspeed={"tensor_parallel": {"autotp_size": 2}})
    diff_lab.run(save_with_even_sizes, setup)
    assert (diff_lab.folder / "saved/global_step2").is_dir()


def save_with_even_sizes(setup, base):
    config = transformers.AutoConfig.from_pretrained(base, intermediate_size=38)
    model = transformers.LlamaForCausalLM(config)
    trained(setup, base, model=model, per_device_train_batch_size=models.ROWS).save_model("saved")


def count_gathered_tensors(setup, base):
    class Counts(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            names.extend(state_dict or ())
            super()._save(output_dir, state_dict)

    names = []
    training.record_logits(
        trained(setup, base, trainer_class=Counts, deepspeed_gather_on_save_model=True, **CHECKPOINTS), setup
    )
    return names


@pytest.mark.stacks("4.39")
def test_a_zero3_checkpoint_of_an_adapter_does_not_gather_the_base(diff_lab):
    setup = Setup("zero3", tuning="lora")
    names = diff_lab.run(count_gathered_tensors, setup).results[0]
    assert names and all("lora_" in name for name in names)
    diff_lab.assert_right(setup, "run/checkpoint-2")


@pytest.mark.parametrize(
    "setup",
    [
        Setup("zero2", wrap=("compile",), args={"remove_unused_columns": False}),
        Setup("fsdp1", tuning="lora", args={"torch_compile": True, "torch_compile_backend": "eager"}),
    ],
    ids=lambda setup: setup.backend,
)
@pytest.mark.stacks("4.39")
def test_a_compiled_model(diff_lab, setup):
    diff_lab.run(save_without_tracing, setup)
    diff_lab.assert_right(setup)


def save_without_tracing(setup, base):
    diffs.stop_tracing()
    train_and_save(setup, base)


def load_older_checkpoints(setup, base):
    """One file and shards, as stock writes them for a wrapped model."""
    best = models.load(base, "full")
    prefixed = {f"module.{name}": tensor + 1 for name, tensor in best.state_dict().items()}
    for size in ("1GB", "10KB"):
        best.save_pretrained(size, state_dict=dict(prefixed), max_shard_size=size, safe_serialization=size == "1GB")
        for load in (lambda trainer, path: trainer._load_from_checkpoint(path), load_best):
            model = torch.nn.DataParallel(models.load(base, "full"))
            load(training.build(setup, base, model=model), size)
            torch.testing.assert_close(dict(model.state_dict()), prefixed)


def load_best(trainer, path):
    trainer.state.best_model_checkpoint = path
    trainer._load_best_model()


@pytest.mark.stacks("4.39")
def test_older_checkpoints_with_prefixed_keys_still_load(diff_lab):
    diff_lab.run(load_older_checkpoints, SINGLE)


@pytest.mark.stacks("4.39", "xla-4.39", "xla-5.27")
def test_xla_fsdp_clips_by_the_norm_of_the_whole(diff_lab):
    setup = Setup("xla-fsdp", args={"max_grad_norm": 0.1, "max_steps": 1})
    diff_lab.run(train_and_save, setup)
    before, after = tensors(diff_lab.base(setup)), tensors(diff_lab.folder / "saved")
    step = torch.cat([(after[name] - before[name]).flatten() for name in before])
    assert step.norm().item() / models.LEARNING_RATE == pytest.approx(0.1, rel=1e-3)
