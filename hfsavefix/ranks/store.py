"""Agreement through a c10d store. Not through NCCL, whose watchdog would abort ranks that wait for a slow disk.

Each save has a random id, and its keys are named `ID/PHASE`. So nothing that an interrupted save or a dead worker has
left in the store can be taken for part of this one. A phase has one verdict, which the first rank to know it sets.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from hfsavefix.background import Worker
from hfsavefix.errors import SaveError, some
from hfsavefix.log import logger
from hfsavefix.ranks import agreement, transport
from hfsavefix.ranks.agreement import SAVE, AgreedError, Ranks, RanksMissingError

T = TypeVar("T")
LINGER_SECONDS = 10.0


def of_this_process(timeout: float) -> Ranks:
    store = of_process_group()
    if store is None or dist.get_world_size() == 1:
        return Ranks()
    return StoreRanks(store, dist.get_rank(), dist.get_world_size(), timeout, has_process_group=True)


def of_process_group() -> dist.Store | None:
    if not dist.is_available() or not dist.is_initialized():
        return None
    store = inner = dist.distributed_c10d._get_default_store()
    while hasattr(inner, "underlying_store"):
        inner = inner.underlying_store
    return None if type(inner).__name__ == "DummyStore" else store  # torch-xla's, under XLA_USE_DUMMY_STORE


def of_torchrun() -> dist.Store | None:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return _connect(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


@functools.cache
def _connect(host: str, port: int) -> dist.Store:
    return dist.TCPStore(host, port, timeout=datetime.timedelta(seconds=60), wait_for_workers=False)


class _OutdatedError(RanksMissingError):
    """The id is that of an earlier save. In the roll call, that only means trying the next."""


class StoreRanks(Ranks):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, has_process_group: bool) -> None:
        super().__init__(rank, size, timeout)
        self.store, self.has_process_group = store, has_process_group
        self._save = self._last_phase = ""
        self._started = 0.0
        self._worker: Worker | None = None

    @contextlib.contextmanager
    def together(self, channel: str = SAVE) -> Iterator[None]:
        # Collectives run in a thread: one that Ctrl-C cut short on one rank would pair with the next save's.
        with Worker() as self._worker:
            try:
                with super().together(channel):
                    yield
            except AgreedError:
                self._leave()
                raise
            except BaseException:
                self._leave(lingers=False)
                raise
            self._leave()

    def _run(self, action: Callable[[], T]) -> T:
        if not self.has_process_group or self._worker is None:  # XLA's device belongs to the calling thread
            return action()
        return self._worker.submit(transport.on_this_device(action)).result()

    def _roll_call(self, channel: str) -> None:
        self._started = time.monotonic()
        while True:
            try:
                self._join(f"hfsavefix/{channel}")
                moved_on = self.exchange("arrive", self.given_up if self.given_up != self.folder else None)
                late_for = [rank for rank, folder in moved_on.items() if folder == self.folder]
                if late_for:
                    self._end(self._outdated)
                    raise RanksMissingError(f"rank {some(late_for)} has given this save up, and begun another")
                self.exchange("confirm")  # an arrival may be that of a worker which has died since
                return
            except _OutdatedError:
                continue
            except BaseException:
                self._abandon()
                raise

    def _join(self, channel: str) -> None:
        """Take the current id, or replace it if that save has ended or this rank has been in it before."""
        current, last = f"{channel}/current", f"{channel}/last/{self.rank}"
        self._last_phase = ""
        while True:
            self._save = self._set_once(current, f"{channel}/{secrets.token_hex(8)}")
            if not self._peek(f"{self._save}/end") and self._peek(last) != self._save:
                return self.store.set(last, self._save)
            self._end(self._outdated)
            self.store.compare_set(current, self._save, f"{channel}/{secrets.token_hex(8)}")

    def exchange(self, phase: str, value: T | None = None) -> dict[int, T]:
        key = f"{self._save}/{phase}"
        self.append(f"{key}/arrived", json.dumps([self.rank, value]) + "\n")
        if self.store.add(f"{key}/count", 1) >= self.size:
            values = [item for item in sorted(self._arrived(key).items()) if item[1] is not None]
            self._set_once(key, json.dumps({"values": values}))
        verdict = json.loads(self._wait(key, self._started if phase == "arrive" else time.monotonic()))
        if "values" not in verdict:
            self._end(verdict)
            raise self._error_of(verdict)
        self._forget_last_phase()
        self._last_phase = key
        return dict(verdict["values"])

    def _wait(self, key: str, since: float) -> str:
        started, limits = time.monotonic(), sorted({min(agreement.REPORT_AFTER_SECONDS, self.timeout), self.timeout})
        while not (verdict := self._peek(key)):
            if end := self._peek(f"{self._save}/end"):
                return self._set_once(key, end)
            if limits and time.monotonic() - since > limits[0]:
                # Writers have answered the roll call, and may take as long as their disks do.
                missing = sorted(set(range(self.size)) - self._arrived(key).keys() - set(self.writers))
                if limits.pop(0) < self.timeout and missing:
                    logger.warning(f"rank {self.rank} is waiting for rank {some(missing, 16)} to call {self.call}")
                elif missing:
                    message = agreement.did_not_join(
                        f"rank {some(missing, 16)} of {self.size}", self.timeout, self.call
                    )
                    self._set_once(key, json.dumps({"absent": message, "missing": missing}))
            time.sleep(min(0.0002 + (time.monotonic() - started) / 10, 0.2))
        return verdict

    def _error_of(self, verdict: dict[str, Any]) -> SaveError:
        is_outdated = verdict.get("outdated") or self.rank in verdict.get("missing", ())
        return _OutdatedError(verdict["absent"]) if is_outdated else super()._error_of(verdict)

    @property
    def _outdated(self) -> dict[str, Any]:
        return {"absent": f"rank {self.rank} has begun another save", "outdated": True}

    def _fail(self, message: str) -> SaveError:
        return self._error_of(self._end({"error": message}))

    def _abandon(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store may be gone
            self._end(self._interrupted)

    def _end(self, verdict: dict[str, Any]) -> dict[str, Any]:
        """Settle every phase that is still open. Returns the first verdict that any rank gave."""
        return json.loads(self._set_once(f"{self._save}/end", json.dumps(verdict)))

    def _leave(self, lingers: bool = True) -> None:
        """Rank 0 may host the store and exit next, so it stays until the others have read the last verdict."""
        deadline, key = time.monotonic() + LINGER_SECONDS, f"{self._save}/left"
        with contextlib.suppress(RuntimeError):
            self.store.add(key, 1)
            while lingers and self.rank == 0 and self.store.add(key, 0) < self.size:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.001)

    def _forget_last_phase(self) -> None:
        if self.rank == 0 and self._last_phase:
            for suffix in ("", "/arrived", "/count"):
                self.store.delete_key(self._last_phase + suffix)

    def _arrived(self, key: str) -> dict[int, Any]:
        return dict(json.loads(line) for line in self._peek(f"{key}/arrived").splitlines())

    def append(self, key: str, text: str) -> None:
        self.store.append(key, text)  # type: ignore[attr-defined]

    def _set_once(self, key: str, value: str) -> str:
        return self.store.compare_set(key, "", value).decode()

    def _peek(self, key: str) -> str:
        """Empty if it is not set. `get` would wait for that, and torch 2.2 takes 0.2 s to send an empty value."""
        value = self.store.compare_set(key, "?", "?").decode()
        return "" if value == "?" else value
