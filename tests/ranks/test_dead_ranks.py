"""A rank is killed in the middle of a save or a checkpoint, and no launcher ends the others."""

import os
import signal
import threading
from pathlib import Path

import pytest
import torch.distributed as dist
from support import moves, refusal, trained, warnings_in

import hfsavefix
from hfsavefix.ranks import session
from hfsavefix.selftest import training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow


def die_on_the_next_sync(rank):
    if dist.get_rank() == rank:
        os.fsync = lambda _: os._exit(0)  # the launcher of these tests would end the rest after a failure


def report(call):
    """The launcher waits for every rank's result, and the dead one gives none."""
    message = refusal(call)
    Path(f"error-{dist.get_rank()}").write_text(message)
    os._exit(0)


def lose_a_rank(setup, base, call, seconds, terminates):
    hfsavefix.apply(timeout=seconds, auto_resume=terminates, writers=2, max_shard_size="20KB")
    session.REPORT_AFTER_SECONDS = 1.5
    if call == "save_model":
        trainer = trained(setup, base)
        trainer.save_model("saved")
        training.record_logits(trainer, setup)
        dist.barrier()
        die_on_the_next_sync(1)
        report(lambda: trainer.save_model("saved"))
    trainer = moves.build(setup, base, max_steps=2, save_strategy="steps", save_steps=1)
    if dist.get_rank() == 1:
        trainer._save_rng_state = lambda *_: os._exit(0)
    elif terminates:
        save = trainer._save_rng_state
        terminate = threading.Timer(3, os.kill, (os.getpid(), signal.SIGTERM))
        trainer._save_rng_state = lambda *arguments: (terminate.start(), save(*arguments))
    report(trainer.train)


@pytest.mark.parametrize(
    ("backend", "call", "timeout", "terminates"),
    [("fsdp2", "save_model", 4, False), ("ddp", "train", 4, False), ("ddp", "train", 600, True)],
)
def test_a_dead_rank_is_named_and_the_wait_ends(lab, backend, call, timeout, terminates):
    setup = Setup(backend, ranks_per_node=1)
    run = lab.start(lose_a_rank, setup, call=call, terminates=terminates, seconds=timeout, timeout=60)
    assert run.codes == [0, 0], run.logs
    assert "rank 1 has shown no sign of life" in (lab.folder / "error-0").read_text()
    assert any("rank 1 has shown no sign of life for 1.5 s" in each for each in warnings_in(run.logs[0]))
    if call == "save_model":
        lab.assert_right(setup)
