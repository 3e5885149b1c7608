"""The mirror's speed, in one run: transfers beside s5cmd, the time that training is blocked, and reads from the store.

    python benchmarks/mirror.py [--only transfers blocking reads]

The store is a MinIO behind a proxy, both on loopback. MinIO and s5cmd come from conda-forge unless they are installed.
Linux only. It writes below the current folder, which stands for the fast one.
"""

import argparse
import asyncio
import contextlib
import filecmp
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from save import MIB, memory, write_raw

from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup
from hfsavefix.storage import disk

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

CHECKPOINT = "checkpoint-1"
# The sizes in MiB. s5cmd takes all files at once, and up to five parts of 50 MiB of each.
SHAPES = {
    "One process": {"model.safetensors": 250, "optimizer.pt": 500},
    "Eight ranks": {
        f"{kind}-{rank}.pt": size for rank in range(8) for kind, size in {"model": 32, "optim": 64}.items()
    },
}
SLOWER = 10  # times: the slow place, against the fast folder


def s5cmd(program, env, source, target):
    """Copies a folder with the default settings, and returns the seconds that took."""
    started = time.perf_counter()
    command = [program, "--log", "error", "--endpoint-url", env["AWS_ENDPOINT_URL"], "cp", f"{source}/*", f"{target}/"]
    subprocess.run(command, env={**env, "AWS_REGION": "us-east-1"}, check=True, timeout=600)
    return time.perf_counter() - started


def transfer(direction, mirror, env):
    """In a rank: returns the seconds of an upload or fetch, and the growth of peak memory, which includes s3fs."""
    import workload

    from hfsavefix.checkpoints import record as records
    from hfsavefix.mirror import copies, fetching
    from hfsavefix.mirror.outgoing import Outgoing
    from hfsavefix.mirror.shares import Shares
    from hfsavefix.mirror.store import Store
    from hfsavefix.mirror.uploads import Destination, Upload

    os.environ.update(env)
    workload.release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before, store = memory("VmRSS"), Store(mirror)
    store.contents()  # as every run does before it trains
    started = time.perf_counter()
    if direction == "upload":
        sizes = {path.name: path.stat().st_size for path in Path("source").iterdir()}
        shares = Shares(records.as_json(records.Record(nonces=[records.new_id()], files=sizes)), {0: list(sizes)})
        outgoing = Outgoing(Path("source"), sizes, Path())
        Upload(store, Destination(CHECKPOINT, records.new_id()), shares, 0, outgoing).run()
    else:
        copy = copies.read(store, CHECKPOINT)
        fetching.download(store, copy, copy.files, Path("fetched"))
    return time.perf_counter() - started, memory("VmHWM") - before


def train(setup, scale, checkpoints, pause, mirror, env, stock=False, copy_with=None, waits_for_uploads=False):
    """In a rank: returns the seconds for which each checkpoint has blocked training, its size, and the peak memory.

    Stock cannot write to a bucket. So its checkpoint is copied there `copy_with` s5cmd, and only the copy is counted.
    """
    import transformers
    import workload

    import hfsavefix
    from hfsavefix.formats.checkpoints import RECORD
    from hfsavefix.mirror.store import Store

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            if not ended:
                return
            blocked.append(time.perf_counter() - ended[-1])
            folder = Path(f"run/checkpoint-{state.global_step}")
            sizes.append(sum(path.stat().st_size for path in folder.iterdir()))
            if len(blocked) == checkpoints:
                args.save_strategy = "no"  # the last step only ends the last measurement
            if copy_with:
                blocked[-1] = s5cmd(copy_with, env, folder, f"{mirror}/stock")
            else:
                time.sleep(pause)  # as for the steps on a GPU between two checkpoints
            while waits_for_uploads and RECORD not in Store(mirror).contents(folder.name).sizes:
                time.sleep(0.5)  # as when checkpoints are minutes apart

        def on_step_end(self, *_, **__):
            ended.append(time.perf_counter())

    os.environ.update(env)
    if not stock:
        hfsavefix.apply(mirror=mirror)
    blocked, ended, sizes = [], [], []
    settings = {"optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer, _ = workload.built(setup, scale, train_all=True, max_steps=checkpoints + 1, **settings)
    trainer.add_callback(Clock())
    trainer.add_callback(workload.Randomise(trainer))
    trainer.train()
    return blocked, sizes[-1], memory("VmHWM")


def train_a_tiny_model(setup, checkpoints, mirror, env):
    """In a rank: keeps a checkpoint of every step."""
    import transformers

    import hfsavefix
    from hfsavefix.selftest import training

    os.environ.update(env)
    hfsavefix.apply(mirror=mirror, auto_resume=True)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1024, use_cache=False, **sizes))
    training.build(setup, "", model=model, max_steps=checkpoints, save_strategy="steps", save_steps=1).train()


