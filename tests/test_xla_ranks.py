"""Missing, late and unreachable XLA ranks, on one host and on several."""

import os
import re
import socket
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from support import TRANSFORMERS, refusal, trained, warnings_in
from test_working_programs import train_with_a_logging_callback

import hfsavefix
from hfsavefix.frontends import meeting_point
from hfsavefix.ranks import ranks
from hfsavefix.selftest import training
from hfsavefix.selftest.setups import Setup, version

ONE_HOST = Setup("xla-fsdp")
POD = Setup("xla-fsdp", ranks_per_node=1)
LAYOUTS = pytest.mark.parametrize("setup", [ONE_HOST, POD], ids=["one-host", "pod"])


def own_rank():
    return int(os.environ["HFSAVEFIX_RANK"])


def barrier():
    import torch_xla.core.xla_model as xm

    xm.rendezvous("test")


def join_a_process_group(store):
    import torch_xla.distributed.xla_backend  # noqa: F401  (registers the "xla" backend)

    dist.init_process_group("xla", store=store, rank=own_rank(), world_size=2)


def save_without_rank_1(setup, base, group=None, torchrun_port=None):
    if group == "real":
        join_a_process_group(dist.FileStore("store", 2))
    if group == "dummy":
        from torch_xla._internal.rendezvous import DummyStore

        join_a_process_group(dummy := DummyStore())  # noqa: F841  (torch-xla, too, keeps it alive)
    if torchrun_port:
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(torchrun_port))
    if group == "real" or torchrun_port:
        del os.environ["TPU_PROCESS_ADDRESSES"]
    hfsavefix.apply(timeout=1)
    trainer = trained(setup, base)
    ranks.REPORT_AFTER_SECONDS = 0.3
    message = refusal(lambda: trainer.save_model("early")) if own_rank() == 0 else None
    ranks.REPORT_AFTER_SECONDS = 30
    barrier()
    hfsavefix.save(trainer, "saved")
    training.record_logits(trainer, setup)
    return message


def assert_rank_1_was_named(lab, run):
    assert "rank 1 of 2 did not join within 1 s" in run.results[0]
    (warning,) = warnings_in(run.logs[0])
    assert "rank 0 is waiting for rank 1" in warning
    assert not (lab.folder / "early").exists()
    lab.assert_loads_as_live(ONE_HOST)


@LAYOUTS
def test_a_missing_rank_is_named_and_the_next_save_works(lab, setup):
    assert_rank_1_was_named(lab, lab.run(save_without_rank_1, setup))


@pytest.mark.parametrize("group", ["real", "dummy"])
def test_the_same_with_a_process_group(lab, group):
    if group == "dummy" and version("torch-xla") < (2, 9):
        pytest.skip("needs torch-xla's DummyStore")
    assert_rank_1_was_named(lab, lab.run(save_without_rank_1, ONE_HOST, group=group))


def test_the_same_through_a_launchers_store(lab):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    keys = store.num_keys()
    assert_rank_1_was_named(lab, lab.run(save_without_rank_1, ONE_HOST, torchrun_port=port))
    assert store.num_keys() > keys


def save_after_rank_0_has_exited(setup, base):
    """Rank 0 serves the store."""
    hfsavefix.apply(timeout=1.5)
    if own_rank() == 0:
        meeting_point.of(0, 2).connect(patience=30)
    barrier()
    trainer = trained(setup, base, max_steps=4)
    barrier()
    if own_rank() == 0:
        time.sleep(0.5)
        os._exit(0)
    Path("message").write_text(refusal(lambda: trainer.save_model("early")))
    os._exit(0)


@LAYOUTS
def test_a_rank_that_exits_is_named(lab, setup):
    lab.run(save_after_rank_0_has_exited, setup)
    assert "rank 0 of 2 did not join" in (lab.folder / "message").read_text()


