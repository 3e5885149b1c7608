"""Small filesystem steps that the writer and the publisher share."""

from __future__ import annotations

import errno
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path


class StreamedFile:
    """Keeps the disk busy from the start, so that the final sync has little left to do."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "wb")  # noqa: SIM115
        self._thread = ThreadPoolExecutor(1)
        self._writeback: Future | None = None

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        is_idle = self._writeback is None or self._writeback.done()
        if len(data) > 2**20 and is_idle and hasattr(os, "posix_fadvise"):
            # Only advice, so nobody waits for it or asks how it went. The sync reports write errors.
            self._writeback = self._thread.submit(os.posix_fadvise, self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        self._thread.shutdown()
        self._file.close()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # the mount cannot sync
            raise
    finally:
        os.close(descriptor)


def write_synced(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    sync(path)


def copy_synced(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    sync(target)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        copy_synced(source, target)


def is_full(error: BaseException) -> bool:
    # safetensors and tokenizers report the operating system's error as text.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)) or (
        isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    )
