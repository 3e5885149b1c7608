"""Tells a dead rank from one that waits for its disk.

While the ranks meet, a thread of each counts up in the store, and watches the count of the next rank. So the store's
load grows only with the number of ranks. Silence is measured in beats, so a job that was suspended accuses nobody.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

import safetensors
import torch.distributed as dist
from packaging.version import Version

from hfsavefix.background import Worker
from hfsavefix.log import logger
from hfsavefix.ranks import session

_BEATS_BEFORE_A_REPORT = 6
_terminations = 0


def note_a_termination() -> None:
    """Is called by a handler that lets the process outlive SIGTERM."""
    global _terminations
    _terminations += 1


def _a_write_may_silence() -> bool:
    """Before 0.8, safetensors holds the GIL while it writes a file. SIGTERM must not cut such a checkpoint short."""
    return Version(safetensors.__version__) < Version("0.8")


class Watch:
    def __init__(self, store: dist.Store, meeting: str, rank: int, size: int, call: str) -> None:
        self._store, self._meeting, self._rank, self._call = store, meeting, rank, call
        self._watched = (rank + 1) % size
        self._earlier_terminations = _terminations  # one of those may be why the ranks meet
        self._has_ended = threading.Event()

    @contextlib.contextmanager
    def running(self, timeout: float, give_up: Callable[[str], object]) -> Iterator[None]:
        """Calls `give_up` with a message after a silence of `timeout`, or after a reported one and a SIGTERM."""
        with Worker() as worker:
            worker.submit(self._keep, timeout, give_up)  # it ends quietly if the store is gone; the meeting raises
            try:
                yield
            finally:
                self._has_ended.set()

    def _keep(self, timeout: float, give_up: Callable[[str], object]) -> None:
        pause, last_count, missed = session.REPORT_AFTER_SECONDS / _BEATS_BEFORE_A_REPORT, 0, 0
        while not self._has_ended.wait(pause):
            self._add(f"alive/{self._rank}", 1)
            is_impatient = _terminations > self._earlier_terminations and not _a_write_may_silence()
            is_terminated = self._add("terminated", int(is_impatient)) > 0
            count = self._add(f"alive/{self._watched}", 0)
            last_count, missed = count, missed + 1 if count == last_count else 0
            silence = f"rank {self._watched} has shown no sign of life for {missed * pause:g} s in {self._call}"
            if missed == _BEATS_BEFORE_A_REPORT:
                logger.warning(silence)
            if missed >= _BEATS_BEFORE_A_REPORT and (is_terminated or missed * pause >= timeout):
                give_up(f"{silence}. See its log or its host, and start the job again")
                return

    def _add(self, key: str, amount: int) -> int:
        return self._store.add(f"{self._meeting}/{key}", amount)
