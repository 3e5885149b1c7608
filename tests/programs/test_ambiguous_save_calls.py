"""Programs that are right on stock, and whose meaning a shim would have to guess."""

import copy
import gc
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from backends.test_parallel import distributed
from saving.test_push import hub  # noqa: F401
from support import (
    CHECKPOINTS,
    FULL,
    GATHER,
    SINGLE,
    TRANSFORMERS,
    Lab,
    assert_same_tensors,
    named,
    read_json,
    refusal,
    tensors,
    trained,
    warnings_in,
)

import hfsavefix
from hfsavefix.offline import resumability
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup
from hfsavefix.storage import aside

pytestmark = [pytest.mark.slow, pytest.mark.stacks("4.39")]
DDP, FSDP1, FSDP2, ZERO3 = Setup("ddp"), Setup("fsdp1"), Setup("fsdp2"), Setup("zero3")
TENSOR_PARALLEL = distributed(tp_size=2)


def end_checkpoints_with_a_barrier(setup, base):
    """As transformers 4.37 and 4.38 do, after the rotation that rank 0 alone runs."""
    stock = transformers.Trainer._save_checkpoint
    transformers.Trainer._save_checkpoint = lambda *args, **kwargs: (stock(*args, **kwargs), dist.barrier())
    hfsavefix.apply()
    trained(setup, base, **CHECKPOINTS, save_total_limit=1)
    return os.listdir("run")


def test_a_checkpoint_that_ends_with_a_barrier(lab):
    assert lab.run(end_checkpoints_with_a_barrier, DDP, timeout=40).results == [["checkpoint-2"]] * 2


def checkpoint_on_a_slow_disk(setup, base):
    class Slow(transformers.Trainer):
        def _save_rng_state(self, folder):
            time.sleep(3 * self.args.process_index)
            super()._save_rng_state(folder)

    hfsavefix.apply(timeout=1.5)
    trained(setup, base, trainer_class=Slow, save_strategy="steps", save_steps=2)


def test_a_rank_that_has_arrived_may_take_longer_than_the_timeout(lab):
    lab.run(checkpoint_on_a_slow_disk, DDP)
    assert resumability.of(lab.folder / "run")[2:] == (2, {})


def train_a_model_on_each_rank(setup, base):
    """A search, say, that has a process group only to compare the results."""
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"):
        del os.environ[name]
    hfsavefix.apply(timeout=5)
    rank, settings = dist.get_rank(), {**CHECKPOINTS, "output_dir": f"run{dist.get_rank()}"}
    trainer = trained(SINGLE, base, **settings, max_steps=1 + rank)
    assert trainer.args.world_size == 1
    if rank:
        trainer = training.build(SINGLE, base, **settings, max_steps=3)
        trainer.train(resume_from_checkpoint=True)
    trainer.save_model(f"saved{rank}")


def test_trainers_that_are_not_distributed_ignore_the_process_group(lab):
    assert not any(map(warnings_in, lab.run(train_a_model_on_each_rank, DDP).logs))
    for rank, step in enumerate((1, 3)):
        assert resumability.of(lab.folder / f"run{rank}")[2:] == (step, {})
        assert_same_tensors(lab.folder / f"saved{rank}", lab.folder / f"run{rank}/checkpoint-{step}")


def checkpoint_where_only_node_0_has_the_mount(setup, base):
    hfsavefix.apply()
    Path(f"node{dist.get_rank()}").mkdir()
    os.chdir(f"node{dist.get_rank()}")
    Path("mount").touch() if dist.get_rank() else Path("mount").mkdir()
    trained(setup, base, output_dir="mount/run", save_only_model=True, **CHECKPOINTS)


def test_save_only_model_needs_the_folder_on_node_0_alone(lab):
    setup = Setup("ddp", ranks_per_node=1)
    lab.run(checkpoint_where_only_node_0_has_the_mount, setup)
    torch.testing.assert_close(tensors(lab.folder / "node0/mount/run/checkpoint-2"), tensors(lab.reference(setup)))


