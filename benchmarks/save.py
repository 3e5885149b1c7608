"""Time and extra memory of `save_model`: ours, stock's working path, and a raw write of as many bytes, in one run.

    python benchmarks/save.py [--scales 1 10] [--ranks 2 4] [--backends fsdp1 fsdp2 zero3 tensor expert single]

Under FSDP2, torch's HuggingFaceStorageWriter is a peer. `--release CHECKOUT` adds another release of hfsavefix.
Linux only. It writes below the current folder, so run it on the disk that you care about.
"""

import argparse
import contextlib
import gc
import importlib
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
BLOCK = os.urandom(16 * MIB)


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def sample(save, warm_bytes=0):
    """In a rank: the seconds to a synced folder `out`, the growth of peak memory, and the folder's size."""
    import torch.distributed as dist
    import workload

    is_first = not dist.is_initialized() or dist.get_rank() == 0
    barrier = dist.barrier if dist.is_initialized() else lambda: None
    gc.collect()
    workload.release_freed_memory()  # or memory that was freed earlier would hide the growth
    if is_first and warm_bytes:  # a virtual machine gives idle memory back to its host, and taking it again is slow
        write_raw("warm", warm_bytes)
        os.unlink("warm")
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    barrier()
    started = time.perf_counter()
    save()
    if is_first:
        os.sync()
    barrier()
    seconds, grew, size = time.perf_counter() - started, memory("VmHWM") - before, 0
    if is_first:
        size = sum(path.stat().st_size for path in Path("out").iterdir())
        shutil.rmtree("out")
    return seconds, grew, size


def write_raw(path, size):
    with open(path, "wb") as file:
        for start in range(0, size, len(BLOCK)):
            file.write(memoryview(BLOCK)[: size - start])


@contextlib.contextmanager
def other_release(checkout, modules):
    """Imports of hfsavefix give that release's modules."""

    def taken_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "hfsavefix"}

    ours = taken_out()
    sys.modules.update(modules)
    sys.path.insert(0, checkout)
    yield importlib.import_module("hfsavefix")
    sys.path.remove(checkout)
    modules.update(taken_out())
    sys.modules.update(ours)


def measure(setup, scale, repeats, page_cache, release, without):
    import torch.distributed.checkpoint as dcp
    import workload

    import hfsavefix
    from hfsavefix.storage import appending

    if page_cache:
        appending.create = appending.CachedFile
    trainer, model_bytes = workload.trained(setup, scale)
    modules = {}

    def raw():
        if trainer.is_world_process_zero():
            os.mkdir("out")
            write_raw("out/raw", model_bytes)

    def peer():
        writer = dcp.HuggingFaceStorageWriter("out", save_distributed=True, enable_consolidation=True)
        dcp.save(trainer.model.state_dict(), storage_writer=writer)

    def earlier():
        with other_release(release, modules) as other:
            other.save(trainer, "out")

    modes = {"ours": lambda: hfsavefix.save(trainer, "out"), "stock": lambda: trainer.save_model("out"), "raw": raw}
    modes.update({"peer": peer} if setup.backend == "fsdp2" else {})
    modes.update({"release": earlier} if release and setup.backend != "distributed" else {})
    modes = {mode: save for mode, save in modes.items() if mode not in without}
    warm_bytes = int(1.25 * model_bytes * (2 if setup.ranks > 1 else 1)) * ("stock" in modes)  # its copy and its file
    rounds = [{mode: sample(save, warm_bytes) for mode, save in modes.items()} for _ in range(repeats)]
    return {mode: [each[mode] for each in rounds] for mode in modes}


def setup_of(backend, ranks, model):
    if backend in ("tensor", "expert"):
        sizes = {"tp_size": ranks, "ep_size": ranks if backend == "expert" else 1}
        return Setup("distributed", ranks, model="mixtral" if backend == "expert" else model, parallel=sizes)
    stock_works = {
        "fsdp": {"state_dict_type": "FULL_STATE_DICT"},
        "zero": {"stage3_gather_16bit_weights_on_model_save": True},
    }
    return Setup(backend, ranks, model=model, **stock_works)


def start_up(first):
    code = f"{first}; import time; t = time.time(); import hfsavefix; hfsavefix.apply(); print(time.time() - t)"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code], env=env)) for _ in range(9))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 10])
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--backends", nargs="+", default=["fsdp1", "fsdp2", "zero3", "tensor", "expert", "single"])
    parser.add_argument("--model", choices=["llama", "mixtral"], default="llama")
    parser.add_argument("--repeats", type=int, help="default: five, or one for a sharded model above 1x")
    parser.add_argument("--page-cache", action="store_true", help="write ours as on a network mount, not directly")
    parser.add_argument("--without", nargs="+", default=[], choices=["stock", "raw", "peer"])
    parser.add_argument("--release", metavar="CHECKOUT", type=os.path.abspath)
    parser.add_argument("--start-up", action="store_true", help="time `import hfsavefix; hfsavefix.apply()` instead")
    args = parser.parse_args()
    if args.start_up:
        print(f"import and apply() in a bare interpreter: {start_up('pass') * 1000:.0f} ms")
        print(f"after importing Trainer: {start_up('from transformers import Trainer') * 1000:.0f} ms")
        return
    others = ("stock", "raw", "peer", "release")
    columns = ["Backend", "Ranks", "Size", "MiB", "Ours s", *(f"/ {mode}" for mode in others)]
    columns += [f"{mode} +MiB" for mode in ("Ours", "Stock", "Peer", "Release")]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    with contextlib.closing(Launcher()) as launcher:
        for scale, backend in ((scale, backend) for scale in args.scales for backend in args.backends):
            for ranks in [1] if backend == "single" else args.ranks:
                with tempfile.TemporaryDirectory(dir=".") as folder:
                    repeats = args.repeats or (5 if scale <= 1 or ranks == 1 else 1)
                    job = {"scale": scale, "repeats": repeats, "page_cache": args.page_cache, "release": args.release}
                    job["without"] = args.without
                    setup = setup_of(backend, ranks, args.model)
                    run = launcher.call("save:measure", Path(folder).absolute(), setup, 1800, **job)
                if -signal.SIGKILL in run.codes:
                    print(f"| {backend} | {ranks} | {scale:g}x | a rank was killed: out of memory? |", flush=True)
                    continue
                results = run.checked().results
                seconds = {mode: statistics.median(each[0] for each in found) for mode, found in results[0].items()}
                extra = {mode: max(each[1] for result in results for each in result[mode]) // MIB for mode in seconds}
                cells = [backend, ranks, f"{scale:g}x", results[0]["ours"][0][2] // MIB, f"{seconds['ours']:.2f}"]
                cells += [f"{seconds['ours'] / seconds[mode]:.2f}" if mode in seconds else "" for mode in others]
                cells += [extra.get(mode, "") for mode in ("ours", "stock", "peer", "release")]
                print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
