"""How tensors travel: in pieces, in matching collectives, and at a cost that suits 1,024 ranks."""

import collections
import contextlib
import itertools
import math
import threading

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Lab, trained, version, warnings_in

import hfsavefix
from hfsavefix.formats.tensors import Spec
from hfsavefix.model import fetching, pieces, schedule, tensors
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Chunk, Cut, Weight
from hfsavefix.options import Options
from hfsavefix.ranks.session import Session
from hfsavefix.ranks.store import StoreSession
from hfsavefix.saving.plan import dtypes, layout, planning
from hfsavefix.selftest import training
from hfsavefix.selftest.launcher import Launcher
from hfsavefix.selftest.setups import Setup

needs_new_torch = pytest.mark.skipif(version("torch") < (2, 9), reason="needs torch 2.9")
BOTH_TRANSFERS = pytest.mark.parametrize("devices_that_send", [["cpu"], []], ids=["sends", "reduce"])


@st.composite
def grids(draw):
    shape = tuple(draw(st.lists(st.integers(1, 5), max_size=3)))
    edges = [sorted({0, size, *draw(st.sets(st.integers(0, size)))}) for size in shape]
    boxes = itertools.product(*(zip(axis, axis[1:]) for axis in edges))
    return shape, [Chunk(tuple(a for a, _ in box), tuple(b - a for a, b in box), 0) for box in boxes]


@settings(derandomize=True, deadline=None, database=None)
@given(grids(), st.data())
def test_any_piece_is_put_together_from_any_chunks(grid, data):
    shape, chunks = grid
    whole = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, whole.numel())) for _ in range(2))
    flat = torch.full((stop - start,), -1)
    for number, within, target in pieces.overlaps(pieces.Piece("", start, stop, "int64"), flat, shape, chunks):
        target.copy_(whole[chunks[number].box][within])
    assert flat.tolist() == list(range(start, stop))


@settings(derandomize=True, deadline=None, database=None)
@given(grids(), st.data())
def test_chunks_must_tile_their_tensor(grid, data):
    shape, chunks = grid
    Cut(shape, tuple(chunks))
    lost, doubled = (data.draw(st.sampled_from(chunks)) for _ in range(2))
    if lost != doubled:
        with pytest.raises(ValueError, match="do not make up"):
            Cut(shape, (doubled, *(chunk for chunk in chunks if chunk != lost)))


def save_every_placement(setup, base, devices_that_send):
    import safetensors.torch
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard

    from hfsavefix.backends import claiming

    square, line = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")), init_device_mesh("cpu", (4,))
    choices = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)]
    layouts = [(square, pair) for pair in itertools.product(choices, repeat=2)]
    layouts += [(mesh, [choice]) for mesh in (line, square["a"], square["b"]) for choice in choices]
    model, expected, random = torch.nn.Module(), {}, torch.Generator().manual_seed(0)
    for number, (shape, (mesh, placements)) in enumerate(itertools.product([(16, 36), (10, 7), (1, 3)], layouts)):
        is_nested = len(placements) == 2 and len({getattr(p, "dim", None) for p in placements}) == 1
        is_fsdp_over_tensor = shape == (16, 36) and list(placements) == [choices[3], Shard(0)]
        if is_nested and any(isinstance(p, _StridedShard) for p in placements) and not is_fsdp_over_tensor:
            continue  # left to torch, which cannot gather most of them
        whole = expected[f"t{number}"] = torch.randn(shape, generator=random)
        model.register_buffer(f"t{number}", distribute_tensor(whole, mesh, placements, src_data_rank=None))
    model.register_buffer("partial", type(model.t0).from_local(torch.ones(3), line, [Partial()]))
    expected["partial"] = torch.full((3,), 4.0)
    weights = claiming.claim(model).weights.values()
    planning.BATCH_BYTES, fetching.DEVICES_THAT_SEND = 900, devices_that_send
    hfsavefix.save(training.build(setup, base, model=model), "saved")
    torch.testing.assert_close(safetensors.torch.load_file("saved/model.safetensors"), expected, atol=0, rtol=0)
    return len(weights), sum(weight.gather is not None for weight in weights)


@needs_new_torch
@pytest.mark.slow
@BOTH_TRANSFERS
def test_every_placement_on_several_meshes_equals_what_torch_distributed(lab, devices_that_send):
    run = lab.run(save_every_placement, Setup("ddp", ranks=4), devices_that_send=devices_that_send)
    count, left_to_torch = run.results[0]
    assert count > 100 and left_to_torch == 1
    (warning,) = warnings_in(run.logs[0])
    assert "only torch can read" in warning


