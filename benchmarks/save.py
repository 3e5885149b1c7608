"""Time and extra memory of `save_model`: ours, stock's working path, and a raw write of as many bytes, in one run.

    python benchmarks/save.py [--scales 1 10] [--ranks 2 4] [--backends fsdp1 fsdp2 zero3 single] [--json FILE]

Linux only. It writes below the current folder, so run it on the disk that you care about.
"""

import argparse
import contextlib
import gc
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup

MIB = 2**20


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(setup, scale, repeats, page_cache):
    import torch.distributed as dist
    import workload

    import hfsavefix
    from hfsavefix.frontends import backend
    from hfsavefix.storage import appending

    if page_cache:
        appending.create = appending.CachedFile
    trainer, largest = workload.trained(setup, scale)
    model_bytes = sum(spec.nbytes for spec in backend.source_of(trainer).specs.values())
    is_writer = trainer.is_world_process_zero()
    barrier = dist.barrier if dist.is_initialized() else lambda: None
    block, sizes = os.urandom(16 * MIB), {}

    def write(path, size):
        with open(path, "wb") as file:
            for start in range(0, size, len(block)):
                file.write(memoryview(block)[: size - start])

    def raw():
        if is_writer:
            os.mkdir("out")
            write("out/raw", sizes["ours"])

    def warm_free_memory():
        """A virtual machine gives idle memory back to its host. Taking it again would slow stock most of all."""
        if is_writer:
            write("warm", int(1.25 * model_bytes * (2 if setup.ranks > 1 else 1)))  # stock's copy, and its file
            os.unlink("warm")

    samples = {"ours": [], "stock": [], "raw": []}
    for _ in range(repeats):
        for mode, results in samples.items():
            hfsavefix.apply() if mode == "ours" else hfsavefix.revert()
            gc.collect()
            workload.release_freed_memory()  # or memory that was freed earlier would hide the growth
            warm_free_memory()
            os.sync()
            Path("/proc/self/clear_refs").write_text("5")
            before = memory("VmRSS")
            barrier()
            started = time.perf_counter()
            raw() if mode == "raw" else trainer.save_model("out")
            if is_writer:
                os.sync()
            barrier()
            results.append((time.perf_counter() - started, memory("VmHWM") - before))
            if is_writer:
                sizes[mode] = sum(path.stat().st_size for path in Path("out").iterdir())
                shutil.rmtree("out")
    return {"samples": samples, "sizes": sizes, "largest": largest}


def start_up(first):
    code = f"{first}; import time; t = time.time(); import hfsavefix; hfsavefix.apply(); print(time.time() - t)"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code], env=env)) for _ in range(9))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 10])
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--backends", nargs="+", default=["fsdp1", "fsdp2", "zero3", "single"])
    parser.add_argument("--model", choices=["llama", "mixtral"], default="llama")
    parser.add_argument("--repeats", type=int, help="default: five, or one for a sharded model above 1x")
    parser.add_argument("--page-cache", action="store_true", help="write ours as on a network mount, not directly")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--start-up", action="store_true", help="time `import hfsavefix; hfsavefix.apply()` instead")
    args = parser.parse_args()
    if args.start_up:
        print(f"import and apply() in a bare interpreter: {start_up('pass') * 1000:.0f} ms")
        print(f"after importing Trainer: {start_up('from transformers import Trainer') * 1000:.0f} ms")
        return
    print(
        "| Backend | Ranks | Size | MiB | Ours s | Stock s | Raw s | Ours / stock | Ours / raw "
        "| Ours +MiB | Bound | Stock +MiB |"
    )
    print("|---" * 12 + "|")
    rows = []
    stock_works = {
        "fsdp": {"state_dict_type": "FULL_STATE_DICT"},
        "zero": {"stage3_gather_16bit_weights_on_model_save": True},
    }
    with contextlib.closing(Launcher()) as launcher:
        for scale, backend in ((scale, backend) for scale in args.scales for backend in args.backends):
            for ranks in [1] if backend == "single" else args.ranks:
                with tempfile.TemporaryDirectory(dir=".") as folder:
                    setup = Setup(backend, ranks=ranks, model=args.model, **stock_works)
                    repeats = args.repeats or (5 if scale <= 1 or ranks == 1 else 1)
                    job = {"scale": scale, "repeats": repeats, "page_cache": args.page_cache}
                    run = launcher.call("save:measure", Path(folder).absolute(), setup, 1800, **job)
                if -signal.SIGKILL in run.codes:
                    print(f"| {backend} | {ranks} | {scale:g}x | a rank was killed: out of memory? |", flush=True)
                    continue
                results = run.checked().results
                samples = results[0]["samples"]
                seconds = {mode: statistics.median(time for time, _ in samples[mode]) for mode in samples}
                extra = {mode: max(grew for r in results for _, grew in r["samples"][mode]) // MIB for mode in samples}
                size, bound = results[0]["sizes"]["ours"] // MIB, 128 + 3 * results[0]["largest"] // MIB
                row = {"backend": backend, "ranks": ranks, "scale": scale}
                rows.append({**row, "seconds": seconds, "extra_mib": extra, "samples": samples})
                cells = [backend, ranks, f"{scale:g}x", size, *(f"{value:.2f}" for value in seconds.values())]
                cells += [f"{seconds['ours'] / seconds[other]:.2f}" for other in ("stock", "raw")]
                print("| " + " | ".join(map(str, [*cells, extra["ours"], bound, extra["stock"]])) + " |", flush=True)
    if args.json:
        args.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
