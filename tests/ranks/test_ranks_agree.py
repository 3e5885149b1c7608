"""Missing, late, slow and failing ranks."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import SHARDED, assert_same_tensors, refusal, trained, warnings_in

import hfsavefix
from hfsavefix.ranks import session
from hfsavefix.selftest import training
from hfsavefix.selftest.setups import Setup

FSDP = Setup("fsdp1")


def save_without_rank_2(setup, base):
    hfsavefix.apply(timeout=4)
    session.REPORT_AFTER_SECONDS = 2.5
    trainer = trained(setup, base)
    message = refusal(lambda: trainer.save_model("early")) if dist.get_rank() < 2 else None
    dist.barrier()
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return message


@pytest.mark.slow
def test_missing_ranks_are_named_and_the_next_save_works(lab):
    setup = Setup("fsdp1", ranks=3)
    run = lab.run(save_without_rank_2, setup)
    for rank in range(2):
        assert "rank 2 of 3 did not join within 4 s" in run.results[rank]
        (warning,) = warnings_in(run.logs[rank])
        assert "waiting for rank 2" in warning
    assert not (lab.folder / "early").exists()
    lab.assert_right(setup)


def save_with_delays(setup, base):
    hfsavefix.apply(timeout=4)
    session.REPORT_AFTER_SECONDS = 2.5  # so a rank that showed no sign of life would be given up
    trainer = trained(setup, base)
    if dist.get_rank() == 1:
        time.sleep(0.7)
    delays, fsync = [5.0], os.fsync
    os.fsync = lambda descriptor: (time.sleep(delays.pop() if delays else 0), fsync(descriptor))
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return Path("saved/hfsavefix.json").exists()


@pytest.mark.slow
def test_neither_a_late_rank_nor_a_slow_disk_is_an_error(lab):
    assert lab.run(save_with_delays, FSDP).results == [True, True]
    lab.assert_right(FSDP)


def fail_on_rank_1(setup, base):
    from hfsavefix.model import pieces

    hfsavefix.apply()
    trainer = trained(setup, base)
    copy = pieces.copy

    def out_of_memory(*args):
        raise MemoryError("out of memory")

    if dist.get_rank() == 1:
        pieces.copy = out_of_memory
    message = refusal(lambda: hfsavefix.save(trainer, "failed", dtype="bfloat16"))
    pieces.copy = copy
    with torch.inference_mode():
        trainer.save_model("saved")
    return message


@pytest.mark.parametrize("setup", SHARDED)
def test_one_ranks_failure_is_raised_on_all_and_a_native_checkpoint_holds_the_weights(lab, setup):
    rescue = lab.folder / "run/_rescue-step-2"
    for message in lab.run(fail_on_rank_1, setup).results:
        assert "rank 1: MemoryError: out of memory" in message and str(rescue) in message
    assert not (lab.folder / "failed").exists()
    hfsavefix.recover(rescue, lab.folder / "recovered")
    assert_same_tensors(lab.folder / "recovered", lab.folder / "saved")


def fail_to_list_on_rank_1(setup, base):
    from hfsavefix.backends import fsdp1

    hfsavefix.apply()
    trainer = trained(setup, base)
    if dist.get_rank() == 1:
        fsdp1._in_shards = lambda handle: 1 / 0
    started = time.monotonic()
    return refusal(lambda: trainer.save_model("saved")), time.monotonic() - started


def test_an_error_while_planning_reaches_all_ranks(lab):
    for message, seconds in lab.run(fail_to_list_on_rank_1, FSDP).results:
        assert "rank 1: ZeroDivisionError" in message and seconds < 30


def save_onto_a_file(setup, base):
    hfsavefix.apply()
    trainer = trained(setup, base)
    Path("taken").touch()
    return refusal(lambda: trainer.save_model("taken"))


def test_a_target_that_is_a_file(lab):
    for message in lab.run(save_onto_a_file, FSDP).results:
        assert "rank 0: FileExistsError" in message and "taken" in message
