"""The entry point of one rank: joins the others, then calls the job's function."""

from __future__ import annotations

import importlib
import json
import os
import sys
from pathlib import Path


def main() -> None:
    job, result = json.loads(sys.argv[1]), Path(sys.argv[2])
    sys.path += [path for path in job["path"] if path not in sys.path]
    from hfsavefix.selftest import harness
    from hfsavefix.selftest.setups import Setup

    setups = [Setup(**job["setup"])] if job["setup"] else []
    for setup in setups:
        harness.start(setup, int(os.environ["HFSAVEFIX_RANK"]), result.parent, job["gpus"])
    module, _, function = job["function"].partition(":")
    try:
        value = getattr(importlib.import_module(module), function)(*setups, **job["arguments"])
    finally:
        if mirror := sys.modules.get("hfsavefix.mirror.mirror"):
            mirror.finish_all()  # a forked rank runs no exit hooks
    result.write_text(json.dumps(value, default=str))
    for setup in setups:
        harness.stop(setup, result.parent)


if __name__ == "__main__":
    main()
