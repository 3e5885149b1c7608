"""What is known of the installed code that each fix wraps."""

from __future__ import annotations

import functools
import json
import os
from typing import Any

from hfsavefix.formats.fingerprints import FAULTY, FIXED, UNKNOWN, installed, locate
from hfsavefix.shim import fixes

TABLE = os.path.join(os.path.dirname(__file__), "pins.json")
NEWEST = "newest"  # stands for a fingerprint, in the table of traits


@functools.cache
def _table() -> dict[str, Any]:
    with open(TABLE, encoding="utf-8") as file:
        return json.load(file)


def verdict(fix: str) -> tuple[str, list[str]]:
    """Returns whether the installed code has this fault, and which of its functions are not in the table."""
    known = _table()["known"].get(fix, {})
    functions = [function for function in fixes.pinned(fix) if locate(function.partition(".")[0])]
    unknown = [function for function in functions if installed(function) not in known.get(function, ())]
    if unknown:
        return UNKNOWN, unknown
    # Each package that has a share in the fault must match one of its fixed states.
    fixed = _table()["fixed"].get(fix, {}).values()
    is_fixed = fixed and all(any(_is_installed(state) for state in states) for states in fixed)
    return (FIXED if is_fixed else FAULTY), []


def _is_installed(fingerprints: dict[str, str]) -> bool:
    return all(installed(function) == expected for function, expected in fingerprints.items())


def holds(trait: str) -> bool:
    """Returns whether the installed code has one of `fixes.TRAITS`. Unknown code counts as the newest release."""
    answers = _table()["traits"][trait]
    return answers.get(installed(fixes.TRAITS[trait][0]), answers[NEWEST])
