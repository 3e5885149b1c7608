"""What `safe-checkpoint` adds to the time of a checkpoint, against one that is synced afterwards.

python benchmarks/checkpoint.py ddp fsdp2 zero3

`--release CHECKOUT` adds another release of hfsavefix.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from save import other_release

from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup

MODES = ("stock, then sync", "hfsavefix without safe-checkpoint, then sync", "hfsavefix")


def measure(setup: Setup, rounds: int, release: str | None) -> dict:
    """On each rank. The modes take turns, so that all of them meet the same disk."""
    import torch.distributed as dist
    import transformers

    import hfsavefix
    from hfsavefix.selftest import training
    from hfsavefix.storage import disk

    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4096, use_cache=False, **sizes))
    parameters = model.num_parameters()
    hfsavefix.apply()
    trainer = training.build(setup, "", model=model, max_steps=1, optim="adamw_torch")
    trainer.train()
    modes, modules = (*MODES, "the other release") if release else MODES, {}
    seconds: dict[str, list[float]] = {mode: [] for mode in modes}

    for mode in modes * (rounds + 1):
        hfsavefix.revert()
        with other_release(release, modules) if "release" in mode else contextlib.nullcontext(hfsavefix) as package:
            if "stock" not in mode:
                package.apply(skip=["safe-checkpoint"] if "without" in mode else [])
            dist.barrier()
            started = time.monotonic()
            trainer._save_checkpoint(trainer.model_wrapped, None)
            dist.barrier()
            package.revert()
        if dist.get_rank() == 0:
            for path in Path("run").rglob("*") if "sync" in mode else ():
                disk.sync(path)
            seconds[mode].append(time.monotonic() - started)
            shutil.rmtree("run")
    return {"parameters": parameters, "seconds": {mode: times[1:] for mode, times in seconds.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--release", metavar="CHECKOUT", type=os.path.abspath)
    args = parser.parse_args()
    with contextlib.closing(Launcher()) as launcher:
        for backend in args.backends:
            with tempfile.TemporaryDirectory() as folder:
                run = launcher.call(
                    "checkpoint:measure", Path(folder), Setup(backend), 900, rounds=args.rounds, release=args.release
                )
            result = run.checked().results[0]
            print(f"{backend}, {result['parameters']:,} parameters")
            for mode, times in result["seconds"].items():
                print(f"  {mode}: median {statistics.median(times):.3f} s ({min(times):.3f} to {max(times):.3f})")


if __name__ == "__main__":
    main()
