"""A session without a store, over a collective that gives every rank every rank's bytes: on TPUs, and with MPI.

Such a collective cannot be cancelled, ignores names and does not say who is missing. So a thread waits for it, and one
that has timed out stays open, to serve as this rank's first at the next arrival.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
from collections.abc import Callable
from typing import TypeVar

from hfsavefix.background import Worker
from hfsavefix.errors import SaveError
from hfsavefix.log import logger
from hfsavefix.ranks import session
from hfsavefix.ranks.session import RanksMissingError, Session, Verdict

T = TypeVar("T")
Answer = TypeVar("Answer")
AllGather = Callable[[bytes], list[bytes]]
_open_collectives: dict[int, concurrent.futures.Future[list[Verdict]]] = {}


class RendezvousSession(Session):
    def __init__(self, all_gather: AllGather, rank: int, size: int, timeout: float, has_process_group: bool) -> None:
        super().__init__(rank, size, timeout)
        self._all_gather, self.has_process_group, self._has_left = all_gather, has_process_group, False

    def _arrive(self, call: str, folder: str, given_up: str | None) -> None:
        """Ranks arrive and then confirm, since an arrival may be the open collective of a rank that has timed out."""
        confirms = False
        while True:
            replies = self._exchange_within({"call": call, "confirms": confirms}, self.timeout, call)
            if all(reply.get("confirms") for reply in replies):
                return session.require_one_call({reply["call"]: rank for rank, reply in enumerate(replies)})
            confirms = all("call" in reply for reply in replies)

    def step(self, name: str, value: T | None, decide: Callable[[dict[int, T]], Answer], on: int = 0) -> Answer:
        replies = self._checked({} if value is None else {"value": value})
        values = {rank: reply["value"] for rank, reply in enumerate(replies) if "value" in reply}
        return self._checked({"answer": decide(values)} if self.rank == on else {})[on]["answer"]

    def wait(self, name: str) -> None:
        self._checked({})

    def _checked(self, message: Verdict) -> list[Verdict]:
        replies = self._exchange(message)
        if failure := self._failure_in(replies):
            raise failure
        return replies

    def _fail(self, message: str) -> SaveError:
        return self._failure_in(self._exchange({"error": message})) or super()._fail(message)

    def _abandon(self) -> None:
        if not self._has_left:
            self._has_left = True
            with contextlib.suppress(Exception):
                self._exchange_within(self._interrupted, 1, "")

    def _failure_in(self, replies: list[Verdict]) -> SaveError | None:
        if any("call" in reply for reply in replies):
            return RanksMissingError("some ranks have begun another save")
        return next((self._error_of(reply) for key in ("absent", "error") for reply in replies if key in reply), None)

    def _exchange_within(self, message: Verdict, timeout: float, call: str) -> list[Verdict]:
        if self.rank not in _open_collectives:
            worker = Worker()
            _open_collectives[self.rank] = worker.submit(self._exchange, message)
            worker.close(wait=False)
        patience = min(session.REPORT_AFTER_SECONDS, timeout)
        if not concurrent.futures.wait([_open_collectives[self.rank]], patience).done and patience < timeout:
            logger.warning(f"rank {self.rank} is waiting for the other ranks to call {call}")
        if not concurrent.futures.wait([_open_collectives[self.rank]], timeout - patience).done:
            raise RanksMissingError(
                f"{session.did_not_join('some ranks', timeout, call)}. To see which, launch with torchrun. "
                "This rank's rendezvous is still open, so the ranks' next collective must be a save"
            )
        return _open_collectives.pop(self.rank).result()

    def _exchange(self, message: Verdict) -> list[Verdict]:
        text = json.dumps(message).encode() if message else b""
        if text:  # on XLA, each length is a graph to compile
            text = text.ljust(max(1024, 1 << len(text).bit_length()))
        return [json.loads(reply) if reply.startswith(b"{") else {} for reply in self._all_gather(text)]
