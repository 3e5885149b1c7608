"""One session per stack. Arguments after `--` go to pytest."""

import os
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "tools"))
from stacks import STACKS, install_commands

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "tests", "package"]

PYTHON = "3.11"
TESTED = [name for name in STACKS if name != "newest"]
SCENARIOS = ["tests/test_scenarios.py", "tests/test_patches.py"]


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
    if stack.startswith("xla"):
        ranks = [] if stack == "xla-4.57" else ["tests/test_xla_ranks.py"]  # 5.27 has the same torch-xla
        pytest(session, "tests/test_xla.py", *ranks, "tests/test_recover.py", *SCENARIOS, "-k", "xla")
    elif stack.startswith("neuron"):
        pytest(session, "tests/test_neuron.py", *SCENARIOS, "-k", "neuron or applies_alone")
    elif stack == "4.57":  # these take minutes, and run on the stacks either side of it
        pytest(session, "-m", "not hub", "-k", "not reporters_config")
    else:
        pytest(session)


@nox.session(python=PYTHON)
@nox.parametrize("stack", TESTED, ids=TESTED)
def patches(session, stack):
    """Only the check of the diffs, which `tests` includes."""
    install(session, stack)
    session.run("pytest", "-q", "-m", "", "tests/test_patches.py", *session.posargs)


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
    session.run("pytest", "-q", "-m", "", "tests/test_patches.py")
