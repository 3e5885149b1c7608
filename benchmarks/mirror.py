"""How long checkpoints block training, with and without a mirror, in one run.

    python benchmarks/mirror.py [--scale 0.1]

It uses a plain folder, and a MinIO on loopback as the tests do. Linux only; it writes below the current folder.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from save import MIB, memory

from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup


def measure(setup, scale, checkpoints, pause, mirror, env):
    """The seconds between a step's end and the next one's start, and the peak memory."""
    import transformers
    import workload

    import hfsavefix

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            blocked.extend(time.perf_counter() - each for each in ended[-1:])
            time.sleep(pause * bool(ended))  # as for the steps on a GPU between two checkpoints

        def on_step_end(self, *_, **__):
            ended.append(time.perf_counter())

    os.environ.update(env)
    hfsavefix.apply(mirror=mirror)
    blocked, ended = [], []
    settings = {"optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer, _ = workload.built(setup, scale, train_all=True, max_steps=checkpoints + 1, **settings)
    trainer.add_callback(Clock())
    trainer.add_callback(workload.Randomise(trainer))
    trainer.train()
    return blocked, memory("VmHWM"), sum(path.stat().st_size for path in Path("run").rglob("*"))


def main():
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support import stores

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=0.1)
    parser.add_argument("--checkpoints", type=int, default=11)
    parser.add_argument("--pause", type=float, default=3, help="seconds of training between two checkpoints")
    job = vars(parser.parse_args())
    print("| Mirror | MiB | Blocked s | / none | Peak MiB |\n" + "|---" * 5 + "|")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="."))).absolute()
        launcher = stack.enter_context(contextlib.closing(Launcher()))
        bucket = stores.Bucket(stack.enter_context(contextlib.closing(stores.Minio(folder))))
        medians = []
        for name, store in {"None": None, "A folder": stores.Folder(folder), "MinIO": bucket}.items():
            options = store.options if store else {"mirror": None, "env": {}}
            run = launcher.call("mirror:measure", folder, Setup("single", 1), 900, **job, **options)
            blocked, peak, size = run.checked().results[0]
            medians.append(statistics.median(blocked))
            spread = f"{medians[-1]:.2f} ({min(blocked):.2f} to {max(blocked):.2f})"
            print(
                f"| {name} | {size // MIB} | {spread} | {medians[-1] / medians[0]:.2f} | {peak // MIB} |", flush=True
            )
            shutil.rmtree(folder / "run")


if __name__ == "__main__":
    main()
