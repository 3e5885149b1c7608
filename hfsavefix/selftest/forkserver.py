"""Imports the heavy libraries once, then forks a fresh process for each rank of each job.

Run by path, so that neither it nor its children have hfsavefix unless a job imports it.
One job per line comes in on stdin, and one line of exit codes goes out.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import sys
import time
import traceback

GRACE_SECONDS = 5  # for the other ranks, once one has failed


def child(process: dict) -> None:
    code = 1
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        log = os.open(process["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(process["env"])
        os.chdir(process["cwd"])
        sys.argv = process["argv"]
        runpy.run_path(sys.argv[0], run_name="__main__")
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def run(job: dict) -> list[int | None]:
    """Runs the job. Returns the exit codes, with None for a process that had to be killed."""
    codes: dict[int, int | None] = {}
    for process in job["processes"]:
        pid = os.fork()
        if pid == 0:
            child(process)
        codes[pid] = None
    deadline = time.monotonic() + job["timeout"]
    try:
        while None in codes.values() and time.monotonic() < deadline:
            time.sleep(0.01)
            for pid in [pid for pid, code in codes.items() if code is None]:
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    codes[pid] = os.waitstatus_to_exitcode(status)
                    if status:
                        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    finally:
        for pid in [pid for pid, code in codes.items() if code is None]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return list(codes.values())


def fill_caches() -> None:
    """Fills caches that take up to a second at their first use, which every rank would pay again."""
    with contextlib.suppress(Exception):
        sys.modules["deepspeed.ops"].__compatible_ops__.keys()
    with contextlib.suppress(Exception):
        sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("llama")


def main() -> None:
    del sys.path[0]  # this folder's modules must not shadow any
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print while they are imported
    if os.environ["USE_TORCH_XLA"] == "0":  # which transformers heeds only from 4.39
        sys.modules["torch_xla"] = None  # type: ignore[assignment]
    gc.disable()  # imports make many objects and no garbage
    for module in sys.argv[1:]:
        with contextlib.suppress(Exception):  # a job that needs it reports the error
            importlib.import_module(module)
    fill_caches()
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
