"""Defines how the ranks of one save talk to each other. The base class is a rank that saves alone."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from hfsavefix import bugs
from hfsavefix.errors import SaveError, describe

REPORT_AFTER_SECONDS = 30.0
T = TypeVar("T")
Answer = TypeVar("Answer")
Verdict = dict[str, Any]  # how a step has ended: with an "answer", an "error", or because a rank is "absent"
# By rank, since on TPU v2 and v3 two ranks are threads of one process.
_saving: list[int] = []
_given_up: dict[int, str] = {}
meetings: collections.Counter[int] = collections.Counter()


class AgreedError(SaveError):
    """Every rank knows of this failure, and raises it too."""

    is_relayed = True


class RanksMissingError(SaveError):
    """Some ranks never came, or have left, so no collective may follow."""


def did_not_join(who: str, timeout: float, call: str) -> str:
    return (
        f"{who} did not join within {timeout:g} s. Every rank must call {call}: remove any `if rank == 0` around "
        "it, and call hfsavefix.apply() on all of them"
    )


def require_one_call(callers: dict[str, int]) -> None:
    """Raises unless all ranks have called the same function. `callers` has one rank for each function."""
    if len(callers) > 1:
        calls = " and ".join(f"rank {rank} has called {call}" for call, rank in callers.items())
        raise RanksMissingError(f"{calls}. Every rank must call each: remove any `if rank == 0` around them")


@contextlib.contextmanager
def calling(rank: int, folder: Path) -> Iterator[None]:
    """Notes an exception that ends a save before the ranks have met. This rank's next arrival tells the others."""
    before = meetings[rank]
    try:
        yield
    except BaseException:
        if rank not in _saving and meetings[rank] == before:
            _given_up[rank] = str(folder)
        raise


class Session:
    has_process_group = False  # so tensors can travel through torch.distributed

    def __init__(self, rank: int = 0, size: int = 1, timeout: float = 0) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout

    @contextlib.contextmanager
    def saving(self, folder: Path) -> Iterator[bool]:
        """Surrounds a whole save. Yields whether this rank is in the middle of another, as in a signal handler."""
        is_nested = self.rank in _saving
        with calling(self.rank, folder):
            _saving.append(self.rank)
            try:
                yield is_nested
            finally:
                _saving.remove(self.rank)

    @contextlib.contextmanager
    def meeting(self, call: str, folder: Path) -> Iterator[None]:
        """Waits up to `timeout` for all ranks to arrive with the same `call`. They then return or raise together.

        After the arrival, a rank may take any time as long as it lives.
        """
        self._arrive(call, str(folder), _given_up.get(self.rank))
        if self.size > 1:
            meetings[self.rank] += 1
            _given_up.pop(self.rank, None)
        with self._sharing_errors():
            yield
            self.wait("done")

    def step(self, name: str, value: T | None, decide: Callable[[dict[int, T]], Answer], on: int = 0) -> Answer:
        """All ranks offer a value or None, rank `on` decides, and all get its answer. Both travel as JSON."""
        return decide({} if value is None else {self.rank: value})

    def tell(self, name: str, value: T, source: int) -> T:
        """Returns the value that rank `source` has passed."""
        return self.step(name, None, lambda _: value, source)

    def wait(self, name: str) -> None:
        """Waits for all ranks, and raises if one has failed."""

    def collectively(self, name: str, action: Callable[[], T]) -> T:
        """Runs collectives on all ranks or on none, so no rank sits in one while another fails or waits for a disk."""

        def run() -> T:
            self.wait(name)
            return action()

        return self._run(run)

    @contextlib.contextmanager
    def bracket(self, context: contextlib.AbstractContextManager) -> Iterator[None]:
        """Enters and leaves `context`, which may hold collectives, on all ranks or on none."""
        entered = contextlib.ExitStack()
        try:
            with self._sharing_errors():
                self.collectively("open", lambda: entered.enter_context(context))
                yield
                self.wait("close")
        finally:
            self._run(entered.close)

    def announce_gathered(self, has_tensors: bool, listens: bool) -> bool | None:
        """Says whether rank 0 `has_tensors`, without blocking it. A rank that `listens` gets that, or None."""
        return None

    def mark_active(self) -> None:
        """Says that hfsavefix is active on this rank. Waits for nobody."""

    def inactive_ranks(self) -> set[int]:
        """Returns the ranks that have not called `mark_active`. It is empty if none has, or if there is no store."""
        return set()

    @contextlib.contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except (AgreedError, RanksMissingError):
            raise
        except Exception as error:
            if self.size == 1 and bugs.is_theirs(error):
                raise
            raise self._fail((f"rank {self.rank}: " if self.size > 1 else "") + describe(error)[:2000]) from error
        except BaseException:
            self._abandon()
            raise

    def _error_of(self, verdict: Verdict) -> SaveError:
        return AgreedError(verdict["error"]) if "error" in verdict else RanksMissingError(verdict["absent"])

    @property
    def _interrupted(self) -> Verdict:
        return {"absent": f"rank {self.rank} was interrupted"}

    def _arrive(self, call: str, folder: str, given_up: str | None) -> None:
        """Returns once all ranks are here. `given_up` is the folder of a save that this rank left before they met."""

    def _fail(self, message: str) -> SaveError:
        """Tells the others. Returns the failure that all ranks raise."""
        return AgreedError(message)

    def _abandon(self) -> None:
        """Tells the others that this rank takes no further part."""

    def _run(self, action: Callable[[], T]) -> T:
        return action()
