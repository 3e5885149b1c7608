"""`recover`, on checkpoints that the real backends wrote on stock. The live model's own tensors are the oracle."""

import dataclasses
import json
import os
import shutil
import sys

import pytest
import safetensors.torch
import torch
from support import (
    CHECKPOINTS,
    FULL,
    SINGLE,
    TRANSFORMERS,
    assert_same_tensors,
    named,
    read_json,
    snapshot,
    tensors,
    trained,
)

import hfsavefix
from hfsavefix import cli
from hfsavefix.selftest import models, scripts, training
from hfsavefix.selftest.setups import Setup

CASES = named(
    {
        "fsdp1": Setup("fsdp1", ranks=3, model="tied"),
        "zero3": Setup("zero3", ranks=3, model="tied", tuning="frozen"),
        "zero1": Setup("zero1", tuning="frozen"),
    },
    {
        "ddp": Setup("ddp", wrap=("prepare",), args={"remove_unused_columns": False}),
        "ddp-experts": Setup("ddp", model="mixtral", wrap=("prepare",), args={"remove_unused_columns": False}),
        "fsdp1-full": Setup("fsdp1", fsdp=FULL),
        "fsdp1-buffers": Setup("fsdp1", model="resnet"),
        "fsdp1-hybrid": Setup("fsdp1", ranks=4, ranks_per_node=2, fsdp={"strategy": "hybrid_shard"}),
        "fsdp1-lora": Setup("fsdp1", tuning="lora-head"),
        "zero2-resized": Setup("zero2", tuning="lora-resized"),
        "fsdp1-llava": Setup("fsdp1", model="llava"),
        "fsdp2": Setup("fsdp2", ranks=3, model="t5"),
        "fsdp2-experts": Setup("fsdp2", model="mixtral"),
        "zero1-bf16": Setup("zero1", model="tied", args={"bf16": True}),
        "zero2": Setup("zero2", ranks=3, model="tied", tuning="frozen"),
        "zero2-lora": Setup("zero2", tuning="lora"),
        "zero3-bf16": Setup("zero3", args={"bf16": True}),
        "zero3-buffers": Setup("zero3", model="resnet"),
        # Stock 4.57 crashes when it checkpoints modules_to_save under ZeRO-3.
        "zero3-lora": Setup("zero3", tuning="lora" if TRANSFORMERS[:2] == (4, 57) else "lora-head"),
        "zero3-experts": Setup("zero3", model="mixtral", zero={"sub_group_size": 1000}),
    },
)


def train_on_stock(setup, base):
    trainer = training.build(setup, base, **CHECKPOINTS)

    def share_buffers():  # a sharded checkpoint takes each buffer from any rank
        for buffer in trainer.model.buffers():
            torch.distributed.broadcast(buffer, 0)

    trainer.add_callback(scripts.AtStep(training.STEPS, share_buffers))
    trainer.train()
    training.record_logits(trainer, setup)
    hfsavefix.save(trainer, "live", max_shard_size="5GB")  # by our writer: under ZeRO, upstream's stores a tie twice


@pytest.mark.parametrize("setup", CASES)
@pytest.mark.stacks("4.39")
def test_a_run_folder_gives_the_live_models_values(lab, setup):
    if "resized" in setup.tuning and TRANSFORMERS < (4, 45):
        pytest.skip("with PEFT 0.10, no file of stock's checkpoint has the new rows")
    lab.run(train_on_stock, setup)
    before = snapshot(lab.folder / "run")
    for name in ("config.json", "adapter_config.json"):  # all that --base is asked for
        if (lab.folder / "live" / name).exists():
            (lab.folder / "base").mkdir()
            shutil.copy(lab.folder / "live" / name, lab.folder / "base")
    place = hfsavefix.recover(lab.folder / "run", lab.folder / "saved", base=lab.folder / "base")
    assert "checkpoint-2" in place.parts
    assert_same_tensors(lab.folder / "saved", lab.folder / "live")
    lab.assert_loads_as_live(setup, tolerance=0.03 if setup.args.get("bf16") else 1e-5)
    assert snapshot(lab.folder / "run") == before
    assert hfsavefix.check(lab.folder / "saved", deep=True).ok


def write_rank_files(setup, base):
    """As transformers 4.45 to 4.57 do."""
    import torch_xla.core.xla_model as xm

    hfsavefix.apply()
    trainer = trained(setup, base)
    trainer.save_model("live")
    shard = {"model": trainer.model.state_dict(), "shard_metadata": trainer.model.get_shard_metadata()}
    xm.save(shard, f"run/rank{trainer.args.process_index}-of-2-pytorch_model.bin", master_only=False)


@pytest.mark.parametrize(
    "setup",
    [
        Setup("xla-fsdp", model="tied", tuning="frozen", fsdp={"flatten_parameters": True}),
        Setup("xla-fsdp", model="resnet"),
    ],
    ids=["flattened", "buffers"],
)
@pytest.mark.stacks("xla-4.39", "xla-5.27")
def test_xla_rank_files(lab, setup):
    lab.run(write_rank_files, setup)
    hfsavefix.recover(lab.folder / "run", lab.folder / "saved", base=lab.base(setup))
    assert_same_tensors(lab.folder / "saved", lab.folder / "live")


def train_with_the_shim(setup, base):
    hfsavefix.apply()
    trained(setup, base, **CHECKPOINTS, tokenizer=models.tokenizer()).save_model("live")


def recover_without_the_backends(source):
    sys.modules.update(dict.fromkeys([name for name in sys.modules if name.startswith("deepspeed")]))
    sys.modules["torch_xla"] = None
    hfsavefix.recover(source, "saved")


