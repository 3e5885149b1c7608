"""`safe-write` on live Trainers: kills, full disks, bad side files, stale files and the manifest."""

import gc
import os
import random
import resource
import shutil
import signal
import threading
import time
import weakref
import zlib
from pathlib import Path

import pytest
import torch
import transformers
from support import (
    CHECKPOINTS,
    EVERY_BACKEND,
    SINGLE,
    read_json,
    refusal,
    snapshot,
    tensors,
    trained,
    warnings_in,
)
from tqdm.auto import tqdm

import hfsavefix
from hfsavefix.formats.tensors import FLOATS
from hfsavefix.saving.plan import planning
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup
from hfsavefix.storage import verify

pytestmark = pytest.mark.slow


def kill_while_saving(setup, base, kills):
    tqdm.set_lock(threading.RLock())  # its own lock is shared across a fork, and a killed child would never release it
    hfsavefix.apply(max_shard_size="15KB")
    trainer = training.build(setup, base)

    def save(value):
        for parameter in trainer.model.parameters():
            parameter.data.fill_(value)
        trainer.save_model("saved")

    save(0)
    started = time.perf_counter()
    save(0)
    duration, chance, seen = time.perf_counter() - started, random.Random(0), []
    for attempt in range(kills):
        heard, told = os.pipe()
        pid = os.fork()
        if pid == 0:
            for value in range(1, 1000):
                save(1000 * attempt + value)
                os.write(told, b".")
            os._exit(0)
        os.close(told)
        if attempt % 2:  # on a busy machine, every kill might otherwise come before the first save is published
            os.read(heard, 1)
        time.sleep(chance.uniform(0, 3 * duration))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(heard)
        model, report = transformers.LlamaForCausalLM.from_pretrained("saved", output_loading_info=True)
        assert not report["missing_keys"]
        seen.append(torch.cat([parameter.flatten() for parameter in model.parameters()]).unique().tolist())
    save(0)
    return seen


@pytest.mark.parametrize("kills", [10, 100])
@pytest.mark.long(cases=["100"])
def test_real_sigkills(lab, kills):
    seen = lab.run(kill_while_saving, SINGLE, kills=kills).results[0]
    assert all(len(values) == 1 for values in seen)
    assert all(seen[attempt][0] > 1000 * attempt for attempt in range(1, kills, 2))  # a finished save is kept
    assert not list(lab.folder.glob("saved/_*"))


def save_to_a_full_disk(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    if trainer.is_world_process_zero():  # the kernel refuses to grow a file beyond this
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limit[1]))
    takes_part = setup.backend != "ddp" or trainer.is_world_process_zero()
    message = refusal(lambda: trainer.save_model("saved")) if takes_part else trainer.save_model("saved")
    resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    trainer.save_model("retry")
    training.record_logits(trainer, setup)
    return message


@pytest.mark.parametrize("setup", EVERY_BACKEND)
def test_a_write_error_raises_on_all_ranks_keeps_the_old_model_and_allows_a_retry(lab, setup):
    shutil.copytree(lab.base(setup), lab.folder / "saved")
    before = snapshot(lab.folder / "saved")
    messages = lab.run(save_to_a_full_disk, setup).results
    if setup.backend == "ddp":  # only the writer takes part
        assert messages.pop() is None
    for message in messages:
        assert "File too large" in message
        assert ("rank 0: " in message) == (setup.backend not in ("single", "ddp"))
    assert snapshot(lab.folder / "saved") == before
    lab.assert_right(setup, "retry")


def save_with_bad_side_files(setup, base, bad):
    hfsavefix.apply()
    trainer = training.build(setup, base, tokenizer=models.tokenizer(), **CHECKPOINTS)
    model = trainer.model
    if bad == "generation config":
        model.generation_config.temperature = 0.5
    elif bad == "generation config that cannot load":
        model.generation_config.max_new_tokens = -1
    elif bad == "config":
        model.config.callback = {"a set"}
    else:
        trainer.args.lock = threading.Lock() if bad == "arguments" else None
    trainer.train()
    print("final save")
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


