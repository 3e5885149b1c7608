"""One script that is started again and again, and what may befall it. It knows nothing of resuming."""

import contextlib
import dataclasses
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import fsspec
import torch.distributed as dist
import transformers

import hfsavefix
from hfsavefix.selftest import models, training

from . import moves

STEPS = 8
RECORD = "hfsavefix-checkpoint.json"


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def pids_of(setup):
    pids = [os.getpid()] * setup.ranks
    if dist.is_initialized():  # XLA has no process group here
        dist.all_gather_object(pids, os.getpid())
    return pids


class Events(transformers.TrainerCallback):
    """`events` are [step, what, argument]. Each happens as that step begins."""

    def __init__(self, setup, events):
        self.events, self.pids, self.steps = events, pids_of(setup), []

    def on_step_begin(self, args, state, control, **_):
        self.steps.append(state.global_step + 1)
        for step, what, argument in self.events:
            if step == state.global_step + 1:
                getattr(self, what)(args.process_index, argument, control)

    def term(self, rank, target, _):
        if rank == target:
            os.kill(os.getpid(), signal.SIGTERM)

    def usr1(self, rank, target, _):
        if rank == target:
            os.kill(os.getpid(), signal.SIGUSR1)

    def term_the_group(self, *_):
        """As torchrun does. The launcher has given this rank a group of its own."""
        subprocess.run(["sh", "-c", "kill -TERM 0"], timeout=10)
        time.sleep(0.5)

    def kill(self, rank, delay, _):
        def kill_all():
            for pid in self.pids[::-1]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

        if rank == 0:
            threading.Timer(delay, kill_all).start() if delay else kill_all()

    def stop(self, rank, _, control):
        control.should_training_stop = True

    def on_epoch_end(self, args, state, control, **_):
        control.should_training_stop |= [state.global_step, "stop_after_the_epoch", 0] in self.events

    def stop_after_the_epoch(self, *_):
        pass

    def wait_for_the_mirror(self, rank, url, _):
        fs, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
        wait_for(lambda: fs.exists(path))

    def hand_over(self, rank, name, _):
        """To the test, which answers by deleting the file."""
        if rank == 0:
            Path(name).touch()
            wait_for(lambda: not Path(name).exists())


def slow_down(seconds):
    """Each upload of a file takes so much longer."""
    from hfsavefix.mirror.store import Store

    put = Store.put
    Store.put = lambda *arguments: time.sleep(seconds) or put(*arguments)


def be_impatient():
    """Shortens the pauses between the attempts at a store that fails."""
    from hfsavefix.mirror import store, uploads

    store.PAUSES, uploads.PAUSE_SECONDS = (0.01, 0.02, 0.04), 0.1


def make_the_driver_fail(fails):
    """Each call of the store's driver raises if `fails(method, path)`. A download then leaves half of its file."""
    url_to_fs = fsspec.core.url_to_fs

    def failing(name, method):
        def call(*arguments, **settings):
            if not fails(name, str(arguments[name == "put_file"])):
                return method(*arguments, **settings)
            if name == "get_file":
                method(*arguments, **settings)
                os.truncate(arguments[1], os.path.getsize(arguments[1]) // 2)
            raise ConnectionResetError("the connection has dropped")

        return call

    def open_a_failing_one(url, **settings):
        if settings.get("use_listings_cache") is not False:  # it is not for the mirror
            return url_to_fs(url, **settings)
        fs, path = url_to_fs(url, skip_instance_cache=True, **settings)
        for name in ("ls", "cat_file", "pipe_file", "put_file", "get_file", "rm_file"):
            setattr(fs, name, failing(name, getattr(fs, name)))
        return fs, path

    fsspec.core.url_to_fs = open_a_failing_one


def now_and_then(share):
    """Returns a `fails` for this share of the calls, which spares the retry of each."""
    draw, failed = random.Random(0), set()

    def fails(*call):
        if call in failed or draw.random() >= share:
            return failed.discard(call)
        failed.add(call)
        return True

    return fails


def wipe(lab, pattern="run"):
    for disk in lab.folder.glob(pattern):
        shutil.rmtree(disk)


def script(
    setup, base, events=(), env=None, resume=None, separate_disks=False, delay=0, patience=None, flaky=0, **settings
):
    os.environ.update(env or {})
    if settings.get("mirror"):
        be_impatient()
    if flaky:
        make_the_driver_fail(now_and_then(flaky))
    hfsavefix.apply(auto_resume=settings.pop("auto_resume", True), mirror=settings.pop("mirror", None))
    if delay:
        slow_down(delay)
    home = Path.cwd()
    if separate_disks:
        disk = home / f"node-{int(os.environ['HFSAVEFIX_RANK']) // (setup.ranks_per_node or setup.ranks)}"
        disk.mkdir(exist_ok=True)
        os.chdir(disk)
    trainer = moves.build(setup, base, **{"max_steps": STEPS, "save_strategy": "steps", "save_steps": 2, **settings})
    happenings = Events(setup, events)
    trainer.add_callback(happenings)
    if patience:
        trainer.add_callback(transformers.EarlyStoppingCallback(patience))
    trainer.train(resume)
    trainer.save_model()
    if trainer.is_world_process_zero():
        models.tokenizer().save_pretrained("run")
    training.record_logits(trainer, setup, str(home / "live.pt"))
    return happenings.steps


def assert_is_the_unbroken_model(lab, setup, saved, **settings):
    """Reloads it on stock, and compares with what the unbroken run answers."""
    like = dataclasses.replace(moves.plain(setup), args={"max_steps": STEPS, **settings})
    moves.unbroken(lab, like)
    lab.assert_loads_as_live(setup, str(saved), str(moves.folder_of_unbroken(lab, like) / "live.pt"))


def assert_ends_right(lab, setup, store, **settings):
    assert_is_the_unbroken_model(lab, setup, store.download(lab.folder / "downloaded"), **settings)
    assert hfsavefix.check(lab.folder / "downloaded", deep=True).ok


def error_in(run):
    """Returns rank 0's message, from a start that every rank has refused."""
    assert set(run.codes) == {1}, run.logs
    return run.logs[0].rpartition("SaveError: ")[2]
