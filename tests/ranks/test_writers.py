"""Several ranks write one model's files."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
import torch.distributed as dist
from support import Lab, assert_same_tensors, refusal, slow, snapshot, trained, warnings_in

import hfsavefix
from hfsavefix.saving.plan import planning
from hfsavefix.selftest import models, training
from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup
from hfsavefix.storage import appending


def watch_files():
    """Returns the names of the weight files that this rank creates."""
    names, create = [], appending.create
    appending.create = lambda path: names.append(path.name) or create(path)
    return names


def save_with(setup, base, cases):
    trainer, names, written = trained(setup, base), watch_files(), {}
    planning.BATCH_BYTES = 3000
    for folder, options in cases.items():
        hfsavefix.apply(**options)
        trainer.save_model(folder)
        written[folder], names[:] = list(names), []
    training.record_logits(trainer, setup)
    return written


@pytest.mark.parametrize("backend", ["fsdp1", slow("fsdp2"), slow("zero3")])
@pytest.mark.stacks("4.39", cases=["fsdp1"])
def test_each_file_is_written_once_and_the_writers_share_the_bytes(lab, backend):
    setup = Setup(backend, ranks=4, ranks_per_node=2, model="mixtral")
    cases = {
        "saved": {"writers": 4},
        "too many": {"writers": 100, "max_shard_size": "7KB"},
        "one": {"writers": 1, "max_shard_size": "7KB"},
        "one file": {},
        "per node": {"max_shard_size": "7KB"},
    }
    results = lab.run(save_with, setup, cases=cases).results
    lab.assert_loads_as_live(setup)
    for folder, writers in zip(cases, ([0, 1, 2, 3], [0, 1, 2, 3], [0], [0], [0, 2])):
        files = {path.name: path.stat().st_size for path in (lab.folder / folder).glob("*.safetensors")}
        assert sorted(name for result in results for name in result[folder]) == sorted(files)
        assert [rank for rank, result in enumerate(results) if result[folder]] == writers
        assert max(sum(files[name] for name in result[folder]) for result in results) < 1.3 * sum(
            files.values()
        ) / len(writers)
        assert_same_tensors(lab.folder / folder, lab.folder / "saved")
        assert hfsavefix.check(lab.folder / folder, deep=True).problems == []
        assert not [name for name in os.listdir(lab.folder / folder) if name.startswith((".", "_"))]


def save_without_a_shared_disk(setup, base):
    hfsavefix.apply(writers=2)
    trainer, names = trained(setup, base), watch_files()
    training.record_logits(trainer, setup)
    Path(f"node{dist.get_rank()}").mkdir()
    os.chdir(f"node{dist.get_rank()}")
    trainer.save_model("saved")
    return names


def test_a_rank_that_does_not_see_the_folder_does_not_write(lab):
    setup = Setup("fsdp1", ranks_per_node=1)
    run = lab.run(save_without_a_shared_disk, setup)
    assert run.results == [["model.safetensors"], []] and not os.listdir(lab.folder / "node1")
    assert ["1 of 2 writers" in warning for warning in warnings_in(run.logs[0])] == [True]
    lab.assert_loads_as_live(setup, "node0/saved")


def lose_a_writer(setup, base, how):
    hfsavefix.apply(writers=3, max_shard_size="5KB")
    trainer, create, made = trained(setup, base), appending.create, []

    def create_once(path):
        if made:
            os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else open("/dev/full", "wb", 0).write(b"x")  # noqa: SIM115
        made.append(path)
        return create(path)

    if dist.get_rank() == 2 and how:
        appending.create = create_once
    if how:
        return refusal(lambda: trainer.save_model("saved"))
    trainer.save_model("saved")
    return training.record_logits(trainer, setup)


@pytest.mark.slow
def test_a_writer_that_fails_or_dies_leaves_the_old_model(lab):
    setup = Setup("fsdp1", ranks=3)
    lab.run(save_the_base, setup)
    old = snapshot(lab.folder / "saved")
    assert all("rank 2: OSError" in message for message in lab.run(lose_a_writer, setup, how="fails").results)
    assert snapshot(lab.folder / "saved") == old
    assert lab.start(lose_a_writer, setup, how="dies").codes[2] == -signal.SIGKILL
    assert {name: digest for name, digest in snapshot(lab.folder / "saved").items() if name[0] != "_"} == old
    lab.run(lose_a_writer, setup, how=None)
    lab.assert_right(setup)
    assert [path.name for path in lab.folder.glob("saved/_*")] == ["_replaced-hfsavefix"]  # the older, single file


def save_the_base(setup, base):
    if dist.get_rank() == 0:
        models.write_base(setup.model, "saved")


@pytest.mark.parametrize("writers", [0, -1, 1.5, "2", True])
def test_writers_must_be_a_count(writers):
    with pytest.raises(ValueError, match="writers="):
        hfsavefix.apply(writers=writers)


@pytest.mark.slow
@pytest.mark.stacks("4.39")
def test_no_call_of_the_store_allocates_without_the_gil(workspace, tmp_path):
    """Python's debug allocator aborts on that. Otherwise it corrupts the heap now and then, while threads write."""
    with contextlib.closing(Launcher(env={"PYTHONMALLOC": "debug"})) as launcher:
        lab = Lab(launcher, workspace, tmp_path)
        lab.run(save_with, Setup("fsdp1"), cases={"saved": {"writers": 2}})
        lab.assert_loads_as_live(Setup("fsdp1"))
