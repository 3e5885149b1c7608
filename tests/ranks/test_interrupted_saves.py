"""Saves that meet a signal handler, Ctrl-C, a restart, a second failure or the end of the process."""

import contextlib
import errno
import fcntl
import itertools
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import SINGLE, assert_same_tensors, named, refusal, snapshot, tensors, trained

import hfsavefix
from hfsavefix.selftest import harness, models, training
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.slow
FSDP1, FSDP2, ZERO3 = Setup("fsdp1"), Setup("fsdp2"), Setup("zero3")
SHARDED = named({"fsdp1": FSDP1}, {"zero3": ZERO3, "fsdp2": FSDP2})
WRITER_ONLY = ("side files", "fsync", "rename")


@contextlib.contextmanager
def at(trainer, kind, number=None, action=None):
    """Run `action` at that occurrence of a kind of event, on whichever thread it occurs. Yields the counter."""
    counter = itertools.count()

    def occur():
        if next(counter) == number:
            action()

    if kind == "call":  # any Python call on the main thread: like a timer, but the same on a busy machine
        sys.setprofile(lambda frame, event, argument: occur() if event == "call" else None)
        try:
            yield counter
        finally:
            sys.setprofile(None)
        return
    owner, name = {
        "side files": (type(getattr(trainer, training.tokenizer_argument())), "save_pretrained"),
        "transfer": (dist, "batch_isend_irecv"),
        "fsync": (os, "fsync"),
        "lock": (fcntl, "flock"),
        "rename": (os, "replace"),
    }[kind]
    real = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args, **kwargs: (occur(), real(*args, **kwargs))[1])
        yield counter


def occurrences(trainer, kind, folder):
    with at(trainer, kind) as counter:
        trainer.save_model(folder)
    return next(counter)


def send(number, pids=None):
    if pids is None:
        signal.pthread_kill(threading.main_thread().ident, number)
    for pid in pids or ():
        os.kill(pid, number)
    if pids or threading.current_thread() is not threading.main_thread():
        time.sleep(0.02)  # so that the handler starts before the save moves on


def all_pids():
    pids = [torch.tensor([0]) for _ in range(dist.get_world_size())]
    dist.all_gather(pids, torch.tensor([os.getpid()]))
    return [int(pid) for pid in pids]


def assert_holds(folder, expected, moment):
    torch.testing.assert_close(tensors(folder), expected, atol=0, rtol=0, msg=lambda m: f"{folder}, {moment}: {m}")
    assert list(Path(folder).glob("*config.json")), (folder, moment)


def save_from_a_handler(setup, base, inner, each, max_shard_size):
    import peft

    hfsavefix.apply(max_shard_size=max_shard_size)
    trainer = training.build(setup, base, tokenizer=models.tokenizer())
    trainer.save_model("saved")
    chance, moments = random.Random(0), []
    for kind in ("side files", "call", "fsync", "lock", "rename"):
        count = occurrences(trainer, kind, "saved")
        moments += [(kind, number) for number in chance.sample(range(count), min(count, each))]

    handled = []

    def handler(*_):
        trainer.save_model(inner)
        if inner != "saved":  # a handler usually exits next, so its save must be there now
            assert_holds(inner, expected, moment)
        handled.append(moment)

    signal.signal(signal.SIGUSR1, handler)
    for moment in moments:
        print(moment, flush=True)
        for parameter in trainer.model.parameters():  # the previous round's files must not pass
            parameter.data.add_(1)
        is_lora = setup.tuning == "lora"
        expected = dict(peft.get_peft_model_state_dict(trainer.model) if is_lora else trainer.model.state_dict())
        expected = {name: tensor.clone() for name, tensor in expected.items()}
        with at(trainer, *moment, lambda: send(signal.SIGUSR1)):
            trainer.save_model("saved")
        for folder in {"saved", inner} if moment in handled else {"saved"}:
            assert_holds(folder, expected, moment)
            assert not list(Path(folder).glob("_stage-*")), moment
    return sorted({kind for kind, _ in handled})


