"""`hfsavefix run`: starts a program that the user cannot edit."""

from __future__ import annotations

import json
import os
import runpy
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def is_script(program: str) -> bool:
    """Python's, as opposed to a shell script, a binary, or a name to look for on PATH."""
    if not os.path.isfile(program) or program.endswith(".py") or not os.access(program, os.X_OK):
        return os.path.isfile(program)
    with open(program, "rb") as file:
        first_line = file.readline(200)
    return b"python" in first_line if first_line.startswith(b"#!") else b"\0" not in first_line


def reach_children(options: Mapping[str, object]) -> None:
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder and folder != STARTUP]
    os.environ.update(PYTHONPATH=os.pathsep.join([STARTUP, *others]), HFSAVEFIX_OPTIONS=json.dumps(options))


def run_script(script: str, arguments: Sequence[str]) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    runpy.run_path(script, run_name="__main__")


def become(command: Sequence[str]) -> NoReturn:
    """The program takes this process's place, so it gets the signals and gives the exit status."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))
