"""`hfsavefix run`: the fixes reach a program that is not edited, and every Python that it starts."""

import json
import os
import shutil
import signal
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import tensors

import hfsavefix
from hfsavefix.selftest import models
from hfsavefix.selftest.launcher import NO_CLOUD
from hfsavefix.selftest.setups import Setup, version

RUN = [sys.executable, "-m", "hfsavefix", "run"]
REPORT = """
import json, os, subprocess, sys
registry = sys.modules.get("hfsavefix.shim.registry")
found = registry and [registry.options.dtype, registry.options.writers, registry.verdict("load-best")]
print(json.dumps([found, os.environ.get("CHAINED"), sys.argv[1:]]), flush=True)
if "child" not in sys.argv:
    subprocess.run([sys.executable, __file__, "child"])
sys.exit(7)
"""


def run(folder, *arguments, **env):
    path = os.pathsep.join(filter(None, [env.pop("PYTHONPATH", None), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, **NO_CLOUD, "PYTHONPATH": path, **env}
    return subprocess.run([*RUN, *arguments], cwd=folder, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("program", [["-m", "package.report"], [sys.executable, "package/report.py"], ["./launch"]])
def test_options_reach_the_program_and_its_children(tmp_path, program):
    for name, text in {
        "package/report.py": REPORT,
        "site/sitecustomize.py": "import os; os.environ['CHAINED'] = str(os.getpid())",
        "launch": f'#!/bin/sh\nexec "{sys.executable}" package/report.py "$@"',
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "launch").chmod(0o755)
    options = ["--dtype", "bfloat16", "--writers", "3", "--skip", "load-best"]
    done = run(tmp_path, *options, *program, "-m", "--dtype", "a b; $c", PYTHONPATH=str(tmp_path / "site"))
    parent, child = map(json.loads, done.stdout.splitlines())
    assert parent[0] == child[0] == ["bfloat16", 3, None] and parent[2] == ["-m", "--dtype", "a b; $c"]
    assert parent[1] and child[1] not in (None, parent[1])  # each ran the user's own sitecustomize
    assert (done.returncode, done.stderr) == (7, "")


def test_another_interpreter_is_unharmed(tmp_path):
    venv.create(tmp_path / "other")
    code = "import sys; print('hfsavefix' in sys.modules, [p for p in sys.path if 'startup' in p])"
    command = f'PYTHONPATH="${{PYTHONPATH%%:*}}" other/bin/python -c "{code}"'
    done = run(tmp_path, "sh", "-c", command)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False []\n", "")


def test_signals_reach_the_program():
    code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(42)); print(flush=True); time.sleep(60)"
    for number, status in ((signal.SIGTERM, 42), (signal.SIGKILL, -9)):
        with subprocess.Popen([*RUN, sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.send_signal(number)
            assert process.wait(60) == status


def test_a_command_that_is_not_there_is_named(tmp_path):
    done = run(tmp_path, "no-such-command")
    assert done.returncode == 2 and "no-such-command" in done.stderr


ON_CPU = """
import os, sys
if any(argument.endswith("sft.py") for argument in sys.orig_argv[:3]):
    from pathlib import Path
    from hfsavefix.selftest import harness, setups
    harness.start(setups.Setup("fsdp2"), int(os.environ["TEST_RANK"]), Path.cwd(), False)
"""


@pytest.mark.slow
@pytest.mark.skipif(version("trl") < (1,), reason="needs TRL 1")
def test_trls_command_line_under_fsdp(lab):
    """One command for each rank, as on two nodes: torchrun's own store would listen on every interface."""
    base = shutil.copytree(lab.base(Setup("fsdp2")), lab.folder / "base")
    models.tokenizer().save_pretrained(base)
    fsdp = {
        "version": 2,
        "state_dict_type": "SHARDED_STATE_DICT",
        "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"],
    }
    files = {
        "data/train.jsonl": '{"text": "w3 w4 w5 w6"}\n' * 8,
        "site/sitecustomize.py": ON_CPU,
        "fsdp.json": json.dumps(fsdp),
    }
    for name, text in files.items():
        (lab.folder / name).parent.mkdir(exist_ok=True)
        (lab.folder / name).write_text(text)
    command = """trl sft --model_name_or_path base --dataset_name data --output_dir saved --max_steps 2
        --learning_rate 0.1 --fsdp full_shard --fsdp_config fsdp.json --use_cpu --bf16 false
        --gradient_checkpointing false --save_strategy no --report_to none --loss_type nll"""
    env = {"PYTHONPATH": str(lab.folder / "site"), "HF_HOME": str(lab.folder / "home"), "HF_HUB_OFFLINE": "1"}
    env.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with ThreadPoolExecutor() as pool:
        runs = list(
            pool.map(lambda rank: run(lab.folder, "--writers", "2", *command.split(), TEST_RANK=rank, **env), "01")
        )
    assert [done.returncode for done in runs] == [0, 0], runs[0].stderr[-3000:] + runs[1].stderr[-3000:]
    assert len(list(lab.folder.glob("saved/*.safetensors"))) == 2  # only a sharded model has two writers
    saved, before = tensors(lab.folder / "saved"), tensors(base)
    assert saved.keys() == before.keys() and hfsavefix.check(lab.folder / "saved", deep=True).ok
    assert all(0 < (saved[name] - before[name]).abs().max() < 0.5 for name in saved)
