"""One session per stack. Arguments after `--` go to pytest."""

import os
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "tools"))
from stacks import FRAMEWORKS, STACKS, install_commands

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

PYTHON = "3.11"
TESTED = [name for name in STACKS if name != "newest"]
BETWEEN_OTHERS = ("xla-4.57", "neuron-0.0.22")  # run only when asked for
nox.options.sessions = ["lint", *(f"tests({name})" for name in TESTED if name not in BETWEEN_OTHERS), "package"]
FULLY_TESTED = "5.27"
# Longer variants of other tests. `nox -s "tests(5.27)" -- tests` runs them too.
LONG = (
    "reporters_config",
    "sigkills[100]",
    "combinations[250]",
    "(four_bit and ddp)",
    "(wandb_pattern and diffs and full)",  # it hangs on stock too, so both sit out their timeouts
    "(test_example.py and not fsdp)",
)
SCENARIOS = {"scenarios": "", "pins": "installed_stack"}
ON_XLA = dict.fromkeys(("scenarios", "patches", "diffs_do_no_harm", "recover", "save_pretrained"), "xla")
# On the other stacks, the tests whose result the stack can change: by file, words that a test's name must have.
SELECTED = {
    "4.39": {
        **SCENARIOS,
        "patches": "",
        "diffs_do_no_harm": "not renamed",
        "other_diffs": "",
        "matrix": "tied or lora-resized",
        "wrapped_models": "resume and (fsdp1 or not compile)",
        "direct_save": "not reporters_config",
        "working_programs": "adapter or (diffs and (bin_output or ignores))",
        "do_no_harm": "",
        "whole_programs": "drawn",
        "program_lives": "drawn",
        "unsharded": "not fsdp2 and not zero3",
        "invisible": "",
        "own_bugs": "not each_function",
        "other_libraries": "trl",
        "same_as_stock": "60",
        "interrupted_saves": "fsdp1-all",
        "writers": "(each_file and fsdp1) or gil",
        "checkpoints": "which or rotation or separate",
        "resume": "fsdp1",
        "position": "",
        "optimizer": "",
        "adapters": "",
        "folders_with_a_history": "not fsdp2 and not zero3",
        "loops": "single or names",
        "anywhere": "stock_loses or twice or round or flat or best",
        "global_batch": "",
        "auto_resume": "ddp or early or workers or named",
        "mirror": "folder and (empty_disk or slow_store)",
        "beside_stock": "",
        "proofs": "not three",
        "unfrozen": "single or fsdp1 or views or filtered",
        "absent": "",
        "merged_model": "",
        "save_pretrained": "merges_rightly",
        "merge": "equals_pefts",
        "recover": "run_folder",
    },
    "4.57": {
        "scenarios": "fsdp2 or resume or zero3",
        "pins": "installed_stack",
        "matrix": "llava",
        "resume": "fsdp2",
        "checkpoints": "rotation",
        "merge": "equals_pefts",
        "loader_agrees": "",
        "check_verdicts": "",
        "merged_model": "",
        "position": "",
        "anywhere": "every_pair and fsdp2",
        "global_batch": "users_batch",
    },
    "xla-4.39": {
        **ON_XLA,
        "xla": "resumed_run or every_step or tied or load_best or gradients",
        "xla_ranks": "missing",
    },
    "xla-4.57": {"scenarios": "xla", "xla": "gradients or resume_on_stock"},
    "xla-5.27": {**ON_XLA, "auto_resume": "xla", "xla": "", "xla_ranks": ""},
    **{
        name: {"neuron": "", "scenarios": "neuron", "patches": "neuron or only_those_that_it_needs"}
        for name in TESTED
        if "neuron" in name
    },
}


def install(session, stack):
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # every rank would compile torch anew
    for command in install_commands(
        STACKS[stack], session.bin + "/python", ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis")
    ):
        session.run_install(*command, external=True)


def pytest(session, *arguments):
    session.run("pytest", "-q", "-m", "", "-n", "2", "--dist", "loadgroup", *(session.posargs or arguments))


@nox.session(python=PYTHON)
def lint(session):
    session.install("ruff==0.17.8", "mypy", "import-linter")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache")
    session.install("-e", ".[transformers5.27]")  # for their types
    session.run("mypy")


@nox.session(python=PYTHON)
@nox.parametrize("stack", TESTED, ids=TESTED)
def tests(session, stack):
    install(session, stack)
    if stack == FULLY_TESTED:
        return pytest(session, "-k", f"not ({' or '.join(LONG)})")
    files = {f"test_{name}.py": words for name, words in SELECTED[stack].items()}
    wanted = " or ".join(f"({file} and ({words}))" if words else file for file, words in files.items())
    return pytest(session, *(str(next(Path("tests").rglob(file))) for file in files), "-k", wanted)


@nox.session(python=PYTHON)
@nox.parametrize("stack", TESTED, ids=TESTED)
def patches(session, stack):
    """Only the checks of the diffs themselves, which `tests` includes."""
    install(session, stack)
    session.run("pytest", "-q", "-m", "", "tests/upstream", *session.posargs)


@nox.session(python=PYTHON)
@nox.parametrize("framework", list(FRAMEWORKS), ids=list(FRAMEWORKS))
def frameworks(session, framework):
    """A framework on top of Trainer leaves the same files with and without `hfsavefix run`. Downloads a tokenizer."""
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    extra = ("pytest", "pytest-timeout", "--excludes", "tests/frameworks/excludes.txt")
    for command in install_commands(FRAMEWORKS[framework], session.bin + "/python", extra):
        session.run_install(*command, external=True)
    session.run("pytest", "-q", "--noconftest", "tests/frameworks/same_files.py", "-k", framework, *session.posargs)


@nox.session(python=PYTHON)
def package(session):
    """The wheel, outside the checkout, passes its own selftest."""
    dist = Path(session.create_tmp()).absolute()
    session.run("uv", "build", "-q", "--wheel", "--out-dir", str(dist), external=True)
    session.install(
        "--reinstall-package", "hfsavefix", f"{max(dist.glob('*.whl'), key=os.path.getmtime)}[transformers4.39]"
    )
    session.chdir(dist)
    session.run("hfsavefix", "selftest")


@nox.session(python=PYTHON)
def sweep(session):
    """Tries every fingerprint on a release that has it, then regenerates the pins and the support table."""
    session.install("pip")
    session.run("python", "tools/sweep.py", *session.posargs, success_codes=[0, 1])
    session.run("python", "tools/pins.py")


@nox.session(python=PYTHON, reuse_venv=False)
def newest(session):
    """The scenarios, and the newest series rebased, on whatever is newest today."""
    install(session, "newest")
    session.run("hfsavefix", "status")
    session.run("hfsavefix", "selftest")
    session.run("python", "tools/patches.py", "follow")
    session.run("pytest", "-q", "-m", "", "tests/upstream/test_patches.py")
