"""Runs examples/slurm.sh itself under a real Slurm of two nodes, on loopback: `nox -s slurm`.

It needs Debian's slurmctld, slurmd, slurm-client and munge. Each node has a disk of its own, and the mirror is MinIO.
"""

import contextlib
import getpass
import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import preemption, python_path, stores

from hfsavefix.selftest.launcher import NO_CLOUD
from hfsavefix.selftest.setups import Setup

pytestmark = pytest.mark.timeout(900)
HERE = Path(__file__).parent
SCRIPT = HERE.parents[1] / "examples/slurm.sh"
FOR_THE_RANKS = {
    **NO_CLOUD,
    "PYTHONPATH": python_path(),
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # torchrun's stores would listen on every interface
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def configuration(folder):
    host, user = socket.gethostname().partition(".")[0], getpass.getuser()
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthInfo": f"socket={folder}/munge,cred_expire=10",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder / "%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/linear",
        "MailProg": "/bin/true",
        "KillWait": 120,
    }
    nodes = [f"NodeName=node-{n} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()}" for n in range(2)]
    lines = [*(f"{name}={value}" for name, value in settings.items()), *nodes, "PartitionName=p Nodes=ALL Default=YES"]
    return "\n".join(lines) + "\n"


class Slurm:
    def __init__(self, folder):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"], "/usr/sbin"])
        self.env = {**os.environ, **FOR_THE_RANKS, "PATH": path, "SLURM_CONF": str(folder / "slurm.conf")}

    def call(self, *command, **settings):
        env = {**self.env, **settings.pop("env", {})}
        return subprocess.check_output(command, env=env, text=True, timeout=60, **settings).strip()

    def state_of(self, job):
        return dict(word.split("=", 1) for word in self.call("scontrol", "show", "job", job).split() if "=" in word)

    def wait_for_the_end(self, job):
        while (state := self.state_of(job))["JobState"] not in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"):
            if state["Reason"] == "BeginTime":  # the pause after a requeue
                self.call("scontrol", "update", f"job={job}", "StartTime=now")
            time.sleep(1)
        return state["JobState"], int(state["Restarts"])


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    cluster = Slurm(folder)
    (folder / "slurm.conf").write_text(configuration(folder))
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(secrets.token_bytes(1024))
    munge = ["munged", "-F", "-f", *(f"--{name}-file={folder / name}" for name in ("key", "pid", "seed"))]
    with contextlib.ExitStack() as daemons:

        def start(*command):
            daemons.callback(daemons.enter_context(subprocess.Popen(command, env=cluster.env)).terminate)

        start(*munge, f"--socket={folder}/munge")
        preemption.wait_for((folder / "munge").exists)
        start("slurmctld", "-D")
        for node in ("node-0", "node-1"):
            start("slurmd", "-D", "-N", node)
        preemption.wait_for(lambda: cluster.call("sinfo", "-h", "-t", "idle", "-o", "%D") == "2")
        yield cluster
        cluster.call("scancel", "--me", "--signal=KILL", "--full")


def submit(slurm, lab, store, backend, mishap, *options):
    on_loopback = ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={lab.folder}/rendezvous", "--local-addr=127.0.0.1"]
    program = [*on_loopback, str(HERE / "train.py"), backend, str(lab.base(Setup(backend))), mishap]
    on_this_machine = ["--gpus-per-node=0", "--cpus-per-task=1", "--output=job.log", *options]
    command = ["sbatch", "--parsable", *on_this_machine, SCRIPT, store.url, *program]
    return slurm.call(*command, cwd=lab.folder, env=store.env)


@pytest.mark.parametrize("backend", ["ddp", "fsdp2"])
@pytest.mark.parametrize(("mishap", "restarts"), [("time limit", 1), ("requeue", 1), ("kill", 0)])
def test_the_job_ends_with_the_unbroken_runs_model(slurm, lab, minio, backend, mishap, restarts):
    store = stores.Bucket(minio)
    job = submit(slurm, lab, store, backend, mishap, "--time=60")
    preemption.wait_for((lab.folder / "reached").exists, 300)
    if mishap == "requeue":
        slurm.call("scontrol", "requeue", job)
    elif mishap == "time limit":  # the script asks for its signal ten minutes before
        slurm.call("scontrol", "update", f"job={job}", "TimeLimit=10")
        preemption.wait_for((lab.folder / "signalled").exists, 120)
        slurm.call("scontrol", "update", f"job={job}", "TimeLimit=60")  # or the next start would be signalled at once
    assert slurm.wait_for_the_end(job) == ("COMPLETED", restarts), (lab.folder / "job.log").read_text()
    steps = [int(step) for step in (lab.folder / "steps").read_text().split()]
    assert mishap == "kill" or steps == list(range(1, preemption.STEPS + 1))
    assert steps.count(1) == 1
    preemption.assert_ends_right(lab, Setup(backend), store)


def test_a_crash_is_not_requeued(slurm, lab, minio):
    job = submit(slurm, lab, stores.Bucket(minio), "ddp", "crash")
    assert slurm.wait_for_the_end(job) == ("FAILED", 0)
    assert "the script has crashed" in (lab.folder / "job.log").read_text()
