"""The `hfsavefix` logger follows the application's log level, and leaves its progress bar in one piece."""

import os
import subprocess
import sys

import pytest

BOTH = ["hfsavefix: saved", "hfsavefix: warning: careful"]
WARNING = BOTH[1:]
OURS = "logging.getLogger('hfsavefix')"
IMPORT = "from hfsavefix.log import logger"
LOG = "logger.debug('detail'); logger.info('saved'); logger.warning('careful')"


def stderr_of(*lines, **env):
    env = {**os.environ, "TRANSFORMERS_VERBOSITY": "", **env}
    command = [sys.executable, "-c", "\n".join(["import logging, sys", *lines])]
    done = subprocess.run(command, env=env, capture_output=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, b""), done.stderr
    return done.stderr.decode()


@pytest.mark.parametrize("is_imported_first", [True, False])
@pytest.mark.parametrize(
    ("setting", "shown"),
    [
        ("", BOTH),
        ("logging.basicConfig()", ["WARNING:hfsavefix:careful"]),
        ("logging.basicConfig(level='INFO')", ["INFO:hfsavefix:saved", "WARNING:hfsavefix:careful"]),
        ("logging.basicConfig(level='ERROR')", []),
        ("logging.root.setLevel('ERROR')", []),
        ("logging.disable(logging.INFO)", WARNING),
        (f"{OURS}.setLevel('WARNING')", WARNING),
        (f"{OURS}.setLevel('INFO'); logging.getLogger('transformers').setLevel('ERROR')", BOTH),
        (f"{OURS}.setLevel('INFO'); logging.basicConfig(level='ERROR', format='%(message)s')", ["saved", "careful"]),
        (f"{OURS}.addHandler(logging.StreamHandler())", ["careful"]),
    ],
)
def test_the_applications_level_holds(setting, shown, is_imported_first):
    lines = [IMPORT, setting] if is_imported_first else [setting, IMPORT]
    assert stderr_of(*lines, LOG).splitlines() == shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "variable", "shown"),
    [("", "", BOTH), ("set_verbosity_error()", "", WARNING), ("", "warning", WARNING), ("", "info", BOTH)],
)
def test_transformers_verbosity_can_hide_the_line_of_a_save_but_no_warning(setting, variable, shown):
    lines = [IMPORT, "from transformers.utils.logging import set_verbosity_error", setting, LOG]
    printed = stderr_of(*lines, TRANSFORMERS_VERBOSITY=variable)
    assert [line for line in printed.splitlines() if "hfsavefix" in line] == shown


def test_a_progress_bar_is_not_torn():
    printed = stderr_of(IMPORT, "from tqdm.auto import tqdm", "bar = tqdm(total=2, bar_format='{n} of 2')", LOG)
    on_screen = [line.rpartition("\r")[2] for line in printed.split("\n")]
    assert on_screen[:3] == [*BOTH, "0 of 2"]


def test_logging_imports_nothing_and_leaves_the_start_method_open():
    unloaded = "assert not {'tqdm', 'torch', 'transformers'} & set(sys.modules)"
    lines = [IMPORT, LOG, unloaded, "import multiprocessing, tqdm", LOG, "multiprocessing.set_start_method('spawn')"]
    assert stderr_of(*lines).splitlines() == BOTH * 2