class Bench:
    def __init__(self, folder, launcher, minio, options):
        self.folder, self.launcher, self.minio, self.options = folder, launcher, minio, options
        self.s5cmd = shutil.which("s5cmd") or asyncio.run(self._fetched("s5cmd"))

    async def _fetched(self, name):
        import rattler

        packages = await rattler.solve(["conda-forge"], [name], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(packages, self.folder / name, show_progress=False)
        return str(self.folder / name / "bin" / name)

    @contextlib.contextmanager
    def bucket(self, **limits):
        from support import proxy, stores

        with contextlib.closing(proxy.Proxy(self.minio, **limits)) as server:
            yield stores.Bucket(server)

    def call(self, function, setup=None, **arguments):
        os.sync()
        return self.launcher.call(f"mirror:{function}", self.folder, setup, 900, **arguments).checked().results[0]

    def transfers(self):
        print(f"\nTransfers, at {self.options.rate} MiB/s for each connection\n")
        print_header("Checkpoint", "Files", "MiB", "Direction", "Ours s", "s5cmd s", "/ s5cmd", "Our extra MiB")
        source, fetched = self.folder / "source", self.folder / "fetched"
        for shape, sizes in SHAPES.items():
            source.mkdir()
            for name, size in sizes.items():
                write_raw(source / name, size * MIB)
            with self.bucket(bytes_per_second=self.options.rate * MIB) as bucket:
                remote = f"{bucket.url}/s5cmd"
                for direction, ends in {"upload": (source, remote), "fetch": (remote, self.folder / "peer")}.items():
                    ours, grew = self.call("transfer", direction=direction, **bucket.options)
                    theirs = s5cmd(self.s5cmd, bucket.env, *ends)
                    times = f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"
                    print_row(shape, len(sizes), sum(sizes.values()), direction, *times, grew // MIB)
            assert filecmp.cmpfiles(source, fetched, sizes, shallow=False)[0] == list(sizes)
            for folder in (source, fetched, self.folder / "peer"):
                shutil.rmtree(folder)

    def blocking(self):
        fast = statistics.median(self._speed_of_the_folder() for _ in range(5))
        print(f"\nBlocked training: the folder takes {fast / MIB:.0f} MiB/s, the store {fast / SLOWER / MIB:.0f}\n")
        print_header("Checkpoint", "MiB", "Blocked s", "/ first row", "/ least", "Peak MiB")
        job = {name: getattr(self.options, name) for name in ("scale", "checkpoints", "pause")}
        with self.bucket(bytes_per_second_in_all=fast / SLOWER) as bucket:
            rows = {
                "Stock, to the slow store": {**bucket.options, "stock": True, "copy_with": self.s5cmd},
                "Stock, to the folder, not synced": {"mirror": None, "env": {}, "stock": True},
                "Ours, to the folder": {"mirror": None, "env": {}},
                "Ours, mirrored to the slow store": {**bucket.options, "waits_for_uploads": True},
                "The same, while the last upload is still under way": {**bucket.options, "mirror": f"{bucket.url}-2"},
            }
            medians = []
            for name, settings in rows.items():
                blocked, size, peak = self.call("train", Setup("single", 1), **{**job, **settings})
                medians.append(statistics.median(blocked))
                spread = f"{medians[-1]:.2f} ({min(blocked):.2f} to {max(blocked):.2f})"
                least = size / (fast / SLOWER)
                ratios = f"{medians[-1] / medians[0]:.2f}", f"{medians[-1] / least:.2f}"
                print_row(name, size // MIB, spread, *ratios, peak // MIB)
                shutil.rmtree(self.folder / "run")
        print(f"\nThe least that the store's limit allows is {least:.2f} s. A busy CPU makes the first row take more.")

    def _speed_of_the_folder(self, size=512 * MIB):
        """Returns the bytes per second of a plain write that is synced."""
        os.sync()
        started = time.perf_counter()
        write_raw(self.folder / "raw", size)
        disk.sync(self.folder / "raw")
        seconds = time.perf_counter() - started
        (self.folder / "raw").unlink()
        return size / seconds

    def reads(self):
        print("\nReads from the store: GET and HEAD requests, which include listings\n")
        print_header("Checkpoints", "While training", "To resume on an empty disk")
        for checkpoints in (5, 50):
            with self.bucket() as bucket:
                counts, requests = [], bucket.server.requests
                for _ in ("train", "resume"):
                    requests.clear()
                    self.call("train_a_tiny_model", Setup("single", 1), checkpoints=checkpoints, **bucket.options)
                    counts.append(requests["GET"] + requests["HEAD"])
                    shutil.rmtree(self.folder / "run")
                assert len(bucket.names("checkpoint-*")) == checkpoints
            print_row(checkpoints, *counts)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*names):
    print_row(*names)
    print("|---" * len(names) + "|")


def main():
    from support import stores

    figures = ["transfers", "blocking", "reads"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=figures, default=figures)
    parser.add_argument("--rate", type=float, default=5, help="MiB/s of each connection, for the transfers")
    parser.add_argument("--scale", type=float, default=0.1, help="of the model whose checkpoints block training")
    parser.add_argument("--checkpoints", type=int, default=3)
    parser.add_argument("--pause", type=float, default=1, help="seconds of training between two checkpoints")
    parser.add_argument("--store", default="/dev/shm", help="for MinIO's data, 6 GiB: not on the fast folder's disk")
    options = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="."))).absolute()
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.store))).absolute()
        (folder / "minio").mkdir()
        (root / "env").symlink_to(folder / "minio")  # /dev/shm may not allow programs to run
        launcher = stack.enter_context(contextlib.closing(Launcher()))
        bench = Bench(folder, launcher, stack.enter_context(contextlib.closing(stores.Minio(root))), options)
        for figure in options.only:
            getattr(bench, figure)()


if __name__ == "__main__":
    main()
