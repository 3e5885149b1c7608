"""Missing, late and inactive XLA ranks, with a store and without."""

import os
import socket
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from programs import test_subclasses_and_callbacks
from support import refusal, trained, warnings_in

import hfsavefix
from hfsavefix.ranks import session
from hfsavefix.selftest import training
from hfsavefix.selftest.setups import Setup, version

pytestmark = pytest.mark.stacks("xla-5.27")
FSDP = Setup("xla-fsdp")


def own_rank():
    return int(os.environ["HFSAVEFIX_RANK"])


def barrier():
    import torch_xla.core.xla_model as xm

    xm.rendezvous("test")


def join_a_process_group(store):
    import torch_xla.distributed.xla_backend  # noqa: F401  (registers the "xla" backend)

    dist.init_process_group("xla", store=store, rank=own_rank(), world_size=2)


def save_without_rank_1(setup, base, torchrun_port=None):
    if torchrun_port:
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(torchrun_port))
    else:
        join_a_process_group(dist.FileStore("store", 2))
    hfsavefix.apply(timeout=1)
    trainer = trained(setup, base)
    session.REPORT_AFTER_SECONDS = 0.3
    message = refusal(lambda: trainer.save_model("early")) if own_rank() == 0 else None
    session.REPORT_AFTER_SECONDS = 30
    barrier()
    hfsavefix.save(trainer, "saved")
    training.record_logits(trainer, setup)
    return message


def assert_rank_1_was_named(lab, run):
    assert "rank 1 of 2 did not join within 1 s" in run.results[0]
    (warning,) = warnings_in(run.logs[0])
    assert "rank 0 is waiting for rank 1" in warning
    assert not (lab.folder / "early").exists()
    lab.assert_loads_as_live(FSDP)


@pytest.mark.stacks("xla-4.39")
def test_a_missing_rank_is_named_and_the_next_save_works(lab):
    assert_rank_1_was_named(lab, lab.run(save_without_rank_1, FSDP))


def test_the_same_through_a_launchers_store(lab):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    keys = store.num_keys()
    assert_rank_1_was_named(lab, lab.run(save_without_rank_1, FSDP, torchrun_port=port))
    assert store.num_keys() > keys


def listening_ports():
    sockets = {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def save_without_a_store(setup, base, dummy):
    if dummy:
        from torch_xla._internal.rendezvous import DummyStore

        join_a_process_group(store := DummyStore())  # noqa: F841  (torch-xla, too, keeps it alive)
    before = listening_ports()
    hfsavefix.apply(timeout=1)
    trainer = trained(setup, base)
    session.REPORT_AFTER_SECONDS = 0.3
    if own_rank() == 0:
        Path("message").write_text(refusal(lambda: trainer.save_model("early")))
    while not Path("message").exists():
        time.sleep(0.05)
    time.sleep(own_rank())
    hfsavefix.save(trainer, "saved")
    training.record_logits(trainer, setup)
    assert listening_ports() == before


@pytest.mark.parametrize("dummy", [False, True], ids=["no group", "dummy store"])
def test_without_a_store_the_wait_ends_too_and_no_port_is_opened(lab, dummy):
    if dummy and version("torch-xla") < (2, 9):
        pytest.skip("needs torch-xla's DummyStore")
    run = lab.run(save_without_a_store, FSDP, dummy=dummy)
    assert "some ranks did not join within 1 s" in (lab.folder / "message").read_text()
    assert "rank 0 is waiting for the other ranks" in warnings_in(run.logs[0])[0]
    assert not (lab.folder / "early").exists()
    lab.assert_loads_as_live(FSDP)


def train_with_fixes_on(setup, base, active):
    join_a_process_group(dist.FileStore(f"store{len(active)}", 2))
    if own_rank() in active:
        hfsavefix.apply()
    trainer = training.build(setup, base, max_steps=4)
    callbacks = list(trainer.callback_handler.callbacks)
    trainer.train()
    assert trainer.callback_handler.callbacks == callbacks
    barrier()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_fixes_on_only_some_ranks_are_reported_and_change_no_loss(lab):
    losses = lab.run(train_with_fixes_on, Setup("xla"), active=[]).results
    assert len(losses[0]) == 4
    for active, expected in (([0, 1], None), ([1], "hfsavefix is not active on rank 0")):
        run = lab.run(train_with_fixes_on, Setup("xla"), active=active)
        assert [expected in warning for warning in warnings_in("\n".join(run.logs))] == [True] * bool(expected)
        assert run.results == losses


def use_a_second_trainer(setup, base, has_store, from_all_ranks):
    if has_store:
        join_a_process_group(dist.FileStore("store", 2))
    test_subclasses_and_callbacks.train_with_a_logging_callback(setup, base, from_all_ranks)


@pytest.mark.parametrize(("has_store", "from_all_ranks"), [(True, False), (False, False), (False, True)])
def test_a_second_trainer_saves_if_all_ranks_use_it(lab, has_store, from_all_ranks):
    run = lab.run(use_a_second_trainer, FSDP, has_store=has_store, from_all_ranks=from_all_ranks)
    assert ("another Trainer sharded this model" in run.logs[0]) != from_all_ranks
    lab.assert_loads_as_live(FSDP, "artifact" if from_all_ranks else "saved")


def save_as_each_host_of_a_pod(setup, base):
    """One process plays each host in turn: a pod's hosts cannot be joined on the CPU."""
    import torch_xla.runtime as xr

    from hfsavefix.model import fetching

    hfsavefix.apply()
    trainer, stream, read = trained(setup, base), fetching.stream, []

    def watched(*args):
        for batch in stream(*args):
            read[-1] += [piece for piece, _ in batch]
            yield batch

    fetching.stream = watched
    for host, folder in ((1, "later"), (0, "saved")):
        xr.process_index = lambda host=host: host
        read.append([])
        trainer.save_model(folder)
    training.record_logits(trainer, setup)
    return read


def test_on_an_spmd_pod_one_host_publishes_and_the_others_read_along(lab):
    setup = Setup("xla-spmd", ranks=1)
    later, first = lab.run(save_as_each_host_of_a_pod, setup).results[0]
    assert later == first != [] and not (lab.folder / "later").exists()
    lab.assert_loads_as_live(setup)