def export_from_a_checkpoint(setup, base):
    class Exports(transformers.Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            super()._save_checkpoint(*args, **kwargs)
            for name in (f"export-{self.state.global_step}", "best_f2"):
                self.save_model(name, _internal_call=True)

    hfsavefix.apply()
    training.record_logits(trained(setup, base, trainer_class=Exports, save_strategy="steps", save_steps=2), setup)


@pytest.mark.parametrize("setup", named({"fsdp1": FSDP1}, {"fsdp2": FSDP2}))
def test_a_folder_whose_name_holds_the_step_gets_the_whole_model(lab, setup):
    lab.run(export_from_a_checkpoint, setup)
    lab.assert_right(setup, "export-2")
    assert_same_tensors(lab.folder / "best_f2", lab.folder / "export-2")
    assert not list(lab.folder.glob("run/checkpoint-2/*.safetensors"))


def save_other_state_dicts(setup, base):
    hfsavefix.apply()
    trainer = training.build(setup, base)
    model = trainer.model
    if setup.backend == "fsdp2":
        trainer.train()
    hfsavefix.save(trainer, "before")
    best = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.data.add_(1)
    given = {
        "earlier": best,
        "cast": {name: tensor.to(torch.bfloat16) for name, tensor in best.items()},
        "added": {**best, "extra": torch.arange(3.0)},
        "dropped": {name: tensor for name, tensor in best.items() if name != "lm_head.weight"},
    }
    for folder, state in given.items():
        model.save_pretrained(folder, state_dict=dict(state))
    return training.is_sharded(trainer, base)


@pytest.mark.parametrize("setup", named({}, {"tensor parallel": TENSOR_PARALLEL, "fsdp2": FSDP2}))
def test_save_pretrained_saves_the_state_dict_that_it_is_given(lab, setup):
    assert all(lab.run(save_other_state_dicts, setup).results)
    best = tensors(lab.folder / "before")
    expected = {
        "earlier": best,
        "cast": {name: tensor.bfloat16() for name, tensor in best.items()},
        "added": {**best, "extra": torch.arange(3.0)},
        "dropped": {name: tensor for name, tensor in best.items() if name != "lm_head.weight"},
    }
    torch.testing.assert_close({folder: tensors(lab.folder / folder) for folder in expected}, expected, atol=0, rtol=0)


def save_the_models_own_shards(setup, base):
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    hfsavefix.apply()
    trainer = trained(setup, base)
    if setup.backend == "fsdp1":
        FullyShardedDataParallel.set_state_dict_type(trainer.model, StateDictType.SHARDED_STATE_DICT)
    state = trainer.model.state_dict()
    trainer.model.save_pretrained("saved", state_dict=dict(state))
    if setup.backend == "zero3":  # a copy of a placeholder holds nothing, and the model may have changed since
        copied = {name: tensor.clone() for name, tensor in state.items()}
        assert "placeholders" in refusal(lambda: trainer.model.save_pretrained("copied", state_dict=copied))
    training.record_logits(trainer, setup)


@pytest.mark.parametrize("setup", named({}, {"zero3": ZERO3, "fsdp1": FSDP1}))
def test_shards_stand_for_the_model_only_while_they_are_its_own(lab, setup):
    lab.run(save_the_models_own_shards, setup)
    lab.assert_right(setup)


def push_from_two_branches(setup, base):
    hfsavefix.apply()
    model = training.load(setup, base)
    if dist.get_rank() == 0:
        model.save_pretrained("saved")
    else:
        time.sleep(1)
        model.save_pretrained("saved", is_main_process=False)
    model.push_to_hub("user/model")  # each rank saves into a temporary folder of its own
    model.save_pretrained("named", push_to_hub=True)


@pytest.mark.xdist_group("push")
def test_ranks_meet_from_any_line_and_with_any_folder(hub, workspace, tmp_path):  # noqa: F811
    server, launcher = hub
    lab, server.commits = Lab(launcher, workspace, tmp_path), []
    lab.run(push_from_two_branches, TENSOR_PARALLEL)
    pushed = [commit["model.safetensors"] for commit in server.commits if "model.safetensors" in commit]
    assert len(pushed) == 2
    for number, content in enumerate(pushed):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "model.safetensors").write_bytes(content)
    for folder in ("saved", "named", "0", "1"):
        assert_same_tensors(tmp_path / folder, lab.base(TENSOR_PARALLEL))


