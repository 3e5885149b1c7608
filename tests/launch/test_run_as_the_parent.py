"""`hfsavefix run --auto-resume` gets a signal to the training processes past any launcher, and leaves no orphan."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import termios

import psutil
import pytest
from support import SINGLE, preemption

import hfsavefix
from hfsavefix.selftest import models
from hfsavefix.selftest.launcher import NO_CLOUD

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, run is replaced")]
ENVIRONMENT = {
    **NO_CLOUD,
    "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_OFFLINE": "1",
    "USE_TORCH_XLA": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # it would listen on every interface
}
# The sixth second of a step is past accelerate's patience.
TRAINING = """
import os, pathlib, sys, time
import torch.distributed as dist
from hfsavefix.selftest import scripts, setups, training

rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if size > 1:
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=size)
trainer = training.build(setups.Setup("ddp" if size > 1 else "single", size), sys.argv[-1], max_steps=4)
pid = pathlib.Path(f"pid-{rank}")
trainer.add_callback(scripts.AtStep(2, lambda: (pid.write_text(str(os.getpid())), time.sleep(6))))
trainer.train()
"""
FILE_RENDEZVOUS = "--rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint rendezvous --local-addr 127.0.0.1"
LAUNCHERS = {
    "torchrun": (f"torchrun --nproc-per-node 2 --max-restarts 3 {FILE_RENDEZVOUS} train.py", 2, signal.SIGUSR1),
    "accelerate": ("accelerate launch --num_processes 1 --cpu train.py", 1, signal.SIGTERM),
    "deepspeed": ("deepspeed --num_gpus 2 --master_addr 127.0.0.1 train.py", 2, signal.SIGTERM),
}


@contextlib.contextmanager
def started(folder, *command, **options):
    run, env = [sys.executable, "-m", "hfsavefix", "run", "--auto-resume", *command], {**os.environ, **ENVIRONMENT}
    with subprocess.Popen(run, cwd=folder, env=env, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()


def pid_in(file):
    preemption.wait_for(lambda: file.exists() and file.read_text(), 240)
    return int(file.read_text())


@pytest.mark.parametrize(
    "name", ["torchrun", *(pytest.param(name, marks=pytest.mark.long) for name in ("accelerate", "deepspeed"))]
)
def test_a_signal_gives_a_checkpoint_and_its_own_status(lab, name):
    command, ranks, number = LAUNCHERS[name]
    (lab.folder / "train.py").write_text(TRAINING)
    with started(lab.folder, *command.split(), str(lab.base(SINGLE))) as process:
        pids = [pid_in(lab.folder / f"pid-{rank}") for rank in range(ranks)]
        process.send_signal(number)
        assert process.wait(120) == 128 + number
        assert not any(map(psutil.pid_exists, pids))
    assert [path.name for path in lab.folder.glob(f"run/*/{preemption.RECORD}")] == [preemption.RECORD]


# Stands in for train(), which takes seconds to import.
RANK = """
import os, pathlib, signal, sys, time
from hfsavefix.training import roll

def stop(number, _):
    time.sleep(0.7)
    if sys.argv[1] == "stops":
        roll.note_a_stop(128 + number)
    sys.exit(128 + number if sys.argv[1] == "stops" else 1)

if sys.argv[1] != "loads":
    signal.signal(signal.SIGTERM, stop)
    roll.enter()
