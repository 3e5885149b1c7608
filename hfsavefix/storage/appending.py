"""Writes a large file front to back, in one of two ways. Both keep the disk busy, so the final sync is short."""

from __future__ import annotations

import collections
import contextlib
import errno
import fcntl
import mmap
import os
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from hfsavefix.background import Worker

BLOCK_BYTES = 8 * 2**20
BLOCKS = 4
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def create(path: Path) -> CachedFile | DirectFile:
    """Opens a file in the faster way. Direct writes are slower on a network mount, and without huge pages."""
    with contextlib.suppress(OSError):  # not Linux, or a filesystem that has no direct writes
        if _is_on_block_device(path.parent) and "[never]" not in HUGE_PAGES.read_text():
            return DirectFile(path)
    return CachedFile(path)


def _is_on_block_device(folder: Path) -> bool:
    device = folder.stat().st_dev
    return os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")


class CachedFile:
    """Writes to the page cache, and has the kernel start its writeback early."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "wb")  # noqa: SIM115
        self._thread = Worker()
        self._writeback: Future | None = None

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        is_idle = self._writeback is None or self._writeback.done()
        if len(data) > 2**20 and is_idle and hasattr(os, "posix_fadvise"):
            # Only advice, so nobody waits for it or asks how it went. The sync reports write errors.
            self._writeback = self._thread.submit(os.posix_fadvise, self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        self._thread.close()
        self._file.close()


class DirectFile:
    """Writes aligned blocks past the page cache, whose upkeep would set the pace on a fast disk."""

    def __init__(self, path: Path) -> None:
        memory = mmap.mmap(-1, BLOCKS * BLOCK_BYTES, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)  # so a block reaches the disk in few requests
        memory.madvise(mmap.MADV_DONTFORK)  # a fork during a direct write, as by a data loader, can corrupt the file
        self._block, *self._free = np.frombuffer(memory, np.uint8).reshape(BLOCKS, BLOCK_BYTES)
        self._filled = 0
        self._queued: collections.deque[Future] = collections.deque()
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_DIRECT, 0o666)
        self._thread = Worker()

    def write(self, data: bytes | memoryview) -> None:
        rest = np.frombuffer(data, np.uint8)  # numpy copies without the GIL
        while len(rest):
            room = BLOCK_BYTES - self._filled
            part, rest = rest[:room], rest[room:]
            self._block[self._filled : self._filled + len(part)] = part
            self._filled += len(part)
            if self._filled == BLOCK_BYTES:
                self._queued.append(self._thread.submit(self._put, self._block))
                self._filled = 0
                self._block = self._free.pop() if self._free else self._queued.popleft().result()

    def close(self) -> None:
        try:
            self._thread.close()
            for job in self._queued:
                job.result()
            self._use_page_cache()  # the last block has no aligned size
            self._put(self._block[: self._filled])
        finally:
            os.close(self._descriptor)

    def _put(self, block: np.ndarray) -> np.ndarray:
        written = 0
        while written < len(block):
            try:
                written += os.write(self._descriptor, block[written:].data)
            except OSError as error:
                # As after a short write. The page cache takes any alignment, or names the real cause.
                if error.errno != errno.EINVAL or not self._use_page_cache():
                    raise
        return block

    def _use_page_cache(self) -> bool:
        """Turns direct writes off. Returns whether they were on."""
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags & ~os.O_DIRECT)
        return bool(flags & os.O_DIRECT)
