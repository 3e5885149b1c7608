"""`hfsavefix run --auto-resume` stays as the program's parent. Linux only.

Launchers kill their ranks soon after SIGTERM, or die and leave them running. So the signal goes past the launcher, to
the processes that are in `train()`. The program gets it once they have stopped, or if there are none.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

import psutil

from hfsavefix.training import roll

_STOPS = {signal.SIGTERM, signal.SIGUSR1}
_PASSED_ON = {signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU}
_AWAITED = {*_STOPS, *_PASSED_ON, signal.SIGCHLD}
_GRACE_SECONDS = 5.0  # for what the program has left, before SIGTERM and after it
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _SI_KERNEL = 1, 36, 0x80


def is_needed() -> bool:
    """Returns False if this process is a launcher's rank, or if an outer `run` looks after it."""
    folder = os.path.basename(os.environ.get(roll.VARIABLE, ""))
    is_nested = any(folder.startswith(f"hfsavefix-{each.pid}-") for each in psutil.Process().parents())
    return "LOCAL_RANK" not in os.environ and not is_nested


def fork() -> None:
    """Returns in a child, which is to become the program. This process waits for it, and exits."""
    folder = Path(tempfile.mkdtemp(prefix=f"hfsavefix-{os.getpid()}-"))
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
        self._stop: int | None = None  # the signal
        self._told: set[int] = set()  # the training processes that have got it
        self._told_lived_at = 0.0
        self._has_told_the_program = False

    def wait(self) -> int:
        """Returns the status to exit with, or the negative number of the signal to die of."""
        self._serve_while(lambda: self._status is None)
        assert self._status is not None
        if self._program in roll.read(self._folder) or (self._status == 0 and not self._told):
            return self._status  # what it leaves running would stay without us too
        if self._stop:
            self._end_the_orphans()
        return self._clean_stop() or self._status

    def _serve_while(self, condition: Callable[[], object], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while condition() and time.monotonic() < deadline:
            if received := signal.sigtimedwait(_AWAITED, 0.2):
                self._pass_on(received)
            self._reap()
            self._tell_the_program()
        self._reap()

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        number, program = received.si_signo, [self._program] if self._status is None else []
        if number in _STOPS:
            training = self._training()
            self._stop, self._told, self._told_lived_at = number, self._told | training, time.monotonic()
            _send(number, training or program or _descendants())
        elif number in _PASSED_ON and not self._has_reached_the_program(received):
            _send(number, program or _descendants())
        elif number == signal.SIGHUP and os.getsid(0) == os.getpid():  # a hangup reaches only the session's leader
            _send(number, program)

    def _has_reached_the_program(self, received: signal.struct_siginfo) -> bool:
        """A terminal's signals go to the whole group, but a program such as `timeout` makes its own."""
        is_the_terminals = received.si_code == _SI_KERNEL and received.si_signo != signal.SIGALRM
        return is_the_terminals and (self._status is not None or os.getpgid(self._program) == os.getpgrp())

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._program:
                    self._status = os.waitstatus_to_exitcode(ended[1])

    def _tell_the_program(self) -> None:
        """Once training has stopped, signals a program that would go on, or start it again."""
        if not (self._stop and self._told) or self._status is not None or self._has_told_the_program:
            return
        if self._told & _descendants():
            self._told_lived_at = time.monotonic()
        # After a crash or the run's own end, the program first gets time to exit with its own status.
        has_outlived_them = time.monotonic() > self._told_lived_at + _GRACE_SECONDS
        if has_outlived_them or (self._clean_stop() and not self._training()):
            self._has_told_the_program = True
            _send(self._stop, [self._program])

    def _end_the_orphans(self) -> None:
        """Those that are training may take any time. One that ignores SIGTERM must not hold up a requeue."""
        self._serve_while(lambda: self._training() & self._told)
        self._serve_while(_descendants, _GRACE_SECONDS)
        _send(signal.SIGTERM, _descendants())
        self._serve_while(_descendants, _GRACE_SECONDS)
        self._serve_while(self._training)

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
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)  # which has no effect on a container's first process
    os._exit(status if status >= 0 else 128 - status)
