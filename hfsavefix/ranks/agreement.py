"""What the ranks of one save can ask of each other. This base class is a save that involves no other process."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from hfsavefix.errors import SaveError, describe

REPORT_AFTER_SECONDS = 30.0
SAVE = "save"
T = TypeVar("T")
_saving: list[int] = []  # by rank, since on TPU v2 and v3 two ranks are threads of one process
_given_up: dict[int, str] = {}
_meetings: collections.Counter[int] = collections.Counter()


class AgreedError(SaveError):
    """Every rank knows of this failure, and raises it too."""


class RanksMissingError(SaveError):
    """Some ranks never came, or have left, so no collective may follow."""


def did_not_join(who: str, timeout: float, call: str) -> str:
    return (
        f"{who} did not join within {timeout:g} s. "
        f"The model is sharded, so every rank must call {call}: remove any `if rank == 0` around it"
    )


@contextlib.contextmanager
def calling(rank: int, folder: Path) -> Iterator[None]:
    """If this rank leaves before the ranks have met, the others may still wait. Its next save will tell them."""
    meetings = _meetings[rank]
    try:
        yield
    except BaseException:
        if rank not in _saving and _meetings[rank] == meetings:
            _given_up[rank] = str(folder)
        raise


class Ranks:
    has_process_group = False  # so tensors can travel through torch.distributed

    def __init__(self, rank: int = 0, size: int = 1, timeout: float = 0) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.writers: list[int] = []
        self.folder, self.call = "", "save_model()"
        self.given_up: str | None = None  # the folder of a save that this rank left before the others had joined it

    @property
    def writes(self) -> bool:
        return self.rank in self.writers

    @contextlib.contextmanager
    def attempt(self, folder: Path) -> Iterator[bool]:
        """Surrounds a whole save. Yields whether this rank is in the middle of another, as in a signal handler."""
        is_nested = self.rank in _saving
        self.folder, self.given_up = str(folder), _given_up.get(self.rank)
        with calling(self.rank, folder):
            _saving.append(self.rank)
            try:
                yield is_nested
            finally:
                _saving.remove(self.rank)

    @contextlib.contextmanager
    def together(self, channel: str = SAVE) -> Iterator[None]:
        """Wait for all ranks to enter, and leave on all or raise on all. Only ranks on one `channel` meet."""
        self._roll_call(channel)
        _meetings[self.rank] += 1
        _given_up.pop(self.rank, None)
        with self._sharing_errors():
            yield
            self.exchange("done")

    @contextlib.contextmanager
    def bracket(self, context: contextlib.AbstractContextManager) -> Iterator[None]:
        """Enter and leave `context`, which may hold collectives, on all ranks or on none."""
        entered = contextlib.ExitStack()
        try:
            with self._sharing_errors():
                self.collectively("open", lambda: entered.enter_context(context))
                yield
                self.exchange("close")
        finally:
            self._run(entered.close)

    def exchange(self, phase: str, value: T | None = None) -> dict[int, T]:
        """Wait for all ranks. Returns the JSON values that are not None, by rank, or raises if a rank has failed."""
        return {} if value is None else {self.rank: value}

    def collectively(self, phase: str, action: Callable[[], T]) -> T:
        """Run collectives, on all ranks or on none. So no rank sits in one while another fails or waits for a disk."""

        def run() -> T:
            self.exchange(phase)
            return action()

        return self._run(run)

    @contextlib.contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except (AgreedError, RanksMissingError):
            raise
        except Exception as error:
            raise self._fail((f"rank {self.rank}: " if self.size > 1 else "") + describe(error)[:2000]) from error
        except BaseException:
            self._abandon()
            raise

    def _error_of(self, verdict: dict[str, Any]) -> SaveError:
        return AgreedError(verdict["error"]) if "error" in verdict else RanksMissingError(verdict["absent"])

    @property
    def _interrupted(self) -> dict[str, Any]:
        return {"absent": f"rank {self.rank} was interrupted"}

    def _roll_call(self, channel: str) -> None:
        """Raise `RanksMissingError` unless all ranks come within the timeout."""

    def _fail(self, message: str) -> SaveError:
        """Tell the others. Returns the failure that all ranks raise."""
        return AgreedError(message)

    def _abandon(self) -> None:
        """Tell the others that this rank will take no further part."""

    def _run(self, action: Callable[[], T]) -> T:
        return action()
