"""What decides a large job: several writers, one huge tensor, and planning for many tensors and ranks.

python benchmarks/scale.py [writers] [tensor] [planning]
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from save import MIB, sample

from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup

LINK_BYTES_PER_SECOND = 50 * 10**6  # slow enough for two cores to keep four such links busy


def save_over_slow_links(setup):
    import workload

    import hfsavefix
    from hfsavefix.storage import appending

    class Throttled(appending.CachedFile):
        def write(self, data):
            done = time.perf_counter() + len(data) / LINK_BYTES_PER_SECOND
            super().write(data)
            time.sleep(max(done - time.perf_counter(), 0))

    appending.create = Throttled
    trainer, _ = workload.trained(setup, 0.5)
    return [[sample(lambda n=n: hfsavefix.save(trainer, "out", writers=n))[0] for n in (1, 4)] for _ in range(3)]


def save_one_huge_tensor(setup):
    import torch
    import transformers
    from torch.distributed.fsdp import fully_shard

    import hfsavefix

    sizes = {"hidden_size": 1024, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=250_000, **sizes))
    fully_shard(model).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.fill_(1)
    return sample(lambda: hfsavefix.save(model, "out"))[1]


def plan_as_the_publisher(tensors, ranks):
    """From DTensors to the schedule that the ranks agree on, with torch's fake process group."""
    import torch
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from hfsavefix.backends import claiming
    from hfsavefix.model import schedule
    from hfsavefix.options import Options
    from hfsavefix.ranks.session import Session
    from hfsavefix.saving.plan import dtypes, layout, planning

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mesh, shard = init_device_mesh("cpu", (ranks,)), torch.ones(1024 // ranks, 2048)
    model = torch.nn.ModuleList(torch.nn.Module() for _ in range(tensors // 100))
    for number in range(tensors):
        model[number // 100].register_buffer(f"t{number}", DTensor.from_local(shard, mesh, [Shard(0)]))
    started, alone = time.perf_counter(), Session(0, ranks)
    inventory = claiming.claim(model).inventory(model)
    plan = planning.shared_out(layout.as_named(dtypes.cast(inventory, None)), inventory, Options(), "", 64)
    schedule.agree_on([share.batches for share in plan.shares], inventory.weights, alone, tuple(range(64)))
    return time.perf_counter() - started


def main():
    parts = sys.argv[1:] or ["writers", "tensor", "planning"]
    with contextlib.closing(Launcher()) as launcher, tempfile.TemporaryDirectory(dir=".") as temporary:

        def call(function, setup=None, **arguments):
            return (
                launcher.call(f"scale:{function}", Path(temporary).absolute(), setup, 1800, **arguments)
                .checked()
                .results
            )

        if "writers" in parts:
            one, four = map(statistics.median, zip(*call("save_over_slow_links", Setup("fsdp2", 4))[0]))
            print(f"One writer {one:.1f} s, four {four:.1f} s: {one / four:.2f} times as fast", flush=True)
        for ranks in (2, 4) if "tensor" in parts else ():
            grew = [size // MIB for size in call("save_one_huge_tensor", Setup("fsdp2", ranks))]
            print(f"A tensor of 977 MiB on {ranks} ranks: +MiB by rank {grew}", flush=True)
        for tensors, ranks in ((10_000, 128), (10_000, 1024), (100_000, 128), (100_000, 1024)) * ("planning" in parts):
            (seconds,) = call("plan_as_the_publisher", tensors=tensors, ranks=ranks)
            print(f"Planning {tensors:,} tensors for {ranks:,} ranks: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
