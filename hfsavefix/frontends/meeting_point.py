"""A c10d store for XLA ranks that have no process group. XLA's rendezvous can neither time out nor say who is missing.

Its address comes from the environment. Agreeing on one would take a collective, which a rank without hfsavefix would
pair with another.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import socket
import threading
import time
from typing import Any, NamedTuple

import torch.distributed as dist

from hfsavefix.errors import some
from hfsavefix.log import logger
from hfsavefix.ranks import ranks as agreement
from hfsavefix.ranks.ranks import Ranks, RanksMissingError, StoreRanks

PORT_OFFSET = 1000  # from the TPU runtime's first port, which no other job on that host can have


class Address(NamedTuple):
    host: str
    port: int
    may_serve: bool
    all_can_reach: bool


def _address() -> Address | None:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun serves a store already
        return Address(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), False, True)
    try:
        tasks = [task.rpartition(":") for task in os.environ["TPU_PROCESS_ADDRESSES"].split(",")]
        hosts = [host for host, _, _ in tasks]
        own_host = hosts[int(os.environ["CLOUD_TPU_TASK_ID"])]
        return Address(hosts[0], int(tasks[0][2]) + PORT_OFFSET, own_host == hosts[0], len(set(hosts)) == 1)
    except (LookupError, ValueError):
        return None


@functools.cache
def of(rank: int, size: int) -> MeetingPoint | None:
    address = _address()
    return MeetingPoint(address, rank, size) if address else None


class MeetingPoint:
    """Served by whichever rank on the first host comes first, until it exits."""

    def __init__(self, address: Address, rank: int, size: int) -> None:
        self.address, self.rank, self.size = address, rank, size
        self.all_can_reach = address.all_can_reach
        self.was_reached = self.is_abandoned = False
        self.on_first_host: set[int] = set()
        self._server: Any = None
        self._connection: Any = None
        self._attempt: threading.Thread | None = None

    def __str__(self) -> str:
        return f"{self.address.host}:{self.address.port}"

    def connect(self, patience: float) -> Any:
        """Sign in. Returns a new connection, as an idle one may have been dropped, or None."""
        if self._attempt is None or not self._attempt.is_alive():
            self._connection = None
            # In a thread: TCPStore ignores its timeout if another program holds the port and stays silent.
            self._attempt = threading.Thread(target=self._connect, daemon=True)
            self._attempt.start()
        self._attempt.join(patience)
        return self._connection

    def _connect(self) -> None:
        options: dict[str, Any] = {"timeout": datetime.timedelta(seconds=60), "wait_for_workers": False}
        with contextlib.suppress(OSError, RuntimeError):
            address = socket.gethostbyname(self.address.host), self.address.port
            if self.address.may_serve and self._server is None:
                with contextlib.suppress(OSError):  # another rank serves
                    listener = socket.create_server(address).detach()  # TCPStore would take every interface
                    self._server = dist.TCPStore(*address, is_master=True, master_listen_fd=listener, **options)
            socket.create_connection(address, timeout=2).close()  # TCPStore would retry, and log each time
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives its workers
            store = dist.PrefixStore(f"hfsavefix/{restarts}", dist.TCPStore(*address, **options))
            self.on_first_host = agreement.sign_in(store, self.rank if self.address.may_serve else None, "first-host")
            if not self.is_abandoned:  # or the others would count on this rank
                self.all_can_reach |= len(agreement.sign_in(store, self.rank)) == self.size
                self._connection, self.was_reached = store, True


class RollCall(Ranks):
    """A blocked port must not cost the model. So a rank counts as missing only once all are known to get through."""

    def __init__(self, point: MeetingPoint, timeout: float, channel: str) -> None:
        super().__init__(point.rank, point.size)
        self.point, self.timeout, self.channel = point, timeout, channel

    def roll_call(self) -> bool:
        for _ in range(self.size):
            store = None if self.point.is_abandoned else self._wait_for_store()
            try:
                if store is None or not self._all_can_reach(store):
                    break
                return StoreRanks(self.timeout, self.channel, (store, self.rank, self.size)).roll_call()
            except RanksMissingError:
                raise
            except RuntimeError:  # the rank that served the store has exited; another takes over
                continue
        self.point.is_abandoned = True
        return False

    def _wait_for_store(self) -> Any:
        started, reported = time.monotonic(), False
        absent = (self.point.on_first_host or set(range(self.size))) - {self.rank}  # any of them would serve it
        while (store := self.point.connect(patience=1)) is None:
            waited = time.monotonic() - started
            if self.point.was_reached and waited > self.timeout:
                raise agreement.did_not_join(absent, self.size, self.timeout)
            if waited > agreement.REPORT_AFTER_SECONDS and not reported:
                if not self.point.was_reached:
                    self._warn(f"rank {self.rank} gets no answer from {self.point}")
                    break
                reported = True
                agreement.report_waiting(self.rank, absent)
            time.sleep(0.1)
        return store

    def _all_can_reach(self, store: Any) -> bool:
        deadline = time.monotonic() + agreement.REPORT_AFTER_SECONDS
        unseen = set() if self.point.all_can_reach else set(range(self.size))
        while unseen and time.monotonic() < deadline:
            time.sleep(0.05)
            unseen -= agreement.sign_in(store, self.rank)
        # The first answer holds for all ranks.
        self.point.all_can_reach = store.compare_set("all-can-reach", "", "no" if unseen else "yes") == b"yes"
        if unseen and not self.point.all_can_reach:
            self._warn(f"rank {some(unseen, 16)} has not called save_model(), or cannot reach {self.point}")
        return self.point.all_can_reach

    @staticmethod
    def _warn(problem: str) -> None:
        logger.warning(f"{problem}. Saves go on without a timeout; to have one, keep that port free and open")
