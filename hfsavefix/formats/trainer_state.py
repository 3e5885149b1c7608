"""A long run's `trainer_state.json`, read from its two ends. Its log has no bound, and a resume must not set one."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError

NAME = "trainer_state.json"
MAX_PARSED_BYTES = 32_000_000
_END_BYTES = 2**16
# Trainer indents by two spaces, so these are the top-level keys.
_SETTING = re.compile(rb'^  ("\w+": [^\[{\s].*?),?\r?$', re.MULTILINE)
_INNER_BRACE = re.compile(rb"\n {2,}\}\Z")


def is_long(path: Path) -> bool:
    return path.name == NAME and path.stat().st_size > MAX_PARSED_BYTES


def settings(path: Path) -> dict[str, Any]:
    """The top-level numbers and strings, such as `global_step`. Raises if the file is cut short."""
    with open(path, "rb") as file:
        head = file.read(_END_BYTES).lstrip()
        file.seek(-_END_BYTES, os.SEEK_END)
        tail = file.read().rstrip()
    if not head.startswith(b"{") or not tail.endswith(b"}") or _INNER_BRACE.search(tail):
        raise SaveError(f"{path} is cut short, or does not hold a JSON object. Correct the file.")
    values: dict[str, Any] = {}
    whole_lines = head.rpartition(b"\n")[0] + b"\n" + tail.partition(b"\n")[2]
    for setting in _SETTING.findall(whole_lines):
        with contextlib.suppress(ValueError):  # another tool has laid the file out in its own way
            values |= json.loads(b"{" + setting + b"}")
    return values
