"""A resume in another shape, beside one in the same shape and beside DeepSpeed's universal checkpoint, in one run.

    python benchmarks/resume.py [--scales 0.5 1]

The checkpoint is ZeRO-3's, from two ranks, in bf16 with AdamW. Linux only; it writes below the current folder.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from save import MIB, memory

from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup

SOURCE, CHECKPOINT = Setup("zero3"), "run/checkpoint-1"
UNIVERSAL = Setup("zero3", 4, deepspeed={"checkpoint": {"load_universal": True}})
TARGETS = (Setup("zero3", 4), Setup("zero2"), Setup("fsdp2"), Setup("single", 1))
SETTINGS = {"optim": "adamw_torch", "ignore_data_skip": True}


class LoadedError(Exception):
    pass


def write(setup, scale):
    import workload

    workload.trained(setup, scale, train_all=True, save_strategy="steps", save_steps=1, **SETTINGS)


def resume(setup, scale, fixed):
    """In a rank: the seconds in Trainer's loads, and how far memory peaked above what the loaded run holds."""
    import transformers.trainer
    import workload

    import hfsavefix

    if fixed:
        hfsavefix.apply()
    spans, extra = [], []

    def timed(load):
        def run(*args, **kwargs):
            workload.release_freed_memory()
            Path("/proc/self/clear_refs").write_text("5")
            before, started = memory("VmRSS"), time.perf_counter()
            load(*args, **kwargs)
            spans.append(time.perf_counter() - started)
            workload.release_freed_memory()
            extra.append(memory("VmHWM") - max(memory("VmRSS"), before))

        return run

    class Timed(transformers.Trainer):
        _load_from_checkpoint = timed(transformers.Trainer._load_from_checkpoint)

        def _load_optimizer_and_scheduler(self, checkpoint):
            timed(super()._load_optimizer_and_scheduler)(checkpoint)
            raise LoadedError

    transformers.trainer.deepspeed_load_checkpoint = timed(transformers.trainer.deepspeed_load_checkpoint)
    trainer, _ = workload.built(setup, scale, train_all=True, trainer_class=Timed, **SETTINGS)
    for parameter in trainer.model.parameters() if setup.backend == "single" else ():
        parameter.data.zero_()  # as from_pretrained would, touch the pages
    with contextlib.suppress(LoadedError):
        trainer.train(CHECKPOINT)
    return sum(spans), max(extra)


def to_universal(folder):
    checkpoint, started = folder / CHECKPOINT, time.perf_counter()
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    command += [
        "--input_folder",
        checkpoint / "global_step1",
        "--output_folder",
        checkpoint / "global_step1_universal",
    ]
    subprocess.run(command, check=True, capture_output=True, env={**os.environ, "DS_ACCELERATOR": "cpu"})
    return time.perf_counter() - started


def compare(launcher, folder, scale, with_universal):
    def load(setup, fixed):
        results = launcher.call("resume:resume", folder, setup, 900, scale=scale, fixed=fixed).checked().results
        return max(seconds for seconds, _ in results), max(extra for _, extra in results) // MIB

    launcher.call("resume:write", folder, SOURCE, 900, scale=scale).checked()
    os.sync()
    rows = {"the same shape, on stock": load(SOURCE, False)}
    rows.update({f"{setup.backend} on {setup.ranks}": load(setup, True) for setup in TARGETS})
    if with_universal:
        converting, (loading, extra) = to_universal(folder), load(UNIVERSAL, False)
        rows["zero3 on 4, by ds_to_universal"] = converting + loading, extra
    same = next(iter(rows.values()))[0]
    for name, (seconds, extra) in rows.items():
        print(f"| {scale:g}x | {name} | {seconds:.1f} | {seconds / same:.2f} | {extra} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scales", nargs="+", type=float, default=[0.5, 1])
    parser.add_argument("--universal", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    scales = args.scales
    print("| Size | Resumed in | Seconds | / same shape | +MiB |\n" + "|---" * 5 + "|")
    with contextlib.closing(Launcher()) as launcher:
        for scale in scales:
            with tempfile.TemporaryDirectory(dir=".") as folder:
                compare(
                    launcher, Path(folder).absolute(), scale, with_universal=scale == scales[-1] and args.universal
                )


if __name__ == "__main__":
    main()