BAD = {
    "generation config": "generation_config.json",
    "generation config that cannot load": "generation_config.json",
    "config": "config.json",
    "arguments": "(lock)",
}


@pytest.mark.parametrize(
    ("setup", "bad"),
    [(SINGLE, bad) for bad in BAD]
    + [(Setup("zero3"), "generation config")]
    + [(Setup("fsdp1"), bad) for bad in ("generation config", "arguments")],
)
def test_no_side_file_costs_the_weights(lab, setup, bad):
    before, final = lab.run(save_with_bad_side_files, setup, bad=bad).logs[0].split("final save")
    (warning,) = warnings_in(final)
    assert BAD[bad] in warning
    assert "before training" in warnings_in(before)[0] and BAD[bad] in warnings_in(before)[0]
    lab.assert_right(setup)
    if bad == "generation config":
        assert read_json(lab.folder / "saved/generation_config.json")["temperature"] == 0.5


def save(setup, base, where="saved", poison=False, **options):
    os.umask(0o027)
    hfsavefix.apply(**options)
    trainer = trained(setup, base)
    training.record_logits(trainer, setup)
    if poison:
        trainer.model.lm_head.weight.data[3, 3] = float("nan")
    trainer.save_model(where)


def save_and_drop_a_parametrized_layer(setup, base):
    trainer = trained(setup, base)
    trainer.model.extra = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    layer = weakref.ref(trainer.model.extra)
    hfsavefix.save(trainer, "saved")
    del trainer.model.extra
    gc.collect()
    return layer() is None


def test_a_save_keeps_no_layer_alive(lab):
    assert lab.run(save_and_drop_a_parametrized_layer, SINGLE).results[0]


def test_a_full_model_replaces_an_adapter_but_an_adapter_keeps_its_base(lab):
    lora = Setup("single", ranks=1, tuning="lora")
    lab.run(save, lora)
    lab.run(save, SINGLE)
    assert not list(lab.folder.glob("saved/adapter*"))
    lab.assert_right(SINGLE)
    lab.run(save, lora)
    assert {"adapter_model.safetensors", "model.safetensors"} <= set(os.listdir(lab.folder / "saved"))


@pytest.mark.parametrize("where", ["~/m", "s3://b/m"])
def test_a_path_that_is_not_what_it_seems(lab, where):
    (warning,) = warnings_in(lab.run(save, SINGLE, where=where).logs[0])
    assert str(lab.folder / where) in warning
    assert tensors(lab.folder / where)


@pytest.mark.parametrize("setup", [SINGLE, Setup("single", ranks=1, tuning="lora")], ids=["streamed", "by upstream"])
def test_the_umask_the_manifest_and_the_log_line(lab, setup):
    log = lab.run(save, setup, max_shard_size="15KB").logs[0]
    folder = lab.folder / "saved"
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}
    manifest = read_json(folder / "hfsavefix.json")
    assert (manifest["format_version"], manifest["step"]) == (1, training.STEPS)
    assert set(manifest["files"]) == set(os.listdir(folder)) - {"hfsavefix.json"}
    for name, entry in manifest["files"].items():
        content = (folder / name).read_bytes()
        assert (entry["size"], entry["crc32"]) == (len(content), f"{zlib.crc32(content):08x}")
    size = sum(entry["size"] for entry in manifest["files"].values())
    assert log.count(f"saved {folder}: {len(tensors(folder))} tensors, {size} bytes, ") == 1


