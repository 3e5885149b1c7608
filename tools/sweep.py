"""Runs the scenarios on enough releases to cover every fingerprint, and records the results in tools/sweep.json.

    python tools/sweep.py [--again]

Releases that have passed before are skipped, unless --again is given. Afterwards, run tools/pins.py.
"""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

import pins
from releases import CACHE, ROOT, key
from stacks import NEURON_RELEASES, install_commands, neuron_stack, stack_of

# From this transformers on: the accelerate that was current then.
ACCELERATE_OF_ITS_TIME = {
    "4.37": "0.28.0", "4.40": "0.29.3", "4.41": "0.30.1", "4.42": "0.31.0", "4.43": "0.32.1", "4.44": "0.33.0",
    "4.45": "1.0.1", "4.46": "1.1.1", "4.47": "1.2.1", "4.48": "1.3.0", "4.49": "1.4.0", "4.50": "1.5.2",
    "4.51": "1.6.0", "4.52": "1.7.0", "4.53": "1.8.1", "4.54": "1.9.0", "4.55": "1.10.0", "4.56": "1.10.1",
    "4.57": "1.11.0", "5.0": "1.12.0", "5.3": "1.13.0", "5.10": "1.14.0", "5.18": "1.15.0", "5.25": "1.16.0",
}  # fmt: skip


def cover(releases: dict[str, dict[str, str]], done: list[str], avoid: list[str]) -> list[str]:
    """Few releases that between them have every fingerprint that `done` lacks."""
    left = {item for prints in releases.values() for item in prints.items()}
    left -= {item for version in done for item in releases[version].items()}
    candidates, chosen = [version for version in reversed(releases) if version not in avoid], []
    while True:
        best = max(candidates, key=lambda version: len(left & releases[version].items()))
        if not left & releases[best].items():
            return sorted(chosen, key=key)
        chosen.append(best)
        left -= releases[best].items()


def plan(results: list[dict]) -> list[dict]:
    core = [run for run in results if "optimum-neuron" not in run]

    def needed(distribution: str, planned: list[dict]) -> list[str]:
        done = [run[distribution] for run in core if run["passed"]] + [run[distribution] for run in planned]
        return cover(pins.scan(distribution), done, [run[distribution] for run in core if not run["passed"]])

    def latest(table: dict[str, str], version: str) -> str:
        return table[max((since for since in table if key(since) <= key(version)), key=key)]

    runs = [{"transformers": v, "accelerate": latest(ACCELERATE_OF_ITS_TIME, v)} for v in needed("transformers", [])]
    transformers = {key(version)[:2]: version for version in pins.scan("transformers")}
    by_accelerate = {accelerate: transformers[key(since)] for since, accelerate in ACCELERATE_OF_ITS_TIME.items()}
    runs += [{"transformers": latest(by_accelerate, v), "accelerate": v} for v in needed("accelerate", runs)]
    passed = [run.get("optimum-neuron") for run in results if run["passed"]]
    return runs + [{"optimum-neuron": version} for version in NEURON_RELEASES if version not in passed]


def play(run: dict) -> dict:
    stack = neuron_stack(run["optimum-neuron"]) if "optimum-neuron" in run else stack_of(**run)
    environment = CACHE / "sweep" / stack.torch
    if not environment.exists():
        subprocess.run(["uv", "venv", "-q", "--python", "3.11", str(environment)], check=True)
    python = str(environment / "bin/python")
    for command in install_commands(stack, python):
        subprocess.run(command, check=True, cwd=ROOT)
    played = subprocess.run(
        [python, str(Path(__file__).with_name("sweep_release.py"))], capture_output=True, text=True
    )
    sys.stderr.write(played.stderr[-3000:])
    outcome = json.loads(played.stdout or '{"stock": {}, "fixed": {}}')
    return {**run, "torch": stack.torch, "passed": set(outcome["fixed"].values()) == {"right"}, **outcome}


def main() -> None:
    results = [] if "--again" in sys.argv or not pins.SWEEP.exists() else json.loads(pins.SWEEP.read_text())
    runs = plan(results)
    print(f"{len(runs)} runs", flush=True)
    for run in runs:
        results = [old for old in results if not run.items() <= old.items()] + [play(run)]
        print(json.dumps(results[-1]), flush=True)
        pins.SWEEP.write_text("[\n" + ",\n".join(json.dumps(result) for result in results) + "\n]\n")
    sys.exit(0 if all(result["passed"] for result in results[len(results) - len(runs) :]) else 1)


if __name__ == "__main__":
    main()
