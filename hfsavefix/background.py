"""A thread that runs jobs in order.

`ThreadPoolExecutor` will not do. Its `submit` holds a global lock, on which a signal handler's save would deadlock,
and it takes no jobs in an `atexit` handler.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable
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


def for_each(function: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Calls `function` on the items, several at once. After an error it begins no more, and raises that."""
    left, has_failed = iter(list(items)), threading.Event()

    def work() -> None:
        for item in left:  # which all threads share
            if has_failed.is_set():
                return
            try:
                function(item)
            except BaseException:
                has_failed.set()
                raise

    with contextlib.ExitStack() as entered:
        futures = [entered.enter_context(Worker()).submit(work) for _ in range(threads)]
        entered.callback(has_failed.set)  # for Ctrl-C
        for future in futures:
            future.result()
