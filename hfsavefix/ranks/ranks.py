"""How the ranks of one save agree. Every step is an exchange, and any exchange can carry an error."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.log import logger

REPORT_AFTER_SECONDS = 30.0
_CLOSED = "closed"


class AgreedError(SaveError):
    """Every rank knows of this failure, and raises it too."""


class RanksMissingError(SaveError):
    """Some ranks never came, so no collective may follow."""


def did_not_join(missing: set[int], size: int, timeout: float) -> RanksMissingError:
    return RanksMissingError(
        f"rank {some(missing, 16)} of {size} did not join within {timeout:g} s. "
        "The model is sharded, so every rank must call save_model(): remove any `if rank == 0` around it"
    )


def report_waiting(rank: int, missing: set[int]) -> None:
    logger.warning(f"rank {rank} is waiting for rank {some(missing, 16)} to call save_model()")


def default_store() -> Any:
    """The process group's store, if there is one."""
    import torch.distributed as dist

    if not dist.is_available() or not dist.is_initialized():
        return None
    store = inner = dist.distributed_c10d._get_default_store()
    while hasattr(inner, "underlying_store"):
        inner = inner.underlying_store
    return None if type(inner).__name__ == "DummyStore" else store  # torch-xla's, under XLA_USE_DUMMY_STORE


def sign_in(store: Any, rank: int | None, name: str = "active") -> set[int]:
    """Add `rank` to a list in the store, and return the list."""
    key = f"hfsavefix/{name}"
    listed = {int(entry) for entry in store.compare_set(key, "", " ").split()}  # get() would wait for the key
    if rank is None or rank in listed:
        return listed
    store.append(key, f"{rank} ")
    return {int(entry) for entry in store.get(key).split()}


class Ranks:
    """A save that involves no other process. Subclasses supply `_all_to_all`."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.writers: list[int] = []

    @property
    def writes(self) -> bool:
        return self.rank in self.writers

    def _all_to_all(self, message: Any) -> dict[int, Any]:
        return {self.rank: message}

    def exchange(self, value: Any = None) -> dict[int, Any]:
        """Wait for all ranks. Returns the values that are not None, by rank, or raises if a rank has failed."""
        return self._values(self._all_to_all(None if value is None else {"value": value}))

    def roll_call(self) -> bool:
        """Wait for all ranks, outside any collective, and raise if some do not come. False if that cannot be done."""
        self.exchange()
        return True

    def from_first_writer(self, value: Any) -> Any:
        return self.exchange(value if self.rank == self.writers[0] else None).get(self.writers[0])

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block on all ranks or raise on all. Inside, an exchange must precede each collective."""
        try:
            yield
        except (AgreedError, RanksMissingError):
            raise
        except Exception as error:
            self._values(self._all_to_all({"error": describe(error)[:2000]}), error)
        self.exchange()

    def _values(self, messages: dict[int, Any], cause: Exception | None = None) -> dict[int, Any]:
        sent = {rank: message for rank, message in sorted(messages.items()) if message}
        for rank, message in sent.items():
            if "error" in message:
                raise AgreedError((f"rank {rank}: " if self.size > 1 else "") + message["error"]) from cause
        return {rank: message["value"] for rank, message in sent.items()}


class StoreRanks(Ranks):
    """Agrees through the c10d store: NCCL's watchdog would abort ranks that wait for a slow disk.

    Each exchange is one key, to which every rank appends a line. A rank that gives up appends a closing line, so the
    order of the lines settles for everybody whether a late rank was in time.
    """

    def __init__(self, timeout: float, channel: str = "save", member: tuple[Any, int, int] | None = None) -> None:
        """`member` is a store, a rank and the number of ranks. By default, the process group's."""
        import torch.distributed as dist

        store, rank, size = member or (default_store(), dist.get_rank(), dist.get_world_size())
        super().__init__(rank, size)
        self.store = dist.PrefixStore(f"hfsavefix/{channel}", store)
        self.timeout = timeout
        self.finished_key: str | None = None

    def _all_to_all(self, message: Any) -> dict[int, Any]:
        while True:
            key = str(self.store.add(f"exchanges/{self.rank}", 1))
            self.store.append(key, json.dumps([self.rank, message]) + "\n")
            arrived = self._wait(key)
            if self.rank in arrived:  # otherwise the others had given this one up: meet them at the next
                break
        if len(arrived) < self.size:
            raise did_not_join(self._missing(arrived), self.size, self.timeout)
        if self.rank == 0 and self.finished_key:
            self.store.delete_key(self.finished_key)
        self.finished_key = key
        return arrived

    def _wait(self, key: str) -> dict[int, Any]:
        started, reported = time.monotonic(), False
        while True:
            arrived: dict[int, Any] = {}
            for line in self.store.get(key).decode().splitlines():
                if line == _CLOSED:
                    return arrived
                rank, message = json.loads(line)
                arrived[rank] = message
                if len(arrived) == self.size:
                    return arrived
            waited = time.monotonic() - started
            # Once writers are elected they have answered the roll call, and may take as long as their disks do.
            overdue = self._missing(arrived) - set(self.writers)
            if overdue and waited > self.timeout:
                self.store.append(key, _CLOSED + "\n")
            elif overdue and waited > REPORT_AFTER_SECONDS and not reported:
                reported = True
                report_waiting(self.rank, overdue)
            time.sleep(min(0.0002 + waited / 10, 0.2))

    def _missing(self, arrived: dict[int, Any]) -> set[int]:
        return set(range(self.size)) - arrived.keys()
