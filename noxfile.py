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
# .ci/run installs the stacks that are tagged "later" while it tests the first.
FIRST = "5.27"
TAGGED = [nox.param(name, id=name, tags=[] if name in (FIRST, *BETWEEN_OTHERS) else ["later"]) for name in TESTED]


def install(session, stack):
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # every rank would compile torch anew
    for command in install_commands(
        STACKS[stack], session.bin + "/python", ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis")
    ):
        session.run_install(*command, external=True)


@nox.session(python=PYTHON)
def lint(session):
    session.install("ruff==0.17.8", "mypy", "import-linter")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache")
    session.install("-e", ".[transformers5.27]")  # for their types
    session.run("mypy")


@nox.session(python=PYTHON)
@nox.parametrize("stack", TAGGED)
def tests(session, stack):
    """The tests that the markers `stacks` and `long` give this stack. With `-- tests`, every test."""
    install(session, stack)
    session.run("pytest", "-q", "-m", "", "-n", "2", "--dist", "loadgroup", *(session.posargs or ["--stack", stack]))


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
def slurm(session):
    """examples/slurm.sh survives what a cluster does to it. Needs Slurm and munge to be installed."""
    install(session, "5.27")
    session.run("pytest", "-q", "tests/cluster/slurm_jobs.py", *session.posargs)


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
