"""Small filesystem steps that the stages of a save share."""

from __future__ import annotations

import errno
import os
import shutil
from pathlib import Path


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