@pytest.mark.parametrize(
    ("tuning", "inner", "each", "max_shard_size"),
    [
        pytest.param("full", "saved", 2, "5GB", id="same folder"),
        pytest.param("full", "inner", 12, "5GB", id="another folder"),
        pytest.param("full", "saved", 12, "15KB", id="same folder, several files"),
        pytest.param("lora", "saved", 5, "5GB", id="same folder, lora"),
    ],
)
def test_a_signal_handler_saves_during_a_save(lab, tuning, inner, each, max_shard_size):
    setup = Setup("single", ranks=1, tuning=tuning)
    options = {"inner": inner, "each": each, "max_shard_size": max_shard_size}
    (kinds,) = lab.run(save_from_a_handler, setup, **options).results
    assert {"call", *WRITER_ONLY} <= set(kinds)
    for folder in ("saved", inner) if tuning == "full" else ():
        report = hfsavefix.check(lab.folder / folder, deep=True)
        assert report.ok, report


def save_a_sharded_model_from_a_handler(setup, base):
    hfsavefix.apply(timeout=5)
    trainer = trained(setup, base, tokenizer=models.tokenizer())
    waits = []

    def handler(*_):
        started = time.monotonic()
        refusal(lambda: trainer.save_model("inner"))
        waits.append(time.monotonic() - started)

    signal.signal(signal.SIGUSR1, handler)
    pids = all_pids()
    for kind in ("transfer", *WRITER_ONLY):
        for victims in (pids[:1], pids[1:], pids):
            with at(trainer, kind, 0 if dist.get_rank() == 0 else None, lambda v=victims: send(signal.SIGUSR1, v)):
                trainer.save_model(f"saved-{kind}-{pids.index(victims[0])}-{len(victims)}")
    trainer.save_model("saved")
    training.record_logits(trainer, setup)
    return waits


@pytest.mark.parametrize("setup", SHARDED)
def test_on_a_sharded_model_the_handlers_save_raises_at_once(lab, setup):
    for waits in lab.run(save_a_sharded_model_from_a_handler, setup).results:
        assert len(waits) == 8 and max(waits) < 2
    assert not (lab.folder / "inner").exists()
    lab.assert_right(setup)
    outer = list(lab.folder.glob("saved-*"))
    assert len(outer) == 12
    for folder in outer:
        assert_same_tensors(folder, lab.folder / "saved")


def save_after_ctrl_c(setup, base, victims, calls):
    hfsavefix.apply(timeout=5)
    trainer = trained(setup, base, tokenizer=models.tokenizer())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    rank, pids = dist.get_rank(), all_pids()
    trainer.save_model("saved")
    expected = tensors("saved")
    count, chance = occurrences(trainer, "call", "saved"), random.Random(0)
    moments = [("transfer", 0), *((kind, 0) for kind in WRITER_ONLY)]
    moments += [("call", int(count * (part + chance.uniform(0.2, 1)) / calls)) for part in range(calls)]

    interrupted = []
    for index, (kind, number) in enumerate(moments):
        print(kind, number, flush=True)
        is_sender = rank == 0 if kind in WRITER_ONLY else rank in victims
        targets = [pids[victim] for victim in victims] if kind in WRITER_ONLY else None
        try:
            with at(trainer, kind, number if is_sender else None, lambda t=targets: send(signal.SIGINT, t)):
                trainer.save_model(f"first-{index}")
        except KeyboardInterrupt:
            interrupted.append(kind)
        except hfsavefix.SaveError:
            pass  # another rank was interrupted
        else:
            assert_holds(f"first-{index}", expected, kind)
        trainer.save_model(f"second-{index}")  # no barrier first: another rank may still be in the first save
        assert_holds(f"second-{index}", expected, kind)
    training.record_logits(trainer, setup)
    return interrupted


