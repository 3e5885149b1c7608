"""What `safe-checkpoint` adds to the time of a checkpoint, against one that is synced afterwards.

python benchmarks/checkpoint.py ddp fsdp2 zero3
"""

from __future__ import annotations

import argparse
import contextlib
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup

MODES = ("stock, then sync", "hfsavefix without safe-checkpoint, then sync", "hfsavefix")


def measure(setup: Setup, rounds: int) -> dict:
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
    seconds: dict[str, list[float]] = {mode: [] for mode in MODES}

    for mode in MODES * (rounds + 1):
        hfsavefix.revert()
        if "hfsavefix" in mode:
            hfsavefix.apply(skip=["safe-checkpoint"] if "without" in mode else [])
        dist.barrier()
        started = time.monotonic()
        trainer._save_checkpoint(trainer.model_wrapped, None)
        dist.barrier()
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
    args = parser.parse_args()
    with contextlib.closing(Launcher()) as launcher:
        for backend in args.backends:
            with tempfile.TemporaryDirectory() as folder:
                run = launcher.call("checkpoint:measure", Path(folder), Setup(backend), 900, rounds=args.rounds)
            result = run.checked().results[0]
            print(f"{backend}, {result['parameters']:,} parameters")
            for mode, times in result["seconds"].items():
                print(f"  {mode}: median {statistics.median(times):.3f} s ({min(times):.3f} to {max(times):.3f})")


if __name__ == "__main__":
    main()
