"""Runs uploads in order on one thread, and each again until it succeeds or is cancelled."""

from __future__ import annotations

import threading
import time

from hfsavefix.background import Worker
from hfsavefix.errors import describe
from hfsavefix.log import logger
from hfsavefix.mirror.store import StoreError
from hfsavefix.mirror.uploads import CancelledError, Upload

PAUSES = (1, 2, 4, 8, 15, 30)  # seconds before each new attempt; the last repeats
ATTEMPTS_WAITED_FOR = 4


class Queue:
    def __init__(self) -> None:
        self._worker, self._hurry = Worker(), threading.Event()
        self.open: list[Upload] = []
        self.failures: list[str] = []  # since the last success
        self._lost: list[str] = []  # why uploads were given up for good

    def add(self, upload: Upload) -> None:
        self.open.append(upload)
        self._worker.submit(self._run, upload)

    def cancel(self, uploads: list[Upload]) -> None:
        for upload in uploads:
            upload.cancelled.set()
        self._hurry.set()

    def _run(self, upload: Upload) -> None:
        try:
            while not upload.cancelled.is_set() and not self._attempt(upload):
                self._hurry.wait(PAUSES[min(len(self.failures), len(PAUSES)) - 1])
        except CancelledError:
            pass
        except Exception as error:  # a file is gone, on a mount without links
            self._lost.append(describe(error))
            logger.warning(f"{upload.source} was not copied to the mirror: {describe(error)}")
        finally:
            upload.release()
            self.open.remove(upload)

    def _attempt(self, upload: Upload) -> bool:
        self._hurry.clear()
        try:
            upload.run()
        except StoreError as error:
            if not self.failures:
                logger.warning(f"could not copy {upload.source} to {upload.store} ({error}). It will be tried again")
            self.failures.append(str(error))
            return False
        if self.failures:
            logger.info(f"the mirror works again, and has {upload.source}")
        self.failures = []
        return True

    def wait(self) -> str | None:
        """Until all is copied, or else says why not. The attempts go on after that."""
        before, lost = self.failures, len(self._lost)
        count = len(before)
        self._hurry.set()
        while self.open:
            failures = self.failures
            if len(failures) - (count if failures is before else 0) >= ATTEMPTS_WAITED_FOR:
                return failures[-1]
            if len(failures) >= ATTEMPTS_WAITED_FOR:  # the pauses have grown long
                time.sleep(PAUSES[0])
                self._hurry.set()
            time.sleep(0.01)
        return next(iter(self._lost[lost:]), None)
