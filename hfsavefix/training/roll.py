"""Tells `hfsavefix run --auto-resume` which processes are training, and how they have stopped.

Each has a file named for its id, in a folder that `run` has made. It is empty until the process stops cleanly.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

VARIABLE = "HFSAVEFIX_ROLL"


def enter() -> None:
    """Also strikes off the processes that have ended, as before a launcher's restart."""
    with contextlib.suppress(KeyError, OSError):
        for process in read(_own_file().parent):
            if not Path("/proc", str(process)).exists():
                _own_file().with_name(str(process)).unlink(missing_ok=True)
    _write("")


def note_a_stop(status: int) -> None:
    _write(str(status))


def leave() -> None:
    with contextlib.suppress(KeyError, OSError):
        _own_file().unlink()


def read(folder: Path) -> dict[int, int | None]:
    """Returns the exit status by process id, or None for a process that has not stopped cleanly."""
    statuses: dict[int, int | None] = {}
    for file in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            text = file.read_text()
            statuses[int(file.name)] = int(text) if text else None
    return statuses


def _write(text: str) -> None:
    with contextlib.suppress(KeyError, OSError):  # there is no `run`, or it is on another host
        _own_file().write_text(text)


def _own_file() -> Path:
    return Path(os.environ[VARIABLE], str(os.getpid()))