def save_under_the_debug_wrapper(setup, base):
    hfsavefix.apply(writers=setup.ranks, max_shard_size="9KB")
    planning.BATCH_BYTES = 3000
    trainer = trained(setup, base)
    assert "Wrapper" in type(dist.group.WORLD._get_backend(torch.device("cpu"))).__name__
    for name in ("new_group", "send", "recv"):
        setattr(dist, name, None)
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@needs_new_torch
@pytest.mark.slow
def test_collectives_match_in_order_and_shape(workspace, tmp_path):
    hybrid = Setup("fsdp1", 4, ranks_per_node=2, fsdp={"strategy": "hybrid_shard"})
    with contextlib.closing(Launcher(env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})) as launcher:
        for setup in (Setup("fsdp2", 3), hybrid):
            lab = Lab(launcher, workspace, tmp_path / setup.backend)
            lab.run(save_under_the_debug_wrapper, setup)
            lab.assert_loads_as_live(setup)


def count_what_travels(setup, base):
    trainer, moved, transfer = trained(setup, base), collections.Counter(), dist.batch_isend_irecv

    def counting(messages):
        for message in messages:
            moved[message.op.__name__] += message.tensor.nbytes
        return transfer(messages)

    dist.batch_isend_irecv = counting
    hfsavefix.save(trainer, "saved")
    training.record_logits(trainer, setup)
    return {**moved, "held": sum(parameter.nbytes for parameter in trainer.model.parameters())}


@pytest.mark.slow
def test_each_byte_moves_once(lab):
    setup = Setup("fsdp1", 4)
    writer, *others = lab.run(count_what_travels, setup).results
    assert all(each["isend"] == each["held"] and "irecv" not in each for each in others)
    assert writer["irecv"] == sum(each["held"] for each in others) and "isend" not in writer
    lab.assert_right(setup)


def play_one_of_1024_ranks():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from hfsavefix.backends import claiming

    fetching.DEVICES_THAT_SEND = ()  # as on GPUs
    dist.init_process_group("fake", store=FakeStore(), rank=517, world_size=1024)
    mesh, model = init_device_mesh("cpu", (1024,)), torch.nn.Module()
    for number in range(200):  # of 1 MiB, and one of 100 MiB
        local = torch.ones(100 if number == 0 else 1, 256)
        model.register_buffer(f"t{number}", DTensor.from_local(local, mesh, [Shard(0)]))
    inventory = claiming.claim(model).inventory(model)
    steps = layout.as_named(dtypes.cast(inventory, None))
    plan = planning.shared_out(steps, inventory, Options(), "", 4)
    session, calls, writers = Session(517, 1024), [], [0, 256, 512, 768]
    session.has_process_group = True
    reduce = dist.reduce
    dist.reduce = lambda wire, to, group: calls.append((to, wire.nbytes)) or reduce(wire, to, group=group)
    deliveries = [schedule.Delivery((writer,), share.batches) for writer, share in zip(writers, plan.shares)]
    assert not any(list(fetching.stream(deliveries, inventory.weights, session)))
    return calls


@needs_new_torch
def test_the_collectives_of_1024_ranks_depend_on_the_bytes_alone(lab):
    (calls,) = lab.launcher.call("test_transfers:play_one_of_1024_ranks", lab.folder).checked().results
    assert 299 / 16 < len(calls) <= 299 / 16 + 4 and {to for to, _ in calls} == {0, 256, 512, 768}
    assert max(size for _, size in calls) < 17 * 2**20 and sum(size for _, size in calls) < 300 * 2**20


class CountingStore:
    """Counts the bytes that are read. Polling a key that is not set counts for nothing."""

    def __init__(self):
        self.store, self.read, self.largest = dist.HashStore(), collections.Counter(), 0

    def __getattr__(self, name):
        return getattr(self.store, name)

    def get(self, *args):
        value = self.store.get(*args)
        self.read[threading.get_ident()] += len(value) - 1
        self.largest = max(self.largest, len(value))
        return value


def agree(size, count):
    store, deliveries = CountingStore(), {}
    spec, shard = Spec((size, 4), "float32"), torch.zeros(1, 4)
    cut = tensors.cut_evenly(spec.shape, 0, 1, tuple(range(size)))
    weights = {f"model.layers.{n}.experts.weight": Weight(spec, shard, True, cut, (shard,)) for n in range(count)}
    inventory = Inventory(weights)
    plan = planning.shared_out(layout.as_named(dtypes.cast(inventory, None)), inventory, Options(), "", 1)

    def play(rank):
        session = StoreSession(store, rank, size, 120, has_process_group=False)
        with session.meeting("save_model()", "saved"):
            deliveries[rank] = schedule.agree_on([plan.shares[0].batches if rank == 0 else []], weights, session, (0,))

    threads = [threading.Thread(target=play, args=(rank,)) for rank in range(size)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert list(deliveries.values()) == [[((0,), plan.shares[0].batches)]] * size
    return store


@needs_new_torch
def test_agreement_reads_bytes_in_proportion_to_the_ranks():
    few, many = (sum(agree(size, 3).read.values()) for size in (8, 128))
    assert many / 128 < 1.5 * few / 8


@needs_new_torch
@pytest.mark.slow
def test_the_schedule_of_100_000_tensors_fits_in_the_store():
    assert agree(2, 100_000).largest < 2**20
