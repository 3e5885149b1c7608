"""`hfsavefix selftest`: every scenario that the installed packages can run, on stock and with the fixes."""

from __future__ import annotations

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hfsavefix.selftest import machine, mount
from hfsavefix.selftest.launcher import Launcher, RunFailedError
from hfsavefix.selftest.scenarios import RIGHT, SCENARIOS, play
from hfsavefix.selftest.setups import Setup

_ROW = "{fix:<17}{scenario:<34}{stock:<18}{fixed}"


def _count_gpus() -> int:
    """Counts the GPUs that CUDA_VISIBLE_DEVICES leaves."""
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    output = subprocess.run(probe, capture_output=True, text=True).stdout.split() if shutil.which("nvidia-smi") else []
    return int(output[-1]) if output and output[-1].isdigit() else 0


def _nccl_works() -> bool:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Launcher(gpus=True)) as launcher:
        return launcher.call("hfsavefix.selftest.harness:meet", Path(folder), Setup("ddp"), 90).codes == [0, 0]


def selftest(as_json: bool, folder: str | None = None) -> int:
    """Runs the scenarios, inside `folder` if one is given. Prints the results, and returns the exit status."""
    try:
        limits = [] if folder is None else mount.limits_of(Path(folder))
    except OSError as error:
        print(f"hfsavefix: cannot write in {folder}: {error.strerror}", file=sys.stderr)
        return 2
    skipped = {scenario.name: scenario.unavailable() for scenario in SCENARIOS if scenario.unavailable()}
    if len(skipped) == len(SCENARIOS):
        print(f"Nothing can be tested: {next(iter(skipped.values()))}.", file=sys.stderr)
        return 2
    count = _count_gpus()
    gpus = count > 0 and _nccl_works()
    untried = f"two ranks could not meet over NCCL on the {count} visible GPUs" if count and not gpus else None
    rows: list[dict[str, Any]] = []
    if not as_json:
        print(_ROW.format(fix="fault", scenario="scenario", stock="stock", fixed="fixed"), flush=True)
    with mount.scratch_in(folder) as workspace, contextlib.closing(Launcher(gpus)) as launcher:
        for number, scenario in enumerate(s for s in SCENARIOS if s.name not in skipped):
            try:
                stock, fixed = (
                    play(scenario, fixed, launcher, workspace, workspace / f"{number}-{fixed}")
                    for fixed in (False, True)
                )
            except RunFailedError as error:
                print(f"The installed libraries cannot build or load a tiny model: {error}", file=sys.stderr)
                return 1
            rows.append(
                {"fix": scenario.fix, "scenario": scenario.name, "stock": stock.symptom, "fixed": fixed.symptom}
            )
            if not as_json:
                print(_ROW.format(**rows[-1]), flush=True)
            if fixed.symptom != RIGHT:
                print(fixed.detail, file=sys.stderr)
            elif fixed.result["fell_back"]:
                print(fixed.result["fell_back"], file=sys.stderr)
        facts = machine.facts(launcher, workspace / "cost", count)
    wrong = [row for row in rows if row["fixed"] != RIGHT]
    ok = not wrong
    device = "GPU" if gpus else "CPU"
    if as_json:
        summary = {"ok": ok, "device": device, "results": rows, "skipped": skipped, "not_on_gpu": untried}
        summary["machine"] = facts
        print(json.dumps({**summary, **({} if folder is None else {"mount_cannot": limits})}, indent=2))
    else:
        print(f"\nRan on {device}. " + ("Every fixed result is right." if ok else "A FIXED RESULT IS WRONG."))
        if folder is not None:
            print(
                "\n".join(f"{folder} cannot {limit}." for limit in limits) or f"{folder} can do all that a save uses."
            )
        if untried:
            print(f"CUDA and NCCL were not tried: {untried}.")
        for reason in dict.fromkeys(skipped.values()):
            print(f"Skipped, {reason}: {'; '.join(name for name in skipped if skipped[name] == reason)}")
        print(f"\nTo report this run, paste this into an issue:\n\n{machine.block(facts, rows, wrong)}")
    return 0 if ok else 1
