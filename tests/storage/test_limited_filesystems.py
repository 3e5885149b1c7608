"""Mounts that cannot rename, link, lock, `chmod` or sync: what stock saves there, we save."""

import errno
import multiprocessing
import os
import random
import re
import socket
import time
from pathlib import Path

import pytest
import torch
import transformers
from support import CHECKPOINTS, SINGLE, named, refusal, snapshot, tensors, trained, unusual_cases, warnings_in
from support.unusual_cases import failing, limited, shards_named_by, stages_in

import hfsavefix
from hfsavefix.selftest import training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
ONE_FILE, SHARDS = "5GB", "15KB"


def fill(model, value):
    for parameter in model.parameters():
        parameter.data.fill_(value)


def values_in(folder):
    """The distinct values that load. The folder must be sound, with nothing left of another save."""
    model, report = transformers.LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    verdict = hfsavefix.check(folder, deep=True)
    assert verdict.ok, str(verdict)
    is_sharded = Path(folder, "model.safetensors.index.json").exists()
    files = {path.name for path in Path(folder).glob("*.safetensors")}
    assert files == (shards_named_by(folder) if is_sharded else {"model.safetensors"})
    assert not stages_in(folder)
    return torch.cat([parameter.flatten() for parameter in model.parameters()]).unique().tolist()


def train_and_save_repeatedly(setup, base, limit):
    hfsavefix.apply()
    with limited(limit):
        trainer = trained(setup, base, **CHECKPOINTS)
        for folder in ("shards", "saved"):
            sizes = [SHARDS] if folder == "shards" else [ONE_FILE, ONE_FILE, SHARDS, SHARDS, SHARDS, ONE_FILE]
            for value, size in enumerate(sizes):
                hfsavefix.apply(max_shard_size=size)
                fill(trainer.model, value)
                trainer.save_model(folder)
                assert values_in(folder) == [value]
                assert Path(folder, "model.safetensors").exists() == (size == ONE_FILE)


def of_the_mount(log):
    """The warnings, but for the one that shards have moved the single file aside."""
    return [warning for warning in warnings_in(log) if "would be loaded instead" not in warning]


def assert_checkpoints_are_right(lab):
    torch.testing.assert_close(tensors(lab.folder / "run/checkpoint-2"), tensors(lab.reference(SINGLE)))
    assert (lab.folder / "run/checkpoint-1/config.json").exists()
    assert not stages_in(lab.folder)


@pytest.mark.parametrize("code", ["ENOSYS", "EPERM", "EXDEV"])
def test_a_mount_that_cannot_rename(lab, code):
    first, *later = of_the_mount(lab.run(train_and_save_repeatedly, SINGLE, limit=f"rename {code}").logs[0])
    assert "before training: " in first and "not atomic" in first
    assert len(later) <= 1 and all("not atomic" in line and "before training" not in line for line in later)
    assert_checkpoints_are_right(lab)


@pytest.mark.parametrize("limit", ["folder fsync", "chmod", "utime"])
def test_a_step_that_is_not_permitted(lab, limit):
    assert len(of_the_mount(lab.run(train_and_save_repeatedly, SINGLE, limit=limit).logs[0])) <= 1
    assert_checkpoints_are_right(lab)


def train_sharded(setup, base, limits):
    hfsavefix.apply()
    with limited(*limits):
        trainer = trained(setup, base, **CHECKPOINTS)
        trainer.save_model("saved")


@pytest.mark.parametrize(
    ("setup", "limits"),
    [
        pytest.param(Setup("fsdp1"), ["chmod", "utime", "folder fsync"], id="fsdp1"),
        pytest.param(Setup("zero3"), ["chmod", "utime", "folder fsync"], id="zero3"),
    ],
)
def test_a_sharded_model_where_steps_are_not_permitted(lab, setup, limits):
    for log in lab.run(train_sharded, setup, limits=limits).logs:
        assert len(warnings_in(log)) <= len(limits)
    expected = tensors(lab.reference(setup))
    torch.testing.assert_close(tensors(lab.folder / "saved"), expected)
    assert (lab.folder / "run/checkpoint-1/config.json").exists()
    hfsavefix.recover(lab.folder / "run/checkpoint-2", lab.folder / "recovered")
    torch.testing.assert_close(tensors(lab.folder / "recovered"), expected)
    assert not stages_in(lab.folder)