@pytest.mark.parametrize(
    ("setup", "victims", "calls"),
    [
        pytest.param(FSDP1, [0, 1], 2, id="fsdp1-all"),
        pytest.param(FSDP1, [0], 6, id="fsdp1-writer"),
        pytest.param(FSDP1, [1], 6, id="fsdp1-other"),
        pytest.param(ZERO3, [0, 1], 4, id="zero3-all"),
        pytest.param(FSDP2, [1], 4, id="fsdp2-other"),
    ],
)
@pytest.mark.stacks("4.39", cases=["fsdp1-all"])
def test_the_save_after_ctrl_c_works(lab, setup, victims, calls):
    run = lab.run(save_after_ctrl_c, setup, victims=victims, calls=calls)
    # Of two victims, the first may end the save before the second's moment comes.
    assert {kind for rank in victims for kind in run.results[rank]} == {"transfer", "call", *WRITER_ONLY}
    assert not any(kinds for rank, kinds in enumerate(run.results) if rank not in victims)
    lab.assert_right(setup)


def rejoin(port, attempt):
    """Move to a store that outlives the workers, as torchrun's does. Only gloo's own addresses start afresh."""
    rank, size, real = dist.get_rank(), dist.get_world_size(), dist.PrefixStore
    first_store = dist.distributed_c10d._get_default_store()  # rank 0 serves it while another may still be joining
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", port, size, False, harness.TIMEOUT)

    def prefixed(prefix, inner):
        return real(f"{attempt}/{prefix}" if prefix == "cpu/" else prefix, inner)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist.distributed_c10d, "PrefixStore", prefixed)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=harness.TIMEOUT)
    del first_store


def die_while_saving(setup, base, port, when):
    rejoin(port, "first")
    hfsavefix.apply()
    trainer = trained(setup, base, tokenizer=models.tokenizer())
    trainer.save_model("earlier")
    pids = sorted(all_pids(), key=os.getpid().__eq__)  # this process last
    if when == f"without rank {dist.get_rank()}":
        time.sleep(0.5)
        send(signal.SIGKILL, pids)
    is_killer = when in WRITER_ONLY and dist.get_rank() == 0
    with at(trainer, when, 0, lambda: send(signal.SIGKILL, pids)) if is_killer else contextlib.nullcontext():
        trainer.save_model("saved")


def save_after_a_restart(setup, base, port):
    rejoin(port, "second")
    hfsavefix.apply(timeout=5)
    trainer = trained(setup, base, tokenizer=models.tokenizer())
    for late, folder in enumerate(("saved", "again")):
        time.sleep(0.2 * (dist.get_rank() == late))  # the other rank finds only what the dead workers left
        trainer.save_model(folder)
        assert Path(folder, "hfsavefix.json").exists()
    training.record_logits(trainer, setup)


@pytest.mark.parametrize("when", ["without rank 1", "without rank 0", "side files", "rename"])
def test_workers_that_restart_on_the_same_store_can_save(lab, when):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, 2, True, harness.TIMEOUT, False, master_listen_fd=listener.detach())
    first = lab.start(die_while_saving, FSDP1, port=port, when=when)
    assert first.codes == [-signal.SIGKILL] * 2, first.logs
    assert store.num_keys() > 2
    lab.run(save_after_a_restart, FSDP1, port=port)
    lab.assert_right(FSDP1)
    assert_same_tensors(lab.folder / "again", lab.folder / "saved")


def exit_straight_after_saving(setup, base):
    hfsavefix.apply(timeout=5)
    trainer = trained(setup, base)
    training.record_logits(trainer, setup)
    rank = dist.get_rank()
    with at(trainer, "rename", 0, lambda: time.sleep(0.7)):  # ranks that have waited long look less often
        trainer.save_model("saved")
    if rank:
        Path(f"returned-{rank}").touch()
    os._exit(0)


@pytest.mark.parametrize("setup", named({"fsdp1": FSDP1}, {"zero3": Setup("zero3", ranks=3)}))
def test_rank_0_may_exit_as_soon_as_its_save_returns(lab, setup):
    lab.run(exit_straight_after_saving, setup)
    assert len(list(lab.folder.glob("returned-*"))) == setup.ranks - 1
    lab.assert_right(setup)