def save_with_a_late_rank(setup, base, has_address):
    if not has_address:
        del os.environ["TPU_PROCESS_ADDRESSES"]
    if TRANSFORMERS >= (5,):  # stock cannot train
        hfsavefix.apply()
    trainer = trained(setup, base)
    ranks.REPORT_AFTER_SECONDS = 0.5
    barrier()
    time.sleep(1.5 * own_rank())
    hfsavefix.save(trainer, "saved")
    training.record_logits(trainer, setup)


@pytest.mark.parametrize(("has_address", "expected"), [(True, "waiting for rank 1"), (False, "XLA cannot time out")])
def test_a_late_rank_is_reported_and_waited_for(lab, has_address, expected):
    (warning,) = warnings_in(lab.run(save_with_a_late_rank, ONE_HOST, has_address=has_address).logs[0])
    assert expected in warning
    lab.assert_loads_as_live(ONE_HOST)


def save_past_an_unusable_port(setup, base, trouble):
    first, rest = os.environ["TPU_PROCESS_ADDRESSES"].split(",", 1)
    host, port = first.split(":")
    if trouble == "taken" and own_rank() == 0:
        silent = socket.create_server(("127.0.0.1", int(port) + meeting_point.PORT_OFFSET))  # noqa: F841
    if trouble == "blocked" and own_rank() == 1:
        refusing = socket.socket()
        refusing.bind(("127.0.0.1", 0))
        os.environ["TPU_PROCESS_ADDRESSES"] = f"{host}:{refusing.getsockname()[1] - meeting_point.PORT_OFFSET},{rest}"
    barrier()
    hfsavefix.apply(timeout=0.1)
    ranks.REPORT_AFTER_SECONDS = 0.5
    trainer = trained(setup, base, max_steps=4)
    trainer.save_model("first")
    trainer.save_model("saved")
    training.record_logits(trainer, setup)


@pytest.mark.parametrize(("trouble", "setup"), [("blocked", POD), ("taken", ONE_HOST)], ids=["blocked", "taken"])
def test_an_unusable_port_costs_the_timeout_but_not_the_model(lab, trouble, setup):
    run = lab.run(save_past_an_unusable_port, setup, trouble=trouble)
    for log in run.logs:
        in_training, *at_saves = warnings_in(log)
        assert "Call hfsavefix.apply() on every rank" in in_training
        assert re.search(r"(localhost|127\.0\.0\.1):\d+", in_training)
        assert sum("Saves go on without a timeout" in warning for warning in at_saves) == 1
    if trouble == "blocked":
        assert "rank 1 has not called save_model(), or cannot reach 127.0.0.1:" in run.logs[0]
    lab.assert_loads_as_live(setup)


def train_with_fixes_on(setup, base, active):
    if own_rank() in active:
        hfsavefix.apply()
    trainer = training.build(setup, base, max_steps=4)
    callbacks = list(trainer.callback_handler.callbacks)
    trainer.train()
    assert trainer.callback_handler.callbacks == callbacks
    barrier()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_fixes_on_only_some_ranks_are_reported_and_change_no_loss(lab):
    one_host, pod = Setup("xla"), Setup("xla", ranks_per_node=1)
    cases = [
        (pod, [0, 1], None),
        (one_host, [1], "hfsavefix is not active on rank 0"),
        (pod, [1], "hfsavefix is not active on that host"),
    ]
    losses = lab.run(train_with_fixes_on, pod, active=[]).results
    assert len(losses[0]) == 4
    for setup, active, expected in cases:
        run = lab.run(train_with_fixes_on, setup, active=active)
        assert [expected in warning for warning in warnings_in("\n".join(run.logs))] == [True] * bool(expected)
        assert run.results == losses


@pytest.mark.parametrize("from_all_ranks", [False, True])
def test_a_second_trainer_saves_if_all_ranks_use_it(lab, from_all_ranks):
    run = lab.run(train_with_a_logging_callback, ONE_HOST, from_all_ranks=from_all_ranks)
    assert ("another Trainer sharded this model" in run.logs[0]) != from_all_ranks
    lab.assert_loads_as_live(ONE_HOST, "artifact" if from_all_ranks else "saved")