def test_non_finite_weights_are_saved_with_a_warning(lab):
    (warning,) = warnings_in(lab.run(save, SINGLE, poison=True).logs[0])
    assert "lm_head.weight" in warning
    assert tensors(lab.folder / "saved")["lm_head.weight"].isnan().sum() == 1


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_kind_of_non_finite_value_is_noticed(dtype):
    tensor = torch.zeros(1000, dtype=getattr(torch, dtype))
    tensor[:2] = torch.finfo(tensor.dtype).max
    assert verify.is_finite(tensor)
    for value in ("nan", "inf", "-inf"):
        tensor[617] = float(value)
        assert not verify.is_finite(tensor)


@pytest.mark.parametrize("backend", ["single", "fsdp1", "zero3"])
@pytest.mark.parametrize("model", ["t5", "resnet"])
def test_dtype_casts_floats_but_not_integers_or_fp32_modules(lab, backend, model):
    setup = Setup(backend, ranks=1 if backend == "single" else 2, model=model)
    lab.run(save, setup, where="exact")
    lab.run(save, setup, dtype="bfloat16")
    expected = {
        name: tensor.bfloat16() if tensor.is_floating_point() and ".wo." not in name else tensor
        for name, tensor in tensors(lab.folder / "exact").items()
    }
    assert len({tensor.dtype for tensor in expected.values()}) == 2
    torch.testing.assert_close(tensors(lab.folder / "saved"), expected, atol=0, rtol=0)
    config = read_json(lab.folder / "saved/config.json")
    assert config.get("dtype", config.get("torch_dtype")) == "bfloat16"


def save_with_a_corrupting_writer(setup, base):
    from hfsavefix.storage import writer

    hfsavefix.apply(max_shard_size="5GB")  # so that our writer runs
    raw_bytes = writer.raw_bytes
    writer.raw_bytes = lambda tensor: raw_bytes(tensor)[:-1]
    trainer = training.build(setup, base)
    return refusal(lambda: trainer.save_model("saved"))


def test_files_that_do_not_match_the_model_are_never_published(lab):
    assert "truncated" in lab.run(save_with_a_corrupting_writer, SINGLE).results[0]
    assert not (lab.folder / "saved").exists()


def save_slowly(setup, base, disable_tqdm):
    from hfsavefix.storage import writer

    hfsavefix.apply(max_shard_size="5GB")  # so that our writer runs
    trainer = training.build(setup, base, disable_tqdm=disable_tqdm)
    planning.BATCH_BYTES, raw_bytes = 2000, writer.raw_bytes
    writer.raw_bytes = lambda tensor: time.sleep(0.07) or raw_bytes(tensor)
    trainer.save_model("saved")


@pytest.mark.parametrize("disable_tqdm", [False, True])
def test_a_long_save_shows_progress(lab, disable_tqdm):
    assert ("Saving model: " in lab.run(save_slowly, SINGLE, disable_tqdm=disable_tqdm).logs[0]) != disable_tqdm


def train_with(setup, base, trouble):
    if trouble != "inactive" or os.environ["RANK"] == "0":
        hfsavefix.apply()
    trainer = training.build(setup, base)
    if trouble == "unwritable":
        Path("file").touch()
        trainer.args.output_dir = "file/run"
    if trouble == "space":
        usage = shutil.disk_usage(".")._replace(free=1000)
        shutil.disk_usage = lambda path: usage

    class MendsTheFolder(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            args.output_dir = "run"

    trainer.add_callback(MendsTheFolder())
    callbacks = list(trainer.callback_handler.callbacks)
    trainer.train()
    assert trainer.callback_handler.callbacks == callbacks


@pytest.mark.parametrize(
    ("trouble", "expected"),
    [
        ("unwritable", "is not writable"),
        ("space", "too little free space"),
        ("inactive", "not active on rank 1"),
        (None, None),
    ],
)
def test_warnings_when_training_starts(lab, trouble, expected):
    run = lab.run(train_with, Setup("ddp"), trouble=trouble)
    assert [expected in warning for warning in warnings_in(run.logs[0])] == [True] * bool(expected)
    assert not warnings_in(run.logs[1])
