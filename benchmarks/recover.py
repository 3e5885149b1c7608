"""`hfsavefix recover` beside `zero_to_fp32.py` and `accelerate merge-weights`, as whole commands, in one run.

    python benchmarks/recover.py [--scales 1 3 10]

Each is followed by a sync. Up to scale 3 all write float32; above it, bf16.
Linux only; it writes below the current folder.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workload

import hfsavefix
from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup

ONE_LAYER = 1 / 32  # a command's memory on this model is its imports


def write_checkpoint(setup, scale):
    hfsavefix.apply()
    workload.trained(setup, scale, train_all=scale <= workload.FLOAT32_UP_TO, save_strategy="steps", save_steps=1)


def timed(command, folder):
    os.sync()
    started = time.perf_counter()
    env = {**os.environ, "DS_ACCELERATOR": "cpu"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    process = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    os.sync()
    seconds = time.perf_counter() - started
    if status:
        raise RuntimeError(f"{command} failed with status {status}")
    shutil.rmtree(folder / "out")
    return seconds, usage.ru_maxrss // 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 3, 10])
    scales = parser.parse_args().scales
    checkpoint = "run/checkpoint-1"
    merge = [sys.executable, "-m", "accelerate.commands.merge", f"{checkpoint}/pytorch_model_fsdp_0", "out"]
    convert = [sys.executable, f"{checkpoint}/zero_to_fp32.py", checkpoint, "out", "--safe_serialization"]
    print("| Checkpoint | Size | Ours s | Theirs s | Ours / theirs | Ours +MiB | Theirs +MiB |\n" + "|---" * 7 + "|")
    with contextlib.closing(Launcher()) as launcher:
        for backend, theirs in (("fsdp2", merge), ("zero3", convert)):
            imports = []
            for scale in (ONE_LAYER, *scales):
                ours = [sys.executable, "-m", "hfsavefix", "recover", checkpoint, "out"]
                ours += ["--dtype", "float32"] if scale <= workload.FLOAT32_UP_TO else []
                with tempfile.TemporaryDirectory(dir=".") as temporary:
                    folder = Path(temporary).absolute()
                    launcher.call("recover:write_checkpoint", folder, Setup(backend), 1800, scale=scale).checked()
                    runs = [
                        [timed(command, folder) for command in (ours, theirs)]
                        for _ in range(3 if 1 <= scale <= workload.FLOAT32_UP_TO else 1)
                    ]
                seconds = [statistics.median(run[side][0] for run in runs) for side in (0, 1)]
                peaks = [max(run[side][1] for run in runs) for side in (0, 1)]
                imports = imports or peaks
                if scale != ONE_LAYER:
                    cells = [
                        backend,
                        f"{scale:g}x",
                        *(f"{value:.1f}" for value in seconds),
                        f"{seconds[0] / seconds[1]:.2f}",
                    ]
                    cells += [str(peak - floor) for peak, floor in zip(peaks, imports)]
                    print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
