"""`hfsavefix run`: the fixes reach a program that is not edited, and every Python that it starts."""

import json
import os
import py_compile
import shutil
import signal
import subprocess
import sys
import venv
import zipapp
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import tensors

import hfsavefix
from hfsavefix.selftest import models
from hfsavefix.selftest.launcher import NO_CLOUD
from hfsavefix.selftest.setups import Setup, version

pytestmark = pytest.mark.slow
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


def call(folder, command, stdin="", **env):
    path = os.pathsep.join(filter(None, [env.pop("PYTHONPATH", None), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, **NO_CLOUD, "PYTHONPATH": path, "PYTHONUNBUFFERED": "", "LC_ALL": "C.UTF-8", **env}
    return subprocess.run(command, cwd=folder, env=env, input=stdin, capture_output=True, text=True, timeout=300)


def run(folder, *arguments, **env):
    return call(folder, [*RUN, *arguments], **env)


def outcome(done):
    return done.returncode, done.stdout, done.stderr


def without_our_line(done):
    first, _, rest = done.stderr.partition("\n")
    assert first.startswith(f"hfsavefix: {hfsavefix.__version__} is active in "), done.stderr
    return done.returncode, done.stdout, rest


def as_on_python(folder, *arguments, flags=(), **options):
    """Runs the program with and without us, and returns the exit status, stdout and stderr that both must give."""
    stock = outcome(call(folder, [sys.executable, *flags, *arguments], **options))
    assert without_our_line(call(folder, [sys.executable, *flags, *RUN[1:], *arguments], **options)) == stock
    return stock


SURROUNDINGS = """
import os, signal, sys
os.chdir("/")
print(sys.argv, sys.path, __file__, __name__, __package__, __spec__ and __spec__.name, sorted(globals()))
print(sys.flags, sys.warnoptions, sys._xoptions, sys.stdout.write_through, signal.getsignal(signal.SIGPIPE))
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "app").mkdir()
    for name in ("app/train.py", "app/__main__.py", "app/no_suffix"):
        (tmp_path / name).write_text(SURROUNDINGS)
    (tmp_path / "app/executable").write_text(f"#!/usr/bin/env python3{SURROUNDINGS}")
    (tmp_path / "app/executable").chmod(0o755)
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")
    py_compile.compile(tmp_path / "app/train.py", tmp_path / "train.pyc")
    (tmp_path / "link.py").symlink_to("app/train.py")
    return tmp_path


@pytest.mark.parametrize(
    "program",
    ["app/train.py", "link.py", "train.pyc", "app/no_suffix", "app/executable", "app", "app.pyz", "-m app.train", "-"],
)
def test_a_program_sees_what_it_sees_on_python(project, program):
    status, printed, _ = as_on_python(project, *program.split(), "x", stdin=SURROUNDINGS)
    assert status == 0 and "__main__" in printed


@pytest.mark.parametrize(
    "arguments",
    [["--"], ["--", "a", "--", "-b"], ["--s", "--ver", "--max=1", "--strict"], ["-h", "--version", "-m", "", "run"]],
    ids=" ".join,
)
def test_the_arguments_are_the_programs(project, arguments):
    assert as_on_python(project, "app/train.py", *arguments)[1].startswith(str(["app/train.py", *arguments]))


@pytest.mark.parametrize("flags", ["-u", "-OO -B -s -bb", "-W error -X dev -X int_max_str_digits=999 -X ours"])
@pytest.mark.parametrize("program", ["app/train.py", "-m app"])
def test_the_interpreters_flags_are_kept(project, flags, program):
    assert as_on_python(project, *program.split(), flags=flags.split())[0] == 0


def test_an_empty_entry_of_pythonpath_still_means_the_current_folder(project):
    assert repr(str(project)) in as_on_python(project, "app/train.py", PYTHONPATH=os.pathsep)[1]


@pytest.mark.parametrize(
    ("code", "status"),
    [("1 / 0", 1), ("def", 1), ("exit('why')", 1), ("exit(7)", 7), ("raise KeyboardInterrupt", -signal.SIGINT)],
)
def test_a_script_fails_as_it_does_on_python(tmp_path, code, status):
    (tmp_path / "train.py").write_text(code)
    assert as_on_python(tmp_path, "train.py")[0] == status


PICKLES = """
import atexit, multiprocessing, pickle

class State:
    pass

if __name__ == "__main__":
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(State())))))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(type(pool.apply(State)))
"""


def test_a_scripts_classes_can_be_pickled_in_a_spawned_process_and_at_exit(tmp_path):
    (tmp_path / "train.py").write_text(PICKLES)
    assert as_on_python(tmp_path, "train.py") == (0, "<class '__main__.State'>\n" * 2, "")


@pytest.mark.parametrize("option", ["--local_rank=1", "--local-rank=1"])
def test_a_launchers_local_rank_goes_where_the_launcher_would_put_it(project, option):
    launch = [sys.executable, "-u", "-m", "hfsavefix", option, "run"]
    stock = call(project, [sys.executable, "-u", "app/train.py", option, "--", "x"])
    assert without_our_line(call(project, [*launch, "app/train.py", "--", "x"])) == outcome(stock)
    assert call(project, [*launch, "echo", "sft"]).stdout == f"sft {option}\n"


@pytest.mark.parametrize("flag", ["-I", "-E"])
def test_a_python_that_the_fixes_cannot_reach_is_refused(project, flag):
    """The flag also hides a checkout that is on PYTHONPATH."""
    root = os.path.dirname(os.path.dirname(hfsavefix.__file__))
    code = f"import sys; sys.path.insert(0, {root!r}); import hfsavefix.cli; sys.exit(hfsavefix.cli.entry_point())"
    done = call(project, [sys.executable, flag, "-c", code, "run", "app/train.py"])
    assert (done.returncode, done.stdout) == (2, "") and flag in done.stderr and "active" not in done.stderr


@pytest.mark.parametrize("mode", [0o644, 0o755], ids=oct)
@pytest.mark.parametrize("first_line", ["", "#!/bin/sh", "#!/usr/bin/env bash"])
def test_a_shell_script_runs_in_a_shell(tmp_path, mode, first_line):
    (tmp_path / "report.py").write_text(REPORT)
    (tmp_path / "train.sh").write_text(f'{first_line}\n"{sys.executable}" report.py "$0" "$@"')
    (tmp_path / "train.sh").chmod(mode)
    status, printed, errors = without_our_line(run(tmp_path, "--skip", "load-best", "--", "train.sh", "--", "child"))
    found, _, arguments = json.loads(printed)
    assert (status, errors, found, arguments) == (7, "", [None, None, None], ["train.sh", "--", "child"])


def test_a_command_is_preferred_to_a_folder_and_a_file_to_a_command(tmp_path):
    (tmp_path / "echo").mkdir()
    assert run(tmp_path, "echo", "command").stdout == "command\n"
    shutil.copy(shutil.which("echo"), tmp_path / "false")
    assert run(tmp_path, "false").returncode == 0


@pytest.mark.parametrize(
    "program", [["package/report.py"], ["-m", "package.report"], [sys.executable, "package/report.py"], ["./launch"]]
)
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
    assert without_our_line(done) == (7, done.stdout, "")


def test_another_interpreter_is_unharmed(tmp_path):
    venv.create(tmp_path / "other")
    code = "import sys; print('hfsavefix' in sys.modules, [p for p in sys.path if 'startup' in p])"
    command = f'PYTHONPATH="${{PYTHONPATH%%:*}}" other/bin/python -c "{code}"'
    done = run(tmp_path, "sh", "-c", command)
    assert without_our_line(done) == (0, "False []\n", "")


def test_signals_reach_the_program():
    code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(42)); print(flush=True); time.sleep(60)"
    for number, status in ((signal.SIGTERM, 42), (signal.SIGKILL, -9)):
        with subprocess.Popen([*RUN, sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.send_signal(number)
            assert process.wait(60) == status


@pytest.mark.parametrize(
    ("arguments", "mentions"),
    [(["no-such-command"], "no-such-command"), (["train.sh"], "no-such-shell"), ([], "script")],
)
def test_what_is_not_there_is_named(tmp_path, arguments, mentions):
    (tmp_path / "train.sh").write_text("#!/no-such-shell")
    done = run(tmp_path, *arguments)
    assert done.returncode == 2 and mentions in done.stderr and "Traceback" not in done.stderr


def test_unknown_code_is_warned_of_once_or_refused(tmp_path):
    (tmp_path / "site/transformers").mkdir(parents=True)
    (tmp_path / "site/transformers/__init__.py").touch()
    (tmp_path / "site/transformers/trainer.py").write_text("class Trainer:\n    def save_model(self): ...\n")
    (tmp_path / "train.py").write_text("print('ran')")
    status, printed, errors = without_our_line(run(tmp_path, "train.py", PYTHONPATH=str(tmp_path / "site")))
    assert (status, printed, errors.count("hfsavefix: warning: unknown code")) == (0, "ran\n", 1)
    done = run(tmp_path, "--strict", "train.py", PYTHONPATH=str(tmp_path / "site"))
    assert (done.returncode, done.stdout) == (1, "") and done.stderr.startswith("hfsavefix: unknown code")


ON_CPU = """
import os, sys
if any(argument.endswith("sft.py") for argument in sys.orig_argv[:3]):
    from pathlib import Path
    from hfsavefix.selftest import harness, setups
    harness.start(setups.Setup("fsdp2"), int(os.environ["TEST_RANK"]), Path.cwd(), False)
"""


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