@pytest.mark.parametrize(
    ("setup", "shards", "rank_file"),
    [
        (Setup("fsdp1"), "pytorch_model_fsdp_0", "__1_0.distcp"),
        (Setup("zero3"), "global_step2", "zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ],
    ids=["fsdp", "zero"],
)
def test_sources_overwriting_and_missing_ranks(lab, setup, shards, rank_file, caplog):
    caplog.set_level("INFO", "hfsavefix")
    lab.run(train_with_the_shim, setup)
    newest, saved = lab.folder / "run/checkpoint-2", lab.folder / "saved"
    lab.launcher.call("test_recover:recover_without_the_backends", lab.folder, source=newest / shards).checked()
    assert_same_tensors(saved, lab.folder / "live")
    assert {"config.json", "generation_config.json", "tokenizer.json"} <= set(os.listdir(saved))

    with pytest.raises(hfsavefix.SaveError, match="--overwrite"):
        hfsavefix.recover(newest, saved)
    with pytest.raises(hfsavefix.SaveError, match="never changed"):
        hfsavefix.recover(newest, newest, overwrite=True)
    assert cli.main(["recover", str(newest), str(saved), "--overwrite", "--dtype", "float16"]) == 0
    assert {tensor.dtype for tensor in tensors(saved).values()} == {torch.float16}
    assert "float16" in read_json(saved / "config.json").values()

    (newest / shards / rank_file).unlink()
    with pytest.raises(hfsavefix.SaveError, match=rank_file):
        hfsavefix.recover(newest, lab.folder / "nothing")
    assert not (lab.folder / "nothing").exists()
    assert "checkpoint-1" in hfsavefix.recover(lab.folder / "run", lab.folder / "older").parts
    assert rank_file in caplog.text and "checkpoint-1" in caplog.text


def test_a_missing_or_wrong_config(lab):
    setup = Setup("fsdp1")
    lab.run(train_on_stock, setup)
    run, saved = lab.folder / "run", lab.folder / "saved"
    with pytest.raises(hfsavefix.SaveError, match="--base"):
        hfsavefix.recover(run, saved)
    with pytest.raises(hfsavefix.SaveError, match=r"T5ForConditionalGeneration.*is missing"):
        hfsavefix.recover(run, saved, base=lab.base(dataclasses.replace(setup, model="t5")))
    assert not saved.exists()

    (lab.folder / "base").mkdir()
    config = {**read_json(lab.folder / "live/config.json"), "vocab_size": 90}
    (lab.folder / "base/config.json").write_text(json.dumps(config))
    hfsavefix.recover(run, saved, base=lab.folder / "base")
    lab.assert_loads_as_live(setup)


def test_fsdp_local_checkpoints_are_named_with_the_way_out(lab):
    lab.run(train_on_stock, Setup("fsdp1", fsdp={"state_dict_type": "LOCAL_STATE_DICT", "use_orig_params": "false"}))
    with pytest.raises(hfsavefix.SaveError, match=r"FSDP local checkpoint.*save_model"):
        hfsavefix.recover(lab.folder / "run", lab.folder / "saved")


def test_neuron_shards_are_named_with_the_way_out(tmp_path):
    (tmp_path / "shards/model").mkdir(parents=True)
    assert "optimum-cli neuron consolidate" in hfsavefix.check(tmp_path).remedy


def save_a_wrapped_adapter(setup, base):
    trainer = trained(setup, base, remove_unused_columns=False)
    trainer.save_model("bad")
    hfsavefix.save(trainer, "live")


def test_the_adapter_of_a_wrapped_model(lab):
    lab.run(save_a_wrapped_adapter, Setup("ddp", wrap=("prepare",), tuning="lora"))
    report = hfsavefix.check(lab.folder / "bad")
    if TRANSFORMERS >= (5,):
        assert [problem.code for problem in report.problems] == ["empty-adapter"] and report.command is None
    else:
        assert [problem.code for problem in report.problems] == ["wrapper-prefix"]
        hfsavefix.recover(lab.folder / "bad", lab.folder / "saved")
        assert_same_tensors(lab.folder / "saved", lab.folder / "live")


@pytest.mark.parametrize("stores_both_names", [False, True])
def test_a_tie_is_written_once(lab, stores_both_names):
    base = lab.base(dataclasses.replace(SINGLE, model="tied"))
    source, stored = shutil.copytree(base, lab.folder / "source"), tensors(base)
    if stores_both_names:
        stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(stored, source / "model.safetensors")
    saved = lab.folder / "saved"
    hfsavefix.recover(source, saved, max_shard_size=1)
    assert_same_tensors(saved, base)
    files = read_json(saved / "model.safetensors.index.json")["weight_map"].values()
    assert sorted(files) == sorted(path.name for path in saved.glob("*.safetensors"))


def test_of_two_saves_in_one_folder_the_user_chooses(lab):
    folder = shutil.copytree(lab.base(SINGLE), lab.folder / "mixed")
    hfsavefix.recover(lab.reference(SINGLE), lab.folder / "new", max_shard_size="15KB")
    shutil.copytree(lab.folder / "new", folder, dirs_exist_ok=True)
    assert [problem.code for problem in hfsavefix.check(folder).problems] == ["stale-file"]
    with pytest.raises(hfsavefix.SaveError, match="ambiguous"):
        hfsavefix.recover(folder, lab.folder / "saved")
    hfsavefix.recover(folder / "model.safetensors.index.json", lab.folder / "saved")
    assert_same_tensors(lab.folder / "saved", lab.reference(SINGLE))