def save_what_one_rank_has_gathered(setup, base, how):
    hfsavefix.apply(timeout=30)
    trainer = trained(setup, base)
    training.record_logits(trainer, setup)
    engine, is_main = trainer.model_wrapped, trainer.is_world_process_zero()
    trainer.model.save_pretrained("nobody has", is_main_process=is_main, state_dict=None)
    if how == "accelerate":
        state = trainer.accelerator.get_state_dict(engine)
    else:
        state = engine._zero3_consolidated_16bit_state_dict()
    if how == "accelerate" and is_main:  # the other rank needs no word from this one
        while not Path("returned").exists():
            time.sleep(0.01)
    trainer.accelerator.unwrap_model(engine).save_pretrained("saved", is_main_process=is_main, state_dict=state)
    if not is_main:
        Path("returned").touch()
    trainer.model.save_pretrained("again", is_main_process=is_main, state_dict=state and dict(state))


@pytest.mark.parametrize("how", ["accelerate", "deepspeed"])
def test_ranks_that_a_gather_gave_none_do_not_wait(lab, how):
    setup = Setup("zero3", zero=GATHER)
    lab.run(save_what_one_rank_has_gathered, setup, how=how, timeout=25)
    lab.assert_right(setup)
    assert_same_tensors(lab.folder / "nobody has", lab.folder / "saved")
    assert_same_tensors(lab.folder / "again", lab.folder / "saved")


def save_the_inner_model(setup, base, applies_first):
    if applies_first:
        hfsavefix.apply()
    model = models.load(base, "full")
    trainer = trained(setup, base, model=model)
    hfsavefix.apply()
    gc.freeze()
    if not applies_first:
        return refusal(lambda: model.save_pretrained("saved")), refusal(lambda: hfsavefix.save(model.model, "saved"))
    model.save_pretrained("saved")
    return training.record_logits(trainer, setup)


@pytest.mark.parametrize("orig_params", ["true", "false"])
def test_the_model_inside_a_wrapper_is_saved_whole_or_the_wrapper_is_asked_for(lab, orig_params):
    setup = Setup("fsdp1", fsdp={"use_orig_params": orig_params})
    for messages in lab.run(save_the_inner_model, setup, applies_first=False).results:
        assert all("Pass the wrapper" in message for message in messages)
    assert not (lab.folder / "saved").exists()
    lab.run(save_the_inner_model, setup, applies_first=True)
    lab.assert_right(setup)


def save_qlora(setup, base):
    import peft

    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    trainer = trained(setup, base, model=model)
    assert trainer.model._handle is None or trainer.model._handle.uses_sharded_strategy
    trainer.save_model("stock")
    hfsavefix.apply()
    trainer.save_model("saved")


@pytest.mark.parametrize("orig_params", ["false", "true"])
def test_qlora_under_fsdp1(lab, orig_params):
    pytest.importorskip("bitsandbytes")
    lab.run(save_qlora, Setup("fsdp1", model="even", fsdp={**FULL, "use_orig_params": orig_params}))
    assert_same_tensors(lab.folder / "saved", lab.folder / "stock")
    assert any(tensor.any() for name, tensor in tensors(lab.folder / "saved").items() if "lora_B" in name)


