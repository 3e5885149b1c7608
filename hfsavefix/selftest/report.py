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

from hfsavefix.selftest.launcher import Launcher, RunFailedError
from hfsavefix.selftest.scenarios import RIGHT, SCENARIOS, play

_ROW = "{fix:<14}{scenario:<34}{stock:<18}{fixed}"


def _has_two_gpus() -> bool:
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(torch.cuda.device_count() < 2)"]
    return bool(shutil.which("nvidia-smi")) and subprocess.run(probe, capture_output=True).returncode == 0


def selftest(as_json: bool) -> int:
    skipped = {scenario.name: scenario.unavailable() for scenario in SCENARIOS if scenario.unavailable()}
    if len(skipped) == len(SCENARIOS):
        print(f"Nothing can be tested: {next(iter(skipped.values()))}.", file=sys.stderr)
        return 2
    gpus = _has_two_gpus()
    rows: list[dict[str, Any]] = []
    if not as_json:
        print(_ROW.format(fix="fault", scenario="scenario", stock="stock", fixed="fixed"), flush=True)
    with tempfile.TemporaryDirectory() as temporary, contextlib.closing(Launcher(gpus)) as launcher:
        workspace = Path(temporary)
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
    ok = all(row["fixed"] == RIGHT for row in rows)
    device = "GPU" if gpus else "CPU"
    if as_json:
        print(json.dumps({"ok": ok, "device": device, "results": rows, "skipped": skipped}, indent=2))
    else:
        print(f"\nRan on {device}. " + ("Every fixed result is right." if ok else "A FIXED RESULT IS WRONG."))
        for reason in dict.fromkeys(skipped.values()):
            print(f"Skipped, {reason}: {'; '.join(name for name in skipped if skipped[name] == reason)}")
    return 0 if ok else 1
