"""SIGTERM and SIGUSR1, under `auto_resume` and under transformers' `enable_jit_checkpoint` (see `shim/jit.py`).

A handler only takes a note. Between two steps the ranks find out in `agreed` whether any has one, so all of them
checkpoint the same step.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from transformers import Trainer

from hfsavefix.log import logger
from hfsavefix.ranks import liveness
from hfsavefix.ranks.voting import count_votes
from hfsavefix.training import roll

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_exits: list[Terminated] = []


class Terminated(SystemExit):
    """Every rank raises it, once the run has a checkpoint of its last step."""


def exit_for(number: int) -> Terminated:
    _exits.append(Terminated(128 + number))
    roll.note_a_stop(128 + number)
    return _exits[-1]


def require_running() -> None:
    """Raises again after a stop. A `finally`, or a bare `except`, must not save a half-trained model as final."""
    if _exits:
        raise _exits[-1]


def agreed(received: int | None, trainer: Trainer) -> int | None:
    """Collective. Returns the signal that some rank has received, if any has."""
    if not count_votes(received is not None, trainer):
        return None
    return signal.SIGTERM if count_votes(received == signal.SIGTERM, trainer) else signal.SIGUSR1


class Handlers:
    """Those of `auto_resume`. They pass each signal on to the handler that was there."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._theirs: dict[int, Any] = {}
        self._process, self._is_passing_on = os.getpid(), False

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        """Installs them. After `Terminated` they stay, or a second signal would cut the mirror's copy short."""
        if threading.current_thread() is not threading.main_thread():
            logger.warning("train() does not run in the main thread, so a signal will not write a checkpoint")
        else:
            self.take_over()
            roll.enter()
        try:
            yield
        finally:
            if not _exits:
                roll.leave()
                self.remove()

    def remove(self) -> None:
        for number, theirs in self._theirs.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, theirs or signal.SIG_DFL)

    def take_over(self) -> None:
        """Puts them in front of any handler that a callback has installed since."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in SIGNALS:
            if signal.getsignal(number) != self._note:
                self._theirs[number] = signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        theirs = self._theirs.get(number)
        if os.getpid() != self._process:  # a forked child, which its parent must be able to end
            signal.signal(number, theirs or signal.SIG_DFL)
            return signal.raise_signal(number)
        self.received = self.received or number
        if number == signal.SIGTERM:
            liveness.note_a_termination()
        if callable(theirs) and not self._is_passing_on:  # it may call us in turn
            self._is_passing_on = True
            try:
                with contextlib.suppress(SystemExit):  # the exit comes after the checkpoint
                    theirs(number, frame)
            finally:
                self._is_passing_on = False
        return None

    @property
    def has_told_the_script(self) -> bool:
        """Returns whether the script has a handler, through which a signal may be why it stops."""
        return any(map(callable, self._theirs.values()))


def shield_a_worker() -> None:
    """Makes a DataLoader's worker ignore torchrun's and Slurm's signals, since its death would fail the step."""
    if not hasattr(signal, "sigwaitinfo"):  # macOS
        return
    parent = os.getppid()

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo(SIGNALS).si_pid != parent:
            pass
        os._exit(0)  # as torch's own handler does

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=obey_only_the_parent, daemon=True).start()
