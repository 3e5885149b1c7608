"""The save options, checked when they are given and not a week later."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pathlib import Path

DTYPES = ("bfloat16", "float16", "float32")
_UNITS = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


class Options(NamedTuple):
    dtype: str | None = None
    max_shard_bytes: int | None = None
    timeout: float | None = None
    save_at_end: bool = False
    writers: int | None = None
    merge_lora: bool = False
    progress: bool = True
    auto_resume: bool = False
    mirror: str | None = None
    mirror_since: float = 0  # when the process first asked for a mirror
    rescue_in: Path | None = None  # where the backend's own checkpoint goes if a save fails

    def for_checkpoints(self) -> Options:
        """A checkpoint is for resuming, so it keeps the model's own precision."""
        return Options(timeout=self.timeout, writers=self.writers)


class ActiveFixes(NamedTuple):
    """What `apply()` has switched on, for code that does not patch anything itself."""

    on: Collection[str]  # the ids of the fixes that the installed code needs, or may need
    chosen: Collection[str]  # the ids of all that were not skipped
    holds: Callable[[str], bool]  # whether the installed code has one of `shim.fixes.TRAITS`


def parse(
    dtype: object = None,
    max_shard_size: int | str | None = None,
    timeout: float | None = None,
    save_at_end: bool = False,
    writers: int | None = None,
    auto_resume: bool = False,
    mirror: object = None,
) -> Options:
    dtype_name = None if dtype is None else str(dtype).removeprefix("torch.")
    if dtype_name not in (None, *DTYPES):
        raise ValueError(f"dtype={dtype!r} is not supported. Use None to keep the model's, or {', '.join(DTYPES)}.")
    max_shard_bytes = None if max_shard_size is None else _bytes(max_shard_size)
    if timeout is not None and not (type(timeout) in (int, float) and timeout > 0):
        raise ValueError(f"timeout={timeout!r} is not a positive number of seconds. Use None for args.ddp_timeout.")
    for name, value in (("save_at_end", save_at_end), ("auto_resume", auto_resume)):
        if not isinstance(value, bool):
            raise ValueError(f"{name}={value!r} must be True or False.")
    if writers is not None and not (type(writers) is int and writers > 0):
        raise ValueError(f"writers={writers!r} is not a positive whole number. Use None for one on each node.")
    chosen = Options(dtype_name, max_shard_bytes, timeout, save_at_end, writers)
    return chosen._replace(auto_resume=auto_resume, mirror=None if mirror is None else _mirror(mirror))


def _bytes(max_shard_size: int | str) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([A-Z]*)", str(max_shard_size).strip().upper())
    count = int(float(size[1]) * _UNITS.get(size[2], 0)) if size else 0
    if count < 1:
        raise ValueError(f"max_shard_size={max_shard_size!r} is not a size. Use a number of bytes, '500MB' or '5GB'.")
    return count


def _mirror(given: object) -> str:
    """A folder is made absolute, since the script may change directory. A URL may hold a password."""
    text = os.fspath(given) if isinstance(given, (str, os.PathLike)) else None
    if not text or re.match(r"(s3|gs|gcs|az|abfs|hf):/(?!/)", text):  # as Path("s3://...") leaves it
        raise ValueError("mirror must be a folder, or a string with a URL such as 's3://bucket/my-run'.")
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))
