"""Runs each fix's scenarios on enough releases to cover its fingerprints, and records them in tools/sweep.json.

Only what is missing runs, and what has failed is not tried again. Afterwards, run tools/pins.py.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pins
from releases import CACHE, ROOT, key
from stacks import NEURON_RELEASES, install_commands, neuron_stack, stack_of

# From this transformers on: the release that was current then.
ACCELERATE_OF_ITS_TIME = {
    "4.37": "0.28.0", "4.40": "0.29.3", "4.41": "0.30.1", "4.42": "0.31.0", "4.43": "0.32.1", "4.44": "0.33.0",
    "4.45": "1.0.1", "4.46": "1.1.1", "4.47": "1.2.1", "4.48": "1.3.0", "4.49": "1.4.0", "4.50": "1.5.2",
    "4.51": "1.6.0", "4.52": "1.7.0", "4.53": "1.8.1", "4.54": "1.9.0", "4.55": "1.10.0", "4.56": "1.10.1",
    "4.57": "1.11.0", "5.0": "1.12.0", "5.3": "1.13.0", "5.10": "1.14.0", "5.18": "1.15.0", "5.25": "1.16.0",
}  # fmt: skip
PEFT_OF_ITS_TIME = {
    "4.37": "0.8.2", "4.39": "0.10.0", "4.41": "0.11.1", "4.43": "0.12.0", "4.45": "0.13.2", "4.47": "0.14.0",
    "4.50": "0.15.2", "4.52": "0.17.1", "4.57": "0.18.1", "5.5": "0.19.1", "5.15": "0.20.0", "5.20": "0.21.0",
    "5.25": "0.22.0",
}  # fmt: skip
OF_ITS_TIME = {"accelerate": ACCELERATE_OF_ITS_TIME, "peft": PEFT_OF_ITS_TIME}
CORE = ("transformers", *OF_ITS_TIME)
TESTED = [("5.27.1", "1.16.0", "0.22.0"), ("4.57.6", "1.12.0", "0.18.1"), ("4.39.2", "0.28.0", "0.10.0")]
Release = dict[str, str]


def combinations() -> list[tuple[str, ...]]:
    """Each release of each package, with releases of the others from its time. The newest come first."""

    def latest(table: dict[str, str], version: str) -> str:
        since = [since for since in table if key(since) <= key(version)]
        return table[max(since, key=key, default=next(iter(table)))]

    def around(version: str) -> Release:
        return {"transformers": version, **{name: latest(table, version) for name, table in OF_ITS_TIME.items()}}

    found = list(map(around, reversed(pins.scan("transformers"))))
    minors = {key(version)[:2]: version for version in pins.scan("transformers")}
    for name, table in OF_ITS_TIME.items():
        transformers = {version: minors[key(since)] for since, version in table.items()}
        found += [{**around(latest(transformers, each)), name: each} for each in reversed(pins.scan(name))]
    return [tuple(release.values()) for release in found]


def prints_of(release: Release) -> set[tuple[str, str, str]]:
    return {
        (fix, function, pins.scan(distribution)[release[distribution]][function])
        for distribution in CORE
        for fix in pins.FIXES
        for function in pins.functions_in(distribution, fix)
    }


def next_run(results: list[dict]) -> tuple[Release, list[str]] | None:
    """A tested stack if it lacks anything, else the release that has most of what is missing; and the fixes to run."""
    runs = {tuple(run[name] for name in CORE): run for run in results if "transformers" in run}
    known = {item for run in runs.values() for item in prints_of(run) if pins.verdict(run, item[0])}

    def missing(versions: tuple[str, ...]) -> list[str]:
        run = runs.get(versions, {"fixed": {}})
        fixes = [fix for fix, *_ in prints_of(dict(zip(CORE, versions))) - known if pins.verdict(run, fix) is None]
        fixes = [fix for fix in fixes if fix not in run.get("tried", ())]
        return fixes + ["fsdp-sharded"] * bool(pins.VOUCHED_FOR.intersection(fixes))

    best = next(filter(missing, TESTED), None) or max(combinations(), key=lambda versions: len(missing(versions)))
    if missing(best):
        return dict(zip(CORE, best)), sorted(set(missing(best)))
    left = [v for v in NEURON_RELEASES if not any(run.get("optimum-neuron") == v for run in results)]
    return ({"optimum-neuron": left[0]}, ["neuron-save"]) if left else None


def play(release: Release, fixes: list[str]) -> dict:
    stack = neuron_stack(release["optimum-neuron"]) if "optimum-neuron" in release else stack_of(**release)
    environment = CACHE / "sweep" / stack.torch
    if not environment.exists():
        subprocess.run(["uv", "venv", "-q", "--python", "3.11", str(environment)], check=True)
    python = str(environment / "bin/python")
    # What another release left in the environment can break this one's imports.
    for command in install_commands(stack, python, ("--exact",)):
        subprocess.run(command, check=True, cwd=ROOT)
    script = str(Path(__file__).with_name("sweep_release.py"))
    played = subprocess.run([python, script, *fixes], stdout=subprocess.PIPE, check=True)
    return {"torch": stack.torch, **json.loads(played.stdout)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--again", action="store_true", help="forget the earlier results")
    results = [] if parser.parse_args().again else json.loads(pins.SWEEP.read_text())
    failed = False
    while planned := next_run(results):
        release, fixes = planned
        outcome = play(release, fixes)
        print(json.dumps({**release, **outcome}), flush=True)
        run = next((run for run in results if release.items() <= run.items()), None)
        if run is None:
            results.append(run := {**release, "torch": outcome["torch"], "stock": {}, "fixed": {}})
        for mode in ("stock", "fixed"):
            run[mode].update(outcome[mode])
        if unavailable := [fix for fix in fixes if pins.verdict(run, fix) is None]:
            run["tried"] = [*run.get("tried", ()), *unavailable]
        failed |= any(pins.verdict(run, fix) is False for fix in fixes)
        pins.SWEEP.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
