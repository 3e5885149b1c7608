"""A thread that runs jobs in order.

`ThreadPoolExecutor` will not do. Its `submit` holds a global lock, on which a signal handler's save would deadlock,
and it takes no jobs in an `atexit` handler.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Worker:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future, Callable, tuple] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="hfsavefix", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, function, arguments))
        return future

    def _work(self) -> None:
        while job := self._jobs.get():
            future, function, arguments = job
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)
            del job, future, function, arguments  # they may hold tensors

    def close(self, wait: bool = True) -> None:
        self._jobs.put(None)
        if wait:
            self._thread.join()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def uninterrupted(function: Callable[[], T]) -> T:
    """Runs `function` to its end in another thread, since Ctrl-C and signal handlers reach only the main one."""
    with Worker() as worker:
        return worker.submit(function).result()
