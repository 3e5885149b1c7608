"""One run of the sweep, inside that release's environment: prints the result of each scenario of the fixes named."""

import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.scenarios import RIGHT, SCENARIOS, play


def run_as_known(setup, **arguments):
    """The sweep asks what would happen if this code were in the table."""
    from hfsavefix.formats.fingerprints import FAULTY
    from hfsavefix.selftest import scripts
    from hfsavefix.shim import pins

    pins.verdict = lambda fix: (FAULTY, [])
    return scripts.run(setup, **arguments)


def main():
    fixes = sys.argv[1:]
    outcome = {"stock": {}, "fixed": {}, "fell_back": []}
    with tempfile.TemporaryDirectory() as temporary, contextlib.closing(Launcher()) as launcher:
        for number, scenario in enumerate(s for s in SCENARIOS if s.fix in fixes and not s.unavailable()):
            scenario = dataclasses.replace(scenario, runner="sweep_release:run_as_known")
            # Only on Neuron does the pins' table say where stock is right.
            for mode in ["stock", "fixed"] if scenario.fix == "neuron-save" else ["fixed"]:
                played = play(
                    scenario, mode == "fixed", launcher, Path(temporary), Path(temporary, f"{number}-{mode}")
                )
                outcome[mode][scenario.name] = played.symptom
            outcome["fell_back"] += [scenario.name] * bool(played.result.get("fell_back"))
            if played.symptom != RIGHT or played.result["fell_back"]:
                print(scenario.name, played.detail[-1200:], file=sys.stderr)
    print(json.dumps(outcome))


if __name__ == "__main__":
    main()
