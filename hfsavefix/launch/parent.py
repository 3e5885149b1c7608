"""`hfsavefix run --auto-resume` stays as the program's parent. Linux only.

Launchers kill their ranks soon after SIGTERM, or die and leave them running. So the signal goes past the launcher, to
the processes that are in `train()`. The program gets it once they have stopped, or if there are none.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import psutil

from hfsavefix.training import roll

_STOPS = {signal.SIGTERM, signal.SIGUSR1}
_PASSED_ON = {signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR2}
_AWAITED = {*_STOPS, *_PASSED_ON, signal.SIGCHLD}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _SI_KERNEL = 1, 36, 0x80


def fork() -> None:
    """Returns in a child, which is to become the program. This process waits for it, and exits."""
    folder = Path(tempfile.mkdtemp(prefix="hfsavefix-"))
    os.environ[roll.VARIABLE] = str(folder)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # the ranks of a launcher that dies become our children
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    program = os.fork()
    if program == 0:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    status = _Parent(program, folder).wait()
    shutil.rmtree(folder, ignore_errors=True)
    _exit_with(status)


class _Parent:
    def __init__(self, program: int, folder: Path) -> None:
        self._program, self._folder = program, folder
        self._status: int | None = None  # the program's
        self._is_stopping = False
        self._stopping: set[int] = set()  # the training processes that have been told to stop
        self._terminated: set[int] = set()

    def wait(self) -> int:
        """Returns the status to exit with, or the negative number of the signal to die of."""
        while self._status is None or self._has_orphans():
            if received := signal.sigtimedwait(_AWAITED, 0.5):
                self._pass_on(received)
            self._reap()
            self._end_the_rest()
        self._reap()
        is_the_programs_own = self._program in roll.read(self._folder) or (self._status == 0 and not self._stopping)
        return self._status if is_the_programs_own else self._clean_stop() or self._status

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        number, program = received.si_signo, [self._program] if self._status is None else []
        if number in _STOPS:
            training = self._training()
            self._is_stopping, self._stopping = True, self._stopping | training
            _send(number, training or program or _descendants())
        elif number in _PASSED_ON and received.si_code != _SI_KERNEL:  # a terminal tells the whole group by itself
            _send(number, program or _descendants())
        elif number == signal.SIGHUP and os.getsid(0) == os.getpid():  # but of a hangup, only the session's leader
            _send(number, program)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._program:
                    self._status = os.waitstatus_to_exitcode(ended[1])

    def _end_the_rest(self) -> None:
        """Once training has stopped, ends a program that would go on or restart it, and then what that has left."""
        if not self._is_stopping or self._training():
            return
        if self._status is None:
            rest = {self._program} if self._stopping and self._clean_stop() else set()
        else:
            rest = _descendants() if self._has_orphans() else set()
        _send(signal.SIGTERM, rest - self._terminated)
        self._terminated |= rest

    def _has_orphans(self) -> bool:
        """A program that has ended by itself may leave processes behind, as it would without us."""
        was_stopped = self._is_stopping and (self._status != 0 or bool(self._stopping))
        return was_stopped and bool(_descendants())

    def _training(self) -> set[int]:
        return roll.read(self._folder).keys() & _descendants()

    def _clean_stop(self) -> int | None:
        """Returns 143 or 138 if every process that was training has stopped with a checkpoint."""
        statuses = list(roll.read(self._folder).values())
        return statuses[0] if statuses and None not in statuses else None


def _descendants() -> set[int]:
    living = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.add(process.pid)
    return living


def _send(number: int, processes: Iterable[int]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process, number)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def _exit_with(status: int) -> NoReturn:
    if status < 0:  # a shell ends its loop only if the command has died of Ctrl-C
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)  # which has no effect on a container's first process
    os._exit(status if status >= 0 else 128 - status)