def fail_to_save(trainer, rescue_fails):
    """The message of a save whose disk is full. The rescue's disk is full too, or not."""
    fsync, limit = os.fsync, resource.getrlimit(resource.RLIMIT_FSIZE)

    def full_under_the_stage(descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if "failed/_stage-hfsavefix-" in path and path.endswith(".safetensors"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if rescue_fails and dist.get_rank() == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limit[1]))
    os.fsync = full_under_the_stage
    try:
        return refusal(lambda: trainer.save_model("failed"))
    finally:
        os.fsync = fsync
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)


def fail_again_and_again(setup, base, rescues_fail):
    hfsavefix.apply(timeout=10)
    trainer = trained(setup, base)
    trainer.save_model("saved")
    messages, first_rescue = [], []
    for rescue_fails in rescues_fail:
        messages.append(fail_to_save(trainer, rescue_fails))
        dist.barrier()
        first_rescue.append(snapshot("run/_rescue-step-2"))
        dist.barrier()
    return {"messages": messages, "first rescue": first_rescue}


needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs the path of a descriptor")


@needs_proc
@pytest.mark.parametrize("setup", SHARDED)
def test_a_rescue_that_fails_leaves_the_earlier_one_whole(lab, setup):
    run = lab.run(fail_again_and_again, setup, rescues_fail=[False, True])
    rescue = lab.folder / "run/_rescue-step-2"
    for source, recovered in ((rescue, "recovered"), (rescue.parent, "from-the-run")):
        assert hfsavefix.recover(source, lab.folder / recovered).is_relative_to(rescue)
        assert_same_tensors(lab.folder / recovered, lab.folder / "saved")
    for result in run.results:
        assert "File too large" in result["messages"][1]
        before, after = result["first rescue"]
        assert before == after


@needs_proc
@pytest.mark.parametrize("setup", named({"fsdp1": FSDP1}, {"zero3": ZERO3}))
def test_later_rescues_are_numbered_and_recover_takes_the_latest_whole_one(lab, setup):
    run = lab.run(fail_again_and_again, setup, rescues_fail=[False] * 3)
    rescues = [lab.folder / f"run/_rescue-step-2{suffix}" for suffix in ("", "-2", "-3")]
    assert sorted(lab.folder.glob("run/_rescue-*")) == rescues
    for result in run.results:
        assert all(str(rescue) in message for rescue, message in zip(rescues, result["messages"]))
        assert result["first rescue"][0] == result["first rescue"][-1]
    rescues.append(Path(shutil.copytree(rescues[-1], lab.folder / "run/_rescue-step-2-10")))  # 10 comes after 3
    for rescue in reversed(rescues):
        recovered = lab.folder / f"from{rescue.name}"
        assert hfsavefix.recover(lab.folder / "run", recovered).is_relative_to(rescue)
        assert_same_tensors(recovered, lab.folder / "saved")
        for path in [*rescue.rglob("*.distcp"), *rescue.rglob("*_optim_states.pt")]:  # as if killed while writing
            os.truncate(path, 100)


AT_EXIT = """
import atexit, sys
import hfsavefix
from hfsavefix.selftest import models, training
from hfsavefix.selftest.setups import Setup

hfsavefix.apply()
for tuning in ("full", "lora"):
    atexit.register(training.build(Setup("single", ranks=1, tuning=tuning), sys.argv[1]).save_model, tuning)
"""


def test_a_save_from_an_atexit_handler(lab):
    base = lab.base(SINGLE)
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "USE_TORCH_XLA": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", AT_EXIT, str(base)]
    done = subprocess.run(command, cwd=lab.folder, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]  # atexit swallows errors
    assert_same_tensors(lab.folder / "full", base)
    assert hfsavefix.check(lab.folder / "full", deep=True).ok
    assert len(tensors(lab.folder / "lora")) == 8
