"""Whether a library's private attributes mean what a backend takes them to mean.

Our own checks could not show a misread offset: the files would match our plan. So the code that lays those attributes
out is fingerprinted, and a backend takes values from them only if the tests have passed on that very code.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path

from hfsavefix.formats import fingerprints

TABLE = Path(__file__).with_name("internals.json")  # written by tools/internals.py


def installed(functions: tuple[str, ...]) -> str:
    return " ".join(fingerprints.installed(function) for function in functions)


@functools.cache
def known(functions: tuple[str, ...]) -> bool:
    releases = json.loads(TABLE.read_text(encoding="utf-8")).values()
    return not functions or any(installed(functions) in release.values() for release in releases)
