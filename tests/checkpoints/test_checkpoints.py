"""`safe-checkpoint`: a checkpoint counts once it is whole, and all ranks resume from the same whole one."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist
import transformers
from saving.test_push import hub  # noqa: F401
from support import SINGLE, TRANSFORMERS, Lab, read_json, refusal, slow, warnings_in

import hfsavefix
from hfsavefix.formats.checkpoints import MARKER, STATE
from hfsavefix.offline import resumability
from hfsavefix.selftest import resuming, scripts, training
from hfsavefix.selftest.setups import Setup

DDP = Setup("ddp")


def steps_in(run):
    return sorted(int(path.name.partition("-")[2]) for path in Path(run).glob("checkpoint-*"))


def first_step(trainer, resume):
    """Trains, and returns the step from which the run went on."""
    began = []

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            began.append(state.global_step)

    trainer.add_callback(Watch())
    trainer.train(resume)
    return began[0]


def run(setup, base, fixed, resume=None, dies=None, **settings):
    """Rank `dies` is killed just before its RNG state of step 4, and the others soon after, as a launcher would."""
    if fixed:
        hfsavefix.apply()
    pids = [None] * setup.ranks
    dist.all_gather_object(pids, os.getpid())

    class Dying(transformers.Trainer):
        def _save_rng_state(self, folder):
            if self.args.process_index == dies and self.state.global_step == 4:
                deadline = time.monotonic() + (10 if dies else 0)
                while not Path(folder, STATE).exists() and time.monotonic() < deadline:
                    time.sleep(0.01)
                time.sleep(0.3)  # for rank 0 to rotate, if it does not wait
                for pid in sorted(pids, key=lambda pid: pid == os.getpid()):
                    os.kill(pid, signal.SIGKILL)
            super()._save_rng_state(folder)

    trainer = resuming.build(setup, base, trainer_class=Dying, save_total_limit=1, **settings)
    began = first_step(trainer, resume)
    assert training.is_sharded(trainer, base) == (setup.backend != "ddp")
    return began, scripts.losses(trainer)


@pytest.mark.parametrize(
    ("setup", "dies"),
    [slow(DDP, 1, id="ddp"), slow(Setup("fsdp2"), 0, id="fsdp2"), slow(Setup("zero3"), 0, id="zero3")],
)
def test_a_run_killed_during_a_checkpoint_resumes_from_the_one_before(lab, setup, dies):
    _, losses = lab.run(run, setup, fixed=False, output_dir="through").results[0]
    assert lab.start(run, setup, fixed=False, dies=dies, output_dir="stock").codes == [-signal.SIGKILL] * 2
    stock = lab.start(run, setup, fixed=False, resume=True, output_dir="stock")
    if setup == DDP:
        assert stock.results[0][0] == 4 and stock.results[0][1] != losses
    else:
        assert "FileNotFoundError" in stock.logs[0]
        assert resumability.of(lab.folder / "stock").step == 2  # stock's files show it, without a marker

    assert lab.start(run, setup, fixed=True, dies=dies).codes == [-signal.SIGKILL] * 2
    assert steps_in(lab.folder / "run") == [2, 4] and (lab.folder / "run/checkpoint-4" / MARKER).exists()
    resumed = lab.run(run, setup, fixed=True, resume=True)
    assert resumed.results == [[2, losses]] * 2
    (warning,) = warnings_in("\n".join(resumed.logs))
    assert "checkpoint-4, which was not finished" in warning and "resuming from run/checkpoint-2, step 2" in warning
    assert steps_in(lab.folder / "run") == [6] and resumability.of(lab.folder / "run").remarks == {}


def fresh(*damage):
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree("whole", "run")
    for step, name in damage:
        path = Path(f"run/checkpoint-{step}", name)
        path.touch() if name == MARKER else path.unlink()


def choose(setup, base):
    """Among checkpoints without a record, as stock and release 0.2 wrote them."""
    resuming.build(setup, base, output_dir="whole", max_steps=3, save_steps=1).train()
    stock_last = transformers.trainer_utils.get_last_checkpoint
    hfsavefix.apply()
    last = transformers.trainer_utils.get_last_checkpoint

    def resume(checkpoint):
        return first_step(resuming.build(setup, base, max_steps=4, save_strategy="no"), checkpoint)

    fresh()
    assert (resume(True), resume(Path("run/checkpoint-1")), last("run")) == (3, 1, "run/checkpoint-3")
    fresh((3, MARKER))
    assert (resume(True), resume(stock_last("run")), last("run")) == (2, 2, "run/checkpoint-2")
    fresh((3, STATE))  # a kill on stock leaves this, and so does a user who keeps only the weights
    assert (resume(True), resume(last("run")), last("run")) == (2, 2, "run/checkpoint-3")
    fresh()
    cut_short(Path("run/checkpoint-3/optimizer.pt"))
    assert (resume(True), last("run")) == (2, "run/checkpoint-2")
    fresh((2, MARKER))
    assert refusal(lambda: resume("run/checkpoint-2")).endswith("in run: checkpoint-1, checkpoint-3.")
    Path("run/checkpoint-2").rename("run/last-checkpoint")
    assert "checkpoint-1, checkpoint-3" in refusal(lambda: resume("run/last-checkpoint"))
    fresh(*((step, MARKER) for step in (1, 2, 3)))
    assert last("run") is None
    with pytest.raises(ValueError, match="no complete checkpoint"):
        resume(True)
    # What a user has stripped on purpose still resumes, as on stock.
    fresh((3, "rng_state.pth"), (3, "optimizer.pt"), (3, "scheduler.pt"))
    assert resume(True) == 3
    fresh(*((step, "optimizer.pt") for step in (1, 2, 3)))
    assert "put back what is missing" in refusal(lambda: resume(True))
    assert resume("run/checkpoint-3") == 3
    fresh(*((step, STATE) for step in (1, 2, 3)))  # as a loop of the script's own would leave them
    assert last("run") == "run/checkpoint-3"


@pytest.mark.stacks("4.39")
def test_which_checkpoint_a_run_resumes_from(lab):
    lab.run(choose, SINGLE)


def rotate(setup, base):
    resuming.build(setup, base, output_dir="whole", max_steps=3, save_steps=1).train()
    hfsavefix.apply()

    def train(resume, steps, **settings):
        resuming.build(setup, base, max_steps=steps, save_steps=1, **settings).train(resume)
        return steps_in("run")

    fresh((3, MARKER))
    Path("run/checkpoint-3/rng_state_7.pth").touch()
    Path("run/checkpoint-3/notes.txt").touch()
    assert train(True, 3) == [1, 2, 3]
    names = set(os.listdir("run/checkpoint-3"))
    assert "notes.txt" in names and not names & {MARKER, "rng_state_7.pth"}
    fresh((2, MARKER))
    assert train(True, 4, save_total_limit=3) == [1, 3, 4]  # the torn one goes first
    assert train(True, 5, save_total_limit=3) == [3, 4, 5]

    # A torn one of a later step must not take the place that rotation keeps for the last.
    shutil.rmtree("run")
    Path("run/checkpoint-9").mkdir(parents=True)
    best = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "load_best_model_at_end": True,
        "metric_for_best_model": "score",
    }
    trainer, seen = resuming.build(setup, base, save_steps=1, max_steps=4, save_total_limit=1, **best), []
    trainer.compute_metrics = lambda _: {"score": -trainer.state.global_step}
    trainer.add_callback(scripts.AtStep(4, lambda: seen.extend(steps_in("run"))))
    trainer.train()
    assert seen == [1, 3]


@pytest.mark.slow
@pytest.mark.stacks("4.39", "4.57")
def test_rotation_counts_only_whole_checkpoints_and_a_torn_one_is_replaced(lab):
    lab.run(rotate, SINGLE)


def on_own_disk(setup, base, resume=None):
    hfsavefix.apply()
    os.makedirs(f"node{dist.get_rank()}", exist_ok=True)
    os.chdir(f"node{dist.get_rank()}")
    resume = transformers.trainer_utils.get_last_checkpoint("run") if resume == "last" else resume
    trainer = resuming.build(setup, base, save_on_each_node=True, save_steps=1, max_steps=3)
    return first_step(trainer, resume), scripts.losses(trainer)


@pytest.mark.slow
@pytest.mark.stacks("4.39")
def test_ranks_on_separate_disks_choose_the_same_checkpoint(lab):
    setup = Setup("ddp", ranks_per_node=1)
    _, losses = lab.run(on_own_disk, setup).results[0]
    assert [resumability.of(lab.folder / f"node{node}/run").step for node in (0, 1)] == [3, 3]
    (lab.folder / "node1/run/checkpoint-3/optimizer.pt").unlink()
    assert all("is missing optimizer.pt" in log for log in lab.start(on_own_disk, setup, resume=True).logs)
    for resume, step, damage in (
        ("last", 2, ["1/run/checkpoint-3"]),
        (True, 1, ["1/run/checkpoint-3", "0/run/checkpoint-2"]),
    ):
        for folder in damage:
            cut_short(lab.folder / f"node{folder}/scheduler.pt")
        assert lab.run(on_own_disk, setup, resume=resume).results == [[step, losses]] * 2


def on_rank_0_alone(setup, base):
    if dist.get_rank() == 0:
        hfsavefix.apply()
    trainer = resuming.build(setup, base, max_steps=2)
    trainer.train()
    if dist.get_rank() == 0:
        trainer.state.global_step = 3
        trainer._save_checkpoint(trainer.model, trial={})  # with a trial, upstream's has no collective
    dist.barrier()


@pytest.mark.slow
def test_rank_0_may_have_hfsavefix_or_write_a_checkpoint_alone(lab):
    lab.run(on_rank_0_alone, DDP)
    judgement = resumability.of(lab.folder / "run")
    assert judgement.step == 3 and list(judgement.remarks.values()) == ["is missing rng_state_1.pth"]


def fail_on_rank_1(setup, base):
    class Failing(transformers.Trainer):
        def _save_rng_state(self, folder):
            if self.args.process_index == 1 and self.state.global_step == 4:
                raise OSError("no room")
            super()._save_rng_state(folder)

    hfsavefix.apply()
    with pytest.raises(OSError if dist.get_rank() else hfsavefix.SaveError, match="no room"):
        resuming.build(setup, base, trainer_class=Failing, save_total_limit=1).train()


@pytest.mark.slow
def test_a_failure_on_one_rank_raises_on_all_and_costs_no_checkpoint(lab):
    lab.run(fail_on_rank_1, DDP)
    assert steps_in(lab.folder / "run") == [2, 4] and resumability.of(lab.folder / "run").step == 2


def terminated(setup, base, fixed, signalled_at, resume=None, **settings):
    if fixed:
        hfsavefix.apply()
    trainer = resuming.build(setup, base, enable_jit_checkpoint=True, **{"save_strategy": "no", **settings})
    (manager,) = (c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
    manager.kill_wait = 0

    def terminate():
        os.kill(os.getpid(), signal.SIGTERM)
        while not manager.is_checkpoint_requested:
            time.sleep(0.001)

    trainer.add_callback(scripts.AtStep(signalled_at[dist.get_rank()], terminate))
    trainer.train(resume)
    return trainer.state.global_step, scripts.losses(trainer)


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"), reason="needs transformers 5"
)
def test_ranks_agree_on_one_step_after_sigterm(lab):
    stock = lab.start(terminated, DDP, fixed=False, signalled_at=[None, 1], output_dir="stock", timeout=6)
    assert stock.codes != [0, 0] and not list(lab.folder.glob(f"stock/*/{STATE}"))

    setup = Setup("fsdp2")
    _, losses = lab.run(terminated, setup, fixed=False, signalled_at=[None, None]).results[0]
    first = lab.run(terminated, setup, fixed=True, signalled_at=[None, 1], save_strategy="epoch")
    assert [step for step, _ in first.results] == [2, 2]
    # Not written again for the end of the epoch, after the step's loss was logged.
    assert len(read_json(lab.folder / "run/checkpoint-2" / STATE)["log_history"]) == 1
    later = lab.run(terminated, setup, fixed=True, signalled_at=[3, 4], resume=True)
    assert [(step, since[-2:]) for step, since in later.results] == [(4, losses[2:4])] * 2
    assert steps_in(lab.folder / "run") == [2, 4] and resumability.of(lab.folder / "run").remarks == {}


def push(setup, base):
    class Late(transformers.Trainer):
        def _save_rng_state(self, folder):
            time.sleep(self.args.process_index)
            super()._save_rng_state(folder)

    hfsavefix.apply()
    to_hub = {"push_to_hub": True, "hub_model_id": "user/model", "hub_strategy": "checkpoint"}
    resuming.build(setup, base, trainer_class=Late, max_steps=2, **to_hub).train()


@pytest.mark.slow
@pytest.mark.xdist_group("push")
def test_a_push_waits_for_every_rank(hub, workspace, tmp_path):  # noqa: F811
    server, launcher = hub
    Lab(launcher, workspace, tmp_path).run(push, DDP)
    assert "last-checkpoint/rng_state_1.pth" in server.commits[-1]
    assert f"last-checkpoint/{MARKER}" not in server.commits[-1]


def on_stock(setup, base):
    resuming.build(setup, base, max_steps=2).train()


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.slow
@pytest.mark.parametrize("setup", [DDP, Setup("fsdp1"), Setup("zero3")], ids=lambda setup: setup.backend)
def test_each_file_that_a_stock_checkpoint_lacks_is_noticed(lab, setup):
    lab.run(on_stock, setup)
    checkpoint = lab.folder / "run/checkpoint-2"
    assert resumability.of(checkpoint) == resumability.of(lab.folder / "run") == (True, checkpoint, 2, {})
    assert resumability.of(lab.base(setup)) is None
    needless = ("config.json", "generation_config.json", "training_args.bin")
    for path in [
        path for path in checkpoint.rglob("*") if path.is_file() and path.name not in needless and path.suffix != ".py"
    ]:
        content = path.read_bytes()
        for damage in (Path.unlink,) if path.name in ("latest", ".metadata") else (Path.unlink, cut_short):
            damage(path)
            judgement, is_gone = resumability.of(checkpoint), damage is Path.unlink
            is_unused = path.name == "scheduler.pt" and setup.backend == "zero3" and is_gone
            assert bool(judgement.remarks) != is_unused, (path, damage)
            assert judgement.resumable == (is_unused or (is_gone and "rng" in path.name)), (path, damage)
            path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp2", "zero3"])
@pytest.mark.long(cases=["fsdp2", "zero3"])  # test_random_histories.py and test_mirror.py kill these at random too
def test_a_run_that_is_killed_at_random_moments_ends_with_the_right_weights(lab, monkeypatch, backend):
    if Setup(backend).unavailable() or TRANSFORMERS < (4, 45):
        pytest.skip(
            Setup(backend).unavailable() or "several ranks of accelerate 0.28 do not resume a later epoch exactly"
        )
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import crashes

    counts = crashes.crash(lab.launcher, lab.workspace, Setup(backend), fixed=True, kills=3, seed=1, aim=True)
    assert counts["kills"] == 3 and {name for name in counts if "runs" in name} == {"right runs"}