def load_into_another_model(setup, base):
    hfsavefix.apply(max_shard_size="15KB")
    trainer, ema = trained(setup, base), models.load(base, "full")
    trainer.save_model("saved")
    at_the_save = copy.deepcopy(trainer.model.state_dict())
    for parameter in trainer.model.parameters():
        parameter.data.fill_(7)
    trainer._load_from_checkpoint("saved", model=ema)
    torch.testing.assert_close(ema.state_dict(), at_the_save)
    assert all((parameter == 7).all() for parameter in trainer.model.parameters())


def test_a_checkpoint_loads_into_the_model_that_is_named(lab):
    lab.run(load_into_another_model, SINGLE)


def save_with_settings_of_its_own(setup, base):
    model = models.load(base, "full").bfloat16()
    model.config.router = {"dtype": "float32", "model_type": "mine", "torch_dtype": "float32"}
    hfsavefix.save(training.build(setup, base, model=model), "saved")
    hfsavefix.save(model, "cast", dtype="float16")


def test_a_setting_that_is_called_dtype_stays(lab):
    lab.run(save_with_settings_of_its_own, SINGLE)
    for folder, dtype in (("saved", "bfloat16"), ("cast", "float16")):
        config = read_json(lab.folder / folder / "config.json")
        assert config["router"] == {"dtype": "float32", "model_type": "mine", "torch_dtype": "float32"}
        assert config.get("dtype", config.get("torch_dtype")) == dtype


def save_without_a_store(setup, base):
    """An MPI group's store is a placeholder. This torch has no MPI, so gloo's group is given such a store."""
    groups = dist.distributed_c10d._world.pg_map
    backend, store = groups[dist.group.WORLD]
    hfsavefix.apply()
    trainer = trained(setup, base)
    groups[dist.group.WORLD] = backend, dist.Store()
    with pytest.raises(RuntimeError):
        dist.distributed_c10d._get_default_store().add("key", 1)
    trainer.save_model("saved")
    trainer._save_checkpoint(trainer.model, None)
    groups[dist.group.WORLD] = backend, store
    training.record_logits(trainer, setup)


@pytest.mark.parametrize("setup", named({"fsdp1": FSDP1}, {"ddp": DDP, "zero3": Setup("zero3", ranks=3)}))
def test_a_process_group_without_a_store(lab, setup):
    lab.run(save_without_a_store, setup)
    lab.assert_right(setup)
    assert resumability.of(lab.folder / "run")[2:] == (2, {})


def save_an_offloaded_model(setup, base):
    places = {"model.layers.0": "disk", "model.layers.1": "disk", "lm_head": "disk", "model.embed_tokens": "disk"}
    places.update({"model.norm": "cpu", **({"model.rotary_emb": "cpu"} if TRANSFORMERS >= (4, 43) else {})})
    model = transformers.AutoModelForCausalLM.from_pretrained(base, device_map=places, offload_folder="offload")
    assert model.lm_head.weight.is_meta
    hfsavefix.save(model, "saved")
    hfsavefix.save(model, "cast", dtype="bfloat16")
    assert model.lm_head.weight.is_meta


@pytest.mark.parametrize("model", ["llama", "tied"])
def test_a_model_with_layers_on_the_disk(lab, model):
    setup = Setup("single", ranks=1, model=model)
    lab.run(save_an_offloaded_model, setup)
    assert_same_tensors(lab.folder / "saved", lab.base(setup))
    expected = {name: tensor.bfloat16() for name, tensor in tensors(lab.base(setup)).items()}
    torch.testing.assert_close(tensors(lab.folder / "cast"), expected, atol=0, rtol=0)