def save_to_a_failing_disk(setup, base):
    trainer = training.build(setup, base)
    messages = []
    for size in (ONE_FILE, SHARDS):
        hfsavefix.apply(max_shard_size=size)
        fill(trainer.model, 1)
        trainer.save_model("saved")
        before = snapshot("saved")
        fill(trainer.model, 2)
        with failing(os, "fsync fdatasync", errno.EIO, lambda descriptor: not unusual_cases.is_folder(descriptor)):
            messages.append(refusal(lambda: trainer.save_model("saved")))
        assert snapshot("saved") == before
    return messages


def test_a_file_that_cannot_be_synced_is_still_an_error(lab):
    messages = lab.run(save_to_a_failing_disk, SINGLE).results[0]
    assert [os.strerror(errno.EIO) in message for message in messages] == [True, True]


def bytes_written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def save_shards_without_links(setup, base):
    config = transformers.AutoConfig.from_pretrained(base, vocab_size=8000, intermediate_size=4000)
    model = transformers.LlamaForCausalLM(config)  # large enough to dwarf the side files
    trainer = training.build(setup, base, model=model)
    hfsavefix.apply(max_shard_size="600KB")
    size, ratios = sum(parameter.nbytes for parameter in model.parameters()), []
    with limited("link"):
        for value in range(3):
            fill(model, value)
            before = bytes_written()
            trainer.save_model("saved")
            ratios.append((bytes_written() - before) / size)
            assert values_in("saved") == [value]
            assert len(shards_named_by("saved")) > 2
    return ratios


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's I/O counters")
def test_shards_are_written_once_where_there_are_no_hard_links(lab):
    ratios = lab.run(save_shards_without_links, SINGLE).results[0]
    assert [1 <= ratio < 1.15 for ratio in ratios] == [True] * 3, ratios


def race(trainer, job, limit, host, rounds, barrier):
    chance, replace = random.Random(job), os.replace

    def slow_replace(*args, **kwargs):
        time.sleep(chance.uniform(0, 0.006))
        return replace(*args, **kwargs)

    os.replace, socket.gethostname = slow_replace, lambda: host
    try:
        with limited(limit):
            for number in range(rounds):
                trainer.model.config.value = 10 * number + job
                fill(trainer.model, trainer.model.config.value)
                barrier.wait()
                time.sleep(chance.uniform(0, 0.02))
                for _ in range(1 + number % 2):  # a second save starts while the other job is publishing
                    trainer.save_model("saved")
                barrier.wait()
    except BaseException:
        barrier.abort()
        raise


def save_from_two_jobs(setup, base, limit, hosts, sizes, rounds):
    trainer = training.build(setup, base)
    context = multiprocessing.get_context("fork")
    for size in sizes:
        hfsavefix.apply(max_shard_size=size)
        barrier = context.Barrier(3, timeout=40)
        jobs = [
            context.Process(target=race, args=(trainer, job, limit, host, rounds, barrier))
            for job, host in enumerate(hosts)
        ]
        for job in jobs:
            job.start()
        try:
            for number in range(rounds):
                barrier.wait()
                barrier.wait()
                value = transformers.AutoConfig.from_pretrained("saved").value
                assert values_in("saved") == [value]
                assert value in (10 * number, 10 * number + 1)
        except BaseException:
            barrier.abort()
            raise
        finally:
            for job in jobs:
                job.join(10)
                job.kill()
        assert [job.exitcode for job in jobs] == [0, 0]


@pytest.mark.parametrize(
    "mount",
    named(
        {"locks of each host": ("flock does nothing", "ab")},
        {
            "locks that do nothing": ("flock does nothing", "aa"),
            "ENOLCK": ("flock ENOLCK", "aa"),
            "ENOSYS": ("flock ENOSYS", "ab"),
        },
    ),
)
def test_two_jobs_save_to_one_folder_without_locks(lab, mount):
    limit, hosts = mount
    lab.run(save_from_two_jobs, SINGLE, limit=limit, hosts=hosts, sizes=[SHARDS, ONE_FILE], rounds=4)
