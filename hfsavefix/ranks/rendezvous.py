"""Agreement where there is no store, only a collective that gives every rank every rank's bytes, as on TPUs.

Such a collective cannot be cancelled, ignores names and does not say who is missing. So it is waited for from outside,
and one that has timed out stays open, to serve as this rank's first in the next roll call.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from hfsavefix.background import Worker
from hfsavefix.errors import SaveError
from hfsavefix.log import logger
from hfsavefix.ranks import agreement
from hfsavefix.ranks.agreement import SAVE, Ranks, RanksMissingError

T = TypeVar("T")
_open: dict[int, concurrent.futures.Future[list[Any]]] = {}


class RendezvousRanks(Ranks):
    def __init__(self, meet: Callable[[bytes], list[bytes]], rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size, timeout)
        self._meet, self._has_left = meet, False

    def _roll_call(self, channel: str) -> None:
        """Twice round, since the first may be with a rank that has given up."""
        step = "arrive"
        while True:
            replies = self._all_to_all_within({"channel": channel, "step": step}, self.timeout)
            if any(reply.get("channel") != channel for reply in replies):
                if channel != SAVE:
                    raise RanksMissingError("the other ranks have gone on to something else")
                step = "arrive"
            elif all(reply["step"] == "confirm" for reply in replies):
                return
            else:
                step = "confirm"

    def exchange(self, phase: str, value: T | None = None) -> dict[int, T]:
        replies = self._all_to_all({} if value is None else {"value": value})
        if failure := self._failure_in(replies):
            raise failure
        return {rank: reply["value"] for rank, reply in enumerate(replies) if "value" in reply}

    def _fail(self, message: str) -> SaveError:
        return self._failure_in(self._all_to_all({"error": message})) or super()._fail(message)

    def _abandon(self) -> None:
        if not self._has_left:
            self._has_left = True
            with contextlib.suppress(Exception):
                self._all_to_all_within(self._interrupted, 1)

    def _failure_in(self, replies: list[dict[str, Any]]) -> SaveError | None:
        if any("channel" in reply for reply in replies):
            return RanksMissingError("some ranks have begun another save")
        return next((self._error_of(reply) for key in ("absent", "error") for reply in replies if key in reply), None)

    def _all_to_all_within(self, message: dict[str, Any], timeout: float) -> list[dict[str, Any]]:
        if self.rank not in _open:
            worker = Worker()
            _open[self.rank] = worker.submit(self._all_to_all, message)
            worker.close(wait=False)
        patience = min(agreement.REPORT_AFTER_SECONDS, timeout)
        if not concurrent.futures.wait([_open[self.rank]], patience).done and patience < timeout:
            logger.warning(f"rank {self.rank} is waiting for the other ranks to call {self.call}")
        if not concurrent.futures.wait([_open[self.rank]], timeout - patience).done:
            raise RanksMissingError(
                agreement.did_not_join("some ranks", timeout, self.call)
                + ". To have them named, launch with torchrun. This "
                "rank's rendezvous is still open, so the ranks' next collective must be a save"
            )
        return _open.pop(self.rank).result()

    def _all_to_all(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        text = json.dumps(message).encode() if message else b""
        if text:  # each length is a graph to compile
            text = text.ljust(max(1024, 1 << len(text).bit_length()))
        return [json.loads(reply) if reply.startswith(b"{") else {} for reply in self._meet(text)]
