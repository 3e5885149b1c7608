"""Runs the scenarios of sharded saves on each minor release of torch and DeepSpeed, and prints a table.

    python tools/sweep_backends.py [TORCH ...]

A save passes if it is right and was streamed. The scenarios' models do not divide evenly. Nothing is pinned by this.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from releases import ROOT, key
from stacks import Stack, install_commands

DEEPSPEED_BY_TORCH = {
    "2.2.2": "0.14.5", "2.3.1": "0.15.4", "2.4.1": "0.15.4", "2.5.1": "0.16.9", "2.6.0": "0.16.9",
    "2.7.1": "0.17.6", "2.8.0": "0.17.6", "2.9.1": "0.18.9", "2.10.0": "0.18.9", "2.11.0": "0.19.9",
    "2.12.1": "0.19.9", "2.13.0": "0.20.4", "2.14.1": "0.20.4", "2.15.0": "0.20.4", "2.16.0": "0.20.4",
}  # fmt: skip
FIXES = ("fsdp-sharded", "zero3-gather", "parallel-save", "save-pretrained")


def stack_of(torch: str) -> Stack:
    newest = ["transformers==5.27.1", "accelerate==1.16.0", "peft==0.22.0"]
    older = ["transformers==4.44.2", "accelerate==0.33.0", "peft==0.12.0", "numpy<2"]
    packages = [f"torch=={torch}", "setuptools<80", "wheel", *(newest if key(torch) >= (2, 6) else older)]
    return Stack(torch, packages, built_in_place=(f"deepspeed=={DEEPSPEED_BY_TORCH[torch]}",))


def play(torch: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as environment:
        subprocess.run(["uv", "venv", "-q", "--python", "3.11", environment], check=True)
        python = f"{environment}/bin/python"
        for command in install_commands(stack_of(torch), python):
            subprocess.run([*command, "--no-cache"], check=True, cwd=ROOT)  # each torch takes several GB
        script = str(Path(__file__).with_name("sweep_release.py"))
        played = json.loads(subprocess.run([python, script, *FIXES], stdout=subprocess.PIPE, check=True).stdout)
    return {**played["fixed"], **dict.fromkeys(played["fell_back"], "not streamed")}


def main() -> None:
    print("| torch | DeepSpeed | Scenarios | Failed |\n|---|---|---|---|")
    has_failed = False
    for torch in sys.argv[1:] or DEEPSPEED_BY_TORCH:
        results = play(torch)
        failed = [f"{name}: {symptom}" for name, symptom in results.items() if symptom != "right"]
        print(f"| {torch} | {DEEPSPEED_BY_TORCH[torch]} | {len(results)} | {'; '.join(failed)} |", flush=True)
        has_failed |= bool(failed)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
