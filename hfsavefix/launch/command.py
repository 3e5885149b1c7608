"""`hfsavefix run`: starts a program that the user cannot edit.

The program replaces this process, so it runs as it would without us. `startup/sitecustomize.py` applies the fixes.
With `--auto-resume` it replaces a child: see `parent.py`.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
# Slurm signals the launcher too. Without these torchrun kills its workers 30 s after SIGTERM, and dies of SIGUSR1.
_FOR_TORCHRUN = {
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3600",
    "PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
}


def command_for(program: str) -> list[str]:
    """Returns the command that starts a Python script, folder or zip app, another script, or an executable."""
    if not os.path.isfile(program):
        if shutil.which(program):  # before a folder, since a project's package is often named as its command is
            return [program]
        if program != "-" and not os.path.exists(program):
            raise ValueError(f"there is no script or command {program}")
    elif not program.endswith((".py", ".pyc", ".pyz", ".zip")):
        with open(program, "rb") as file:
            first_line = os.fsdecode(file.readline(4096))
        if first_line.startswith("#!"):
            if not re.search(r"python[\w.]*\s", first_line):
                command = [*first_line[2:].strip().split(maxsplit=1), program]  # split as Linux does
                if not shutil.which(command[0]):
                    raise ValueError(f"there is no {command[0]}, which the first line of {program} asks for")
                return command
        elif program.endswith((".sh", ".bash")):
            return [shutil.which("bash") or "sh", program]
        elif "\0" in first_line and os.access(program, os.X_OK):
            return [os.path.join(os.curdir, program)]
    return [*python(), program]


def python() -> list[str]:
    """Returns this interpreter, with the flags that it was given."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError(
            "the fixes cannot reach a Python started with -I, -E or -S, which loads no sitecustomize from PYTHONPATH. "
            "Drop the flag, or call hfsavefix.apply() in the script."
        )
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # That is what multiprocessing passes on. It omits -u, -i and most of -X.
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")
    if sys.flags.interactive:
        flags.append("-i")
    flags += [f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()]
    return [sys.executable, *flags]


def become(command: Sequence[str], options: Mapping[str, object]) -> NoReturn:
    """Replaces this process with the command. Every Python in it calls `apply(**options)` as it starts."""
    path = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=path, HFSAVEFIX_OPTIONS=json.dumps(options))
    if options.get("auto_resume"):
        os.environ.update({**_FOR_TORCHRUN, **os.environ})
        if sys.platform == "linux":
            from hfsavefix.launch import parent

            if parent.is_needed():
                parent.fork()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))