def save_through_an_override(setup, base, patches):
    class Records(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            seen.append([output_dir, Path(output_dir).exists() and os.listdir(output_dir)])
            super()._save(output_dir, state_dict)
            if self.args.should_save:
                shutil.copy(Path(output_dir).parent / "args.json", output_dir)
                self.model.save_pretrained(os.path.join(output_dir, "again"))

    seen = []
    if patches:
        hfsavefix.apply()
    trainer = trained(setup, base, trainer_class=Records)
    Path("run/args.json").write_text("{}")
    trainer.save_model("run/./final/") if patches else hfsavefix.save(trainer, "run/./final/")
    training.record_logits(trainer, setup)
    return seen


@pytest.mark.parametrize(
    ("setup", "patches"),
    [(SINGLE, True), (SINGLE, False), (FSDP1, True), (ZERO3, False)],
)
def test_an_override_gets_the_real_folder_and_its_writers_are_staged(lab, setup, patches):
    run, folder = lab.run(save_through_an_override, setup, patches=patches), lab.folder / "run/final"
    assert run.results[0] == [["run/./final/", False]] and not warnings_in(run.logs[0])
    lab.assert_right(setup, "run/final")
    assert_same_tensors(folder / "again", folder)
    assert (folder / "args.json").exists() and list(folder.rglob("hfsavefix.json")) == [folder / "hfsavefix.json"]
    assert ("again/model.safetensors" in read_json(folder / "hfsavefix.json")["files"]) == patches
    assert hfsavefix.check(folder, deep=True).ok


def save_a_second_sharded_model_in_an_override(setup, base):
    class SavesItsTeacher(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            teacher.save_pretrained(os.path.join(output_dir, "teacher"))

    hfsavefix.apply(timeout=20)
    teacher = training.load(setup, base)
    training.build(setup, base, SavesItsTeacher).save_model("saved")


def test_an_override_may_save_another_sharded_model(lab):
    lab.run(save_a_second_sharded_model_in_an_override, TENSOR_PARALLEL)
    for folder in ("saved", "saved/teacher"):
        assert_same_tensors(lab.folder / folder, lab.base(TENSOR_PARALLEL))


def write_stand_ins_last(setup, base):
    class Unguarded(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            while not self.args.should_save and not Path(output_dir, "written").exists():
                time.sleep(0.01)
            torch.save(self.model.lm_head.state_dict(), Path(output_dir, "head.pt"))
            Path(output_dir, "written").touch()

    hfsavefix.apply()
    return refusal(lambda: trained(setup, base, trainer_class=Unguarded).save_model("saved"))


@pytest.mark.skipif(TRANSFORMERS < (5, 23), reason="only the saving rank enters _save")
def test_a_file_that_a_rank_without_the_weights_has_overwritten_is_refused(lab):
    for message in lab.run(write_stand_ins_last, FSDP1).results:
        assert "head.pt" in message and "should_save" in message


def save_an_adapter_and_its_base(setup, base):
    class Both(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            models.load(base, "full").save_pretrained(output_dir)

    hfsavefix.apply()
    trainer = trained(setup, base, trainer_class=Both)
    trainer.save_model("saved")
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


def test_what_one_override_writes_in_two_calls_is_one_save(lab):
    setup = Setup("single", ranks=1, tuning="lora")
    lab.run(save_an_adapter_and_its_base, setup)
    lab.assert_loads_as_live(setup)
    assert (lab.folder / "saved/model.safetensors").exists() and not (lab.folder / "saved" / aside.NAME).exists()


def save_the_base_and_a_second_format_by_separate_calls(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base)
    training.record_logits(trainer, setup)
    trainer.save_model("saved")
    model = trainer.model.unload()
    torch.save(model.state_dict(), "saved/pytorch_model.bin")
    model.save_pretrained("saved")
    Path("both").mkdir()
    torch.save(model.state_dict(), "both/pytorch_model.bin")
    hfsavefix.save(model, "both")


def test_an_adapters_base_and_the_same_weights_in_another_format_are_not_stale(lab):
    setup = Setup("single", ranks=1, tuning="lora", model="tied")
    lab.run(save_the_base_and_a_second_format_by_separate_calls, setup)
    lab.assert_loads_as_live(setup)
    for folder in ("saved", "both"):
        assert {"model.safetensors", "pytorch_model.bin"} <= set(os.listdir(lab.folder / folder))
        assert not (lab.folder / folder / aside.NAME).exists()


def swap_weights_in_an_override(setup, base):
    class Averaging(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            for parameter in parameters:  # references to the live model, as an EMA keeps them
                parameter.data.mul_(2)
            super()._save(os.path.join(output_dir, "ema"))

    hfsavefix.apply()
    trainer = trained(setup, base, trainer_class=Averaging)
    parameters = list(trainer.model.parameters())
    if setup.backend == "fsdp2":
        return refusal(lambda: trainer.save_model("saved"))
    return trainer.save_model("saved")


@pytest.mark.parametrize("setup", named({}, {"zero2": Setup("zero2"), "fsdp2": FSDP2}))
def test_weights_that_an_override_changes_are_saved_or_refused(lab, setup):
    results = lab.run(swap_weights_in_an_override, setup).results
    expected = tensors(lab.reference(setup))
    torch.testing.assert_close(tensors(lab.folder / "saved"), expected)
    if setup == FSDP2:
        assert all("has changed the sharded model" in message for message in results)
        assert not (lab.folder / "saved/ema").exists()
    else:
        torch.testing.assert_close(tensors(lab.folder / "saved/ema"), {name: 2 * t for name, t in expected.items()})


def use_collectives_in_an_override(setup, base):
    class Collective(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            losses.append(self.evaluate()["eval_loss"])
            super()._save(output_dir, self.accelerator.get_state_dict(self.model))
            self._save_optimizer_and_scheduler(output_dir)

    losses = []
    hfsavefix.apply()
    trainer = trained(setup, base, trainer_class=Collective)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return losses == [trainer.evaluate()["eval_loss"]]


@pytest.mark.skipif(TRANSFORMERS < (5, 23), reason="only the saving rank enters _save")
def test_an_override_may_call_the_trainers_collectives(lab):
    setup = Setup("fsdp1", fsdp=FULL)
    assert all(lab.run(use_collectives_in_an_override, setup, timeout=40).results)
    lab.assert_right(setup)
    assert (lab.folder / "saved/optimizer.bin").exists()


def copy_each_checkpoint(setup, base):
    class Copies(transformers.Trainer):
        def _push_from_checkpoint(self, folder):
            shutil.copytree(folder, Path("copies", Path(folder).name))

    hfsavefix.apply()
    trainer = training.build(setup, base, Copies, **CHECKPOINTS)
    trainer.args.push_to_hub, trainer.init_hf_repo = True, lambda *_, **__: None
    trainer.train()
    Path("file").touch()
    with pytest.raises(OSError, match="Not a directory"):  # which is what a script catches on stock
        trainer.save_model("file/saved")


def test_an_overridden_push_gets_a_finished_checkpoint(lab):
    lab.run(copy_each_checkpoint, SINGLE)
    assert resumability.of(lab.folder / "copies")[2:] == (2, {})


def save_unsharded_over_older_files(setup, base):
    models.load(base, "lora").save_pretrained("saved")
    models.load(base, "full").save_pretrained("saved")
    torch.save(models.load(base, "full").state_dict(), "saved/pytorch_model.bin")
    hfsavefix.apply()
    trainer = trained(setup, base)
    for folder in ("saved", "fresh"):
        trainer.model.save_pretrained(folder, max_shard_size="15KB")
    training.record_logits(trainer, setup)


def test_an_unsharded_save_pretrained_is_stocks_but_nothing_loads_in_its_place(lab):
    lab.run(save_unsharded_over_older_files, SINGLE)
    lab.assert_loads_as_live(SINGLE)
    extra = set(os.listdir(lab.folder / "saved")) - set(os.listdir(lab.folder / "fresh"))
    assert extra == {"README.md", "pytorch_model.bin", aside.NAME} and not list(lab.folder.glob("*/hfsavefix.json"))
    assert (lab.folder / "saved" / aside.NAME / "adapter_model.safetensors").exists()
