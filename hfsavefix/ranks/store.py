"""A session through a c10d store. Not through NCCL, whose watchdog would abort ranks that wait for a slow disk.

Each meeting has a random id, and its keys are named `ID/STEP`. So nothing that an interrupted save or a dead worker
has left in the store can be taken for part of this one. A step has one verdict; the first to be set holds.

`compare_set` would be the natural call, but torch 2.2's allocates without the GIL, and so can crash (pytorch#128212).
"""

from __future__ import annotations

import collections
import contextlib
import json
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from hfsavefix.background import Worker
from hfsavefix.errors import SaveError, some
from hfsavefix.log import logger
from hfsavefix.ranks import liveness, session, transport
from hfsavefix.ranks.session import RanksMissingError, Session, Verdict

T = TypeVar("T")
Answer = TypeVar("Answer")
LINGER_SECONDS = 10.0
_ACTIVE = "hfsavefix/active"
_announcements: collections.Counter[tuple[int, str]] = collections.Counter()


class _OutdatedError(RanksMissingError):
    """The id is that of an earlier meeting. On arrival, that only means trying the next."""


class StoreSession(Session):
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, has_process_group: bool, channel: str = "main"
    ) -> None:
        """A meeting that is held inside another needs a `channel` of its own."""
        super().__init__(rank, size, timeout)
        self.store, self.has_process_group, self._channel = store, has_process_group, f"hfsavefix/{channel}"
        self._id = self._last_step = ""
        self._arriving: tuple[str, float] | None = None  # the call, and since when
        self._worker: Worker | None = None

    @contextlib.contextmanager
    def meeting(self, call: str, folder: Path) -> Iterator[None]:
        # Collectives run in a thread: one that Ctrl-C cut short on one rank would pair with the next save's.
        with Worker() as self._worker:
            try:
                with contextlib.ExitStack() as until_the_end, super().meeting(call, folder):
                    watch = liveness.Watch(self.store, self._id, self.rank, self.size, call)
                    until_the_end.enter_context(watch.running(self.timeout, lambda why: self._end({"absent": why})))
                    yield
            except BaseException as error:
                self._leave(lingers=isinstance(error, SaveError) and not self._arriving)
                raise
            self._leave()

    def _run(self, action: Callable[[], T]) -> T:
        if not self.has_process_group or self._worker is None:  # XLA's device belongs to the calling thread
            return action()
        return self._worker.submit(transport.on_this_device(action)).result()

    def _arrive(self, call: str, folder: str, given_up: str | None) -> None:
        self._arriving = call, time.monotonic()
        while self._arriving:
            try:
                self._join()
                callers, abandoned = self.step("arrive", [call, folder, given_up], _compare_arrivals)
                if abandoned:
                    self._end(self._outdated)
                if folder in abandoned:
                    raise RanksMissingError(f"rank {abandoned[folder]} has abandoned this save and begun another")
                self._arriving = call, time.monotonic()
                self.wait("confirm")  # an arrival may be that of a worker which has died since
                self._arriving = None
            except _OutdatedError:
                continue
            except BaseException:
                self._abandon()
                raise
        session.require_one_call(callers)

    def _join(self) -> None:
        """Takes the current id, or the next if that meeting has ended or this rank has been in it before."""
        current, last = f"{self._channel}/current", f"{self._channel}/last/{self.rank}"
        self._last_step = ""
        self._id = self._peek(current) or self._successor_of(self._channel)
        while self._peek(f"{self._id}/end") or self._peek(last) == self._id:
            self._end(self._outdated)
            self._id = self._successor_of(self._id)
        self._set(current, self._id)  # a late rank may set an earlier one, which only lengthens the walk
        self._set(last, self._id)

    def _successor_of(self, earlier: str) -> str:
        return self._set_once(f"{earlier}/next", f"{self._channel}/{secrets.token_hex(8)}")

    def step(self, name: str, value: T | None, decide: Callable[[dict[int, T]], Answer], on: int = 0) -> Answer:
        key = f"{self._id}/{name}"
        self._offer(key, value)
        if self.rank == on:
            self._poll(key, lambda: self.store.add(f"{key}/count", 0) >= self.size)
            if not self._peek(key):
                values = {rank: offer for rank, offer in sorted(self._offers(key).items()) if offer is not None}
                self._set_once(key, json.dumps({"answer": decide(values)}))
        return self._answer(key)

    def wait(self, name: str) -> None:
        key = f"{self._id}/{name}"
        if self._offer(key, None) >= self.size:
            self._set_once(key, json.dumps({"answer": None}))
        self._answer(key)

    def _offer(self, key: str, value: object) -> int:
        """Returns how many ranks have reached this step."""
        if value is not None or self._arriving:
            self._append(f"{key}/offers", json.dumps([self.rank, value]) + "\n")
        return self.store.add(f"{key}/count", 1)

    def _offers(self, key: str) -> dict[int, Any]:
        return dict(json.loads(line) for line in self._lines(f"{key}/offers").splitlines())

    def _answer(self, key: str) -> Any:
        verdict = json.loads(self._poll(key))
        if "answer" not in verdict:
            self._end(verdict)
            raise self._error_of(verdict)
        if self.rank == 0 and self._last_step:  # every rank has read it by now
            for suffix in ("/set", "", "/offers/set", "/offers", "/count"):
                self.store.delete_key(self._last_step + suffix)
        self._last_step = key
        return verdict["answer"]

    def _poll(self, key: str, is_ready: Callable[[], bool] = lambda: False) -> str:
        """Returns the step's verdict, or "" once `is_ready()`. `store.wait` would hold off signal handlers."""
        started, has_warned = time.monotonic(), False
        while not (verdict := self._peek(key)) and not is_ready():
            if end := self._peek(f"{self._id}/end"):
                return self._set_once(key, end)
            if self._arriving:
                has_warned = self._watch_the_deadline(key, *self._arriving, has_warned)
            time.sleep(min(0.0002 + (time.monotonic() - started) / 10, 0.2))
        return verdict

    def _watch_the_deadline(self, key: str, call: str, since: float, has_warned: bool) -> bool:
        """Names the missing ranks, first in a warning and at `timeout` in the verdict. Says if it has warned."""
        waited = time.monotonic() - since
        if waited < self.timeout and (has_warned or waited < session.REPORT_AFTER_SECONDS):
            return has_warned
        missing = sorted(set(range(self.size)) - self._offers(key).keys())
        if waited >= self.timeout:
            missing = missing or [0]  # it has died since it arrived, or it would have answered
            message = session.did_not_join(f"rank {some(missing, 16)} of {self.size}", self.timeout, call)
            self._set_once(key, json.dumps({"absent": message, "missing": missing}))
        elif missing:
            logger.warning(f"rank {self.rank} is waiting for rank {some(missing, 16)} to call {call}")
        return True

    def _error_of(self, verdict: Verdict) -> SaveError:
        is_outdated = verdict.get("outdated") or self.rank in verdict.get("missing", ())
        return _OutdatedError(verdict["absent"]) if is_outdated else super()._error_of(verdict)

    @property
    def _outdated(self) -> Verdict:
        return {"absent": f"rank {self.rank} has begun another save", "outdated": True}

    def _fail(self, message: str) -> SaveError:
        return self._error_of(self._end({"error": message}))

    def _abandon(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store may be gone
            self._end(self._interrupted)

    def _end(self, verdict: Verdict) -> Verdict:
        """Settles every step that is still open. Returns the first verdict that any rank gave."""
        return json.loads(self._set_once(f"{self._id}/end", json.dumps(verdict)))

    def _leave(self, lingers: bool = True) -> None:
        """Leaves the meeting. Rank 0 may host the store and exit next, so it stays until all have the last verdict."""
        deadline, key = time.monotonic() + LINGER_SECONDS, f"{self._id}/left"
        with contextlib.suppress(RuntimeError):
            self.store.add(key, 1)
            while lingers and self.rank == 0 and self.store.add(key, 0) < self.size and time.monotonic() < deadline:
                time.sleep(0.001)

    def announce_gathered(self, has_tensors: bool, listens: bool) -> bool | None:
        """Numbers its keys anew after each meeting, so that a value which nobody read misleads no later call."""
        since = f"hfsavefix/words/{session.meetings[self.rank]}"
        _announcements[self.rank, since] += 1
        key, deadline = f"{since}/{_announcements[self.rank, since]}", time.monotonic() + self.timeout
        with contextlib.suppress(RuntimeError):  # rank 0 has exited, and its store with it
            if self.rank == 0:
                self._set(key, json.dumps(has_tensors))
            while listens and time.monotonic() < deadline:
                if heard := self._peek(key):
                    return json.loads(heard)
                time.sleep(0.02)
        if listens and time.monotonic() >= deadline:
            raise RanksMissingError(session.did_not_join("rank 0", self.timeout, "save_pretrained()"))
        return None

    def mark_active(self) -> None:
        self._append(_ACTIVE, f"{self.rank} ")

    def inactive_ranks(self) -> set[int]:
        active = set(map(int, self._peek(_ACTIVE).split()))
        return set(range(self.size)) - active if active else set()

    def _append(self, key: str, text: str) -> None:
        self.store.append(key, text)  # type: ignore[attr-defined]
        self.store.add(f"{key}/set", 1)

    def _set(self, key: str, value: str) -> None:
        self.store.set(key, value)
        self.store.add(f"{key}/set", 1)

    def _set_once(self, key: str, value: str) -> str:
        """Returns the value that holds, which is the first line that any rank has appended."""
        if not self._peek(key):
            self._append(key, value + "\n")
        return self._peek(key)

    def _peek(self, key: str) -> str:
        return self._lines(key).partition("\n")[0]

    def _lines(self, key: str) -> str:
        """Returns the key's value, or "" if it is not set. `get` alone would block until it is."""
        return self.store.get(key).decode() if self.store.add(f"{key}/set", 0) else ""


def _compare_arrivals(arrivals: dict[int, list]) -> tuple[dict[str, int], dict[str, int]]:
    """Returns a rank for each call, and for each folder that one rank has given up and another still waits for."""
    folders = {folder for _, folder, _ in arrivals.values()}
    abandoned = {left: rank for rank, (_, folder, left) in arrivals.items() if left in folders and left != folder}
    return {call: rank for rank, (call, _, _) in reversed(arrivals.items())}, abandoned