pathlib.Path("pid").write_text(str(os.getpid()))
time.sleep(60)
"""
SCRIPTS = {
    "fails": "{rank} || exit 7",
    "goes on": "{rank}; sleep 60; echo",
    "has lost a rank": "python -c 'from hfsavefix.training import roll; roll.enter()'; {rank} || exit 7",
    "is another run": "python -m hfsavefix run --auto-resume {rank} || exit 7",
}


@pytest.mark.parametrize(
    ("rank", "launcher", "to_all", "status"),
    [
        ("stops", "fails", False, 143),
        ("stops", "goes on", False, 143),
        ("stops", "fails", True, 143),
        ("stops", "has lost a rank", True, 143),
        ("stops", "is another run", False, 143),
        ("crashes", "fails", False, 7),
        ("crashes", "goes on", False, -signal.SIGTERM),
        ("loads", "fails", False, -signal.SIGTERM),
    ],
)
def test_only_a_clean_stop_has_our_status_and_nothing_is_left(tmp_path, rank, launcher, to_all, status):
    (tmp_path / "rank.py").write_text(RANK)
    with started(tmp_path, "sh", "-c", SCRIPTS[launcher].format(rank=f"python rank.py {rank}")) as process:
        pid_in(tmp_path / "pid")
        (os.killpg if to_all else os.kill)(process.pid, signal.SIGTERM)
        assert process.wait(20) == status
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_other_signals_end_the_program_as_without_us(tmp_path, number):
    (tmp_path / "rank.py").write_text(RANK)
    with started(tmp_path, "rank.py", "stops") as process:
        rank = psutil.Process(pid_in(tmp_path / "pid"))
        process.send_signal(number)
        assert process.wait(20) == -number
        preemption.wait_for(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE, 10)


# Ends half a second after the first signal, with 40 and the number of signals as its status.
LISTENER = """
import os, pathlib, signal, sys, time
got = []
signal.signal(int(sys.argv[1]), lambda *_: got.append(1))
if sys.argv[2] == "own group":
    os.setpgid(0, 0)
pathlib.Path("pid").write_text(str(os.getpid()))
while not got:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(40 + len(got))
"""


@pytest.mark.parametrize("group", ["our group", "own group"])
def test_ctrl_c_at_a_terminal_reaches_the_program_once(tmp_path, group):
    (tmp_path / "listener.py").write_text(LISTENER)
    keyboard, terminal = os.openpty()
    at_the_terminal = {"stdin": terminal, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    with started(tmp_path, "listener.py", str(signal.SIGINT.value), group, **at_the_terminal) as process:
        pid_in(tmp_path / "pid")
        os.write(keyboard, b"\x03")
        assert process.wait(20) == 41
    os.close(keyboard)
    os.close(terminal)


def test_a_schedulers_warning_of_the_cpu_limit_is_passed_on(tmp_path):
    (tmp_path / "listener.py").write_text(LISTENER)
    with started(tmp_path, "listener.py", str(signal.SIGXCPU.value), "our group") as process:
        pid_in(tmp_path / "pid")
        process.send_signal(signal.SIGXCPU)
        assert process.wait(20) == 41


@pytest.mark.parametrize("status", [0, 3])
def test_a_program_that_ends_by_itself_keeps_its_status_and_its_daemon(tmp_path, status):
    with started(tmp_path, "sh", "-c", f"sleep 60 & echo $! > pid; exit {status}") as process:
        assert process.wait(20) == status
    daemon = psutil.Process(pid_in(tmp_path / "pid"))
    assert daemon.status() != psutil.STATUS_ZOMBIE
    daemon.kill()


def test_helpers_may_finish_and_one_that_ignores_sigterm_is_not_waited_for(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    helpers = "(trap '' TERM; exec sleep 60) >/dev/null & echo $! > stubborn; exec > >(cat; sleep 1; touch finished)"
    with started(tmp_path, "bash", "-c", f"{helpers}; python rank.py stops; exit 7") as process:
        pid_in(tmp_path / "pid")
        process.terminate()
        assert process.wait(30) == 143
    os.kill(pid_in(tmp_path / "stubborn"), signal.SIGKILL)
    assert (tmp_path / "finished").exists()


def test_a_launchers_rank_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    with started(tmp_path, "sh", "-c", "echo $$ > pid") as process:
        assert (process.wait(20), pid_in(tmp_path / "pid")) == (0, process.pid)


@pytest.mark.long
def test_trl_sft_in_one_process(lab):
    pytest.importorskip("trl")
    models.create("llama").save_pretrained(lab.folder / "base")
    models.tokenizer().save_pretrained(lab.folder / "base")
    (lab.folder / "data").mkdir()
    (lab.folder / "data/train.jsonl").write_text('{"text": "w3 w4 w5"}\n' * 8)
    command = "trl sft --model_name_or_path base --dataset_name data --output_dir run --use_cpu true --bf16 false"
    with started(lab.folder, *command.split(), "--max_steps", "100000", "--save_steps", "50") as process:
        preemption.wait_for(lambda: (lab.folder / "run/checkpoint-50" / preemption.RECORD).exists(), 240)
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(120) == 143
        assert not any(member.is_running() for member in family)
    assert hfsavefix.check(lab.folder / "run").resumable
