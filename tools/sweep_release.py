"""One run of the sweep, inside that release's environment: prints the stock and the fixed result of each scenario."""

import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.scenarios import RIGHT, SCENARIOS, play
from hfsavefix.selftest.setups import version


def run_as_known(setup, **arguments):
    """The sweep asks what would happen if this code were in the table."""
    from hfsavefix.formats.fingerprints import FAULTY
    from hfsavefix.selftest import scripts
    from hfsavefix.shim import pins

    pins.verdict = lambda fix: (FAULTY, [])
    return scripts.run(setup, **arguments)


def main():
    fixes = {"neuron-save"} if version("optimum-neuron") else {"ddp-unwrap", "fsdp-sharded", "load-best"}
    if (4, 37) <= version("transformers") < (4, 45) and "neuron-save" not in fixes:
        fixes.add("xla-fsdp")
    outcome = {"stock": {}, "fixed": {}}
    with tempfile.TemporaryDirectory() as temporary, contextlib.closing(Launcher()) as launcher:
        for number, scenario in enumerate(s for s in SCENARIOS if s.fix in fixes and not s.unavailable()):
            scenario = dataclasses.replace(scenario, runner="sweep_release:run_as_known")
            for mode, results in outcome.items():
                played = play(
                    scenario, mode == "fixed", launcher, Path(temporary), Path(temporary, f"{number}-{mode}")
                )
                results[scenario.name] = played.symptom
            if played.symptom != RIGHT:
                print(scenario.name, played.detail[-1200:], file=sys.stderr)
    print(json.dumps(outcome))


if __name__ == "__main__":
    main()
