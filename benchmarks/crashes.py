"""Kills a random rank at a random moment of a checkpointing run, and restarts the run until it ends.

    python benchmarks/crashes.py --kills 100 ddp fsdp2 zero3

A run is right if it ends with the weights of the uninterrupted one. It checkpoints at every step and keeps one.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import hashlib
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

from hfsavefix.offline import resumability
from hfsavefix.selftest import scenarios
from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup

STEPS = 12
LAUNCHER_REACTS_IN_SECONDS = 0.1  # torchrun's own interval


def train(setup: Setup, base: str, fixed: bool, aim: bool, kill: tuple[int, int, float] | None) -> dict:
    """On each rank. `kill` is the rank, how many steps it lives, and for how many seconds of the next."""
    import transformers

    import hfsavefix
    from hfsavefix.selftest import resuming, training

    if fixed:
        hfsavefix.apply()
    opened, windows = [], []

    def open_window(args) -> None:
        if kill and len(opened) == kill[1]:
            # With no handler, SIGALRM ends a process as SIGKILL does, even in the middle of a write.
            delay = kill[2] + (args.process_index != kill[0]) * LAUNCHER_REACTS_IN_SECONDS
            signal.setitimer(signal.ITIMER_REAL, max(delay, 1e-6))
        opened.append(time.monotonic())

    class Killer(transformers.TrainerCallback):
        def on_step_begin(self, args, *_, **__):
            windows.extend(time.monotonic() - start for start in opened[-1:])
            if not aim:
                open_window(args)

        def on_step_end(self, args, *_, **__):
            if aim:
                open_window(args)

    trainer = resuming.build(setup, base, max_steps=STEPS, save_steps=1, save_total_limit=1)
    trainer.add_callback(Killer())
    Path("run").mkdir(exist_ok=True)
    try:
        trainer.train(resume_from_checkpoint=True)
    except ValueError as error:  # as a script does that must also make its first start
        if "No valid checkpoint" not in str(error) and "no complete checkpoint" not in str(error):
            raise
        trainer.train()
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert training.is_sharded(trainer, base) == (setup.backend != "ddp")
    digest = hashlib.sha256()
    for parameter in trainer.model.parameters():
        digest.update(getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", parameter)).detach().numpy())
    return {"weights": digest.hexdigest(), "window": statistics.median(windows or [0])}


def crash(
    launcher: Launcher, workspace: Path, setup: Setup, fixed: bool, kills: int, seed: int, aim: bool
) -> collections.Counter:
    """Whole runs, until there have been at least `kills` kills."""
    base, chance, counts = (
        scenarios.base_model(launcher, workspace, setup.model),
        random.Random(seed),
        collections.Counter(),
    )

    def start(folder: str, kill: tuple | None):
        return launcher.call("crashes:train", Path(folder), setup, base=base, fixed=fixed, aim=aim, kill=kill)

    with tempfile.TemporaryDirectory(dir=workspace) as folder:
        through = start(folder, None).checked().results
    while counts["kills"] < kills:
        with tempfile.TemporaryDirectory(dir=workspace) as folder:
            while True:
                kill = chance.randrange(setup.ranks), chance.randrange(4), chance.uniform(0, through[0]["window"])
                run = start(folder, kill if counts["kills"] < kills else None)
                if -signal.SIGALRM not in run.codes:
                    break
                judgement = resumability.of(Path(folder, "run"))
                counts.update({"kills": 1, "kills that tore a checkpoint": bool(judgement and judgement.remarks)})
        if run.codes != [0] * setup.ranks:
            counts["runs that cannot resume"] += 1
            if fixed:
                print(*run.logs, sep="\n")
        elif [rank["weights"] for rank in run.results] != [rank["weights"] for rank in through]:
            counts["runs with other weights"] += 1
        else:
            counts["right runs"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--aim", action="store_true", help="kill only between one step's end and the next one's start")
    parser.add_argument("--modes", nargs="+", choices=["hfsavefix", "stock"], default=["hfsavefix", "stock"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as workspace, contextlib.closing(Launcher()) as launcher:
        for backend in args.backends:
            for mode in args.modes:
                counts = crash(
                    launcher, Path(workspace), Setup(backend), mode != "stock", args.kills, args.seed, args.aim
                )
                print(backend, mode, dict(counts), flush=True)


if __name__ == "__main__":
    main()
