"""Joins the ranks, and talks the libraries into running on a CPU. No sharding and no collective is replaced."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.distributed as dist
import transformers.training_args

from hfsavefix.selftest.setups import Setup, version

TIMEOUT = datetime.timedelta(seconds=300)
on_gpus = False


def start(setup: Setup, rank: int, scratch: Path, gpus: bool) -> None:
    global on_gpus
    on_gpus = gpus and not setup.on_xla
    per_node = setup.ranks_per_node or setup.ranks
    if setup.on_xla:
        from hfsavefix.selftest import xla_harness

        return xla_harness.start(setup, rank, scratch)
    if setup.backend == "single":
        return None
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(setup.ranks),
        LOCAL_RANK=str(rank % per_node),
        LOCAL_WORLD_SIZE=str(per_node),
        LOCAL_SIZE=str(per_node),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="1",  # looked at, but never used: the group exists already
    )
    if on_gpus:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False  # logits are compared
        if torch.cuda.device_count() < setup.ranks:  # NCCL lets ranks share a GPU only if they seem to be hosts
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1", LOCAL_RANK="0")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # torch.load refuses accelerate's own "cpu:0"
    store = _loopback_store(rank, setup.ranks, scratch / "port")
    dist.init_process_group(
        "nccl" if on_gpus else "gloo", store=store, rank=rank, world_size=setup.ranks, timeout=TIMEOUT
    )
    if not on_gpus and setup.backend.startswith("fsdp"):
        _allow_fsdp(per_node)
    if not on_gpus and setup.backend == "distributed":
        accelerate.Accelerator.multi_device = property(lambda _: True)  # it counts only accelerators
    if not on_gpus and setup.parallel.get("cp_size"):  # no CPU kernel splits the sequence; weights still shard
        transformers.Trainer._prepare_context_parallel_inputs = lambda _, model, inputs: (
            contextlib.nullcontext,
            inputs,
        )
    if not on_gpus and setup.backend.startswith("zero"):
        _allow_deepspeed()
    return None


def meet(setup: Setup) -> None:
    dist.all_reduce(torch.ones(1, device="cuda" if on_gpus else "cpu"))


def stop(setup: Setup, scratch: Path) -> None:
    """Waits for all results, since rank 0 hosts the store and no rank may hang up on one that is still receiving."""
    while len(list(scratch.glob("*.json"))) < setup.ranks:
        time.sleep(0.01)


def _loopback_store(rank: int, size: int, port_file: Path) -> Any:
    """Returns a store that listens only on loopback. By default, TCPStore listens on every interface."""
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        port_file.with_suffix(".new").write_text(str(port))
        port_file.with_suffix(".new").replace(port_file)
        server: dict[str, Any] = {"master_listen_fd": listener.detach()}
        if version("torch") < (2, 9):  # there libuv's server may take no socket
            server["use_libuv"] = False
        return dist.TCPStore("127.0.0.1", port, size, True, TIMEOUT, False, **server)
    while not port_file.exists():
        time.sleep(0.005)
    return dist.TCPStore("127.0.0.1", int(port_file.read_text()), size, False, TIMEOUT)


def _allow_fsdp(per_node: int) -> None:
    from torch.distributed.fsdp import _optim_utils
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    to_cpu = FlatParamHandle.to_cpu

    @contextlib.contextmanager
    def to_a_copy(handle: Any) -> Iterator[None]:
        """Moves a copy, since FSDP1 frees what it has moved to the CPU, which here would be the only copy."""
        handle.flat_param_to = functools.partial(FlatParamHandle.flat_param_to, handle, copy=True)
        with to_cpu(handle):
            del handle.flat_param_to
            yield

    FlatParamHandle.to_cpu = to_a_copy
    torch.cpu.device_count = lambda: per_node  # hybrid sharding asks for the size of a node
    if not torch.cuda.is_available():  # torch 2.2 calls these whatever the device
        torch.cuda.synchronize = torch.cuda.memory_summary = lambda *args, **kwargs: ""

    unflatten = _optim_utils._unflatten_orig_param_states

    def unflatten_copies(unit: Any, states: dict, name: str, *args: Any, **kwargs: Any) -> None:
        """Clones each state. FSDP1 gathers them into one buffer, and counts on `.cpu()` to copy them out."""
        for state in states.values():
            state[name] = state[name].clone()
        unflatten(unit, states, name, *args, **kwargs)

    _optim_utils._unflatten_orig_param_states = unflatten_copies
    state_class = accelerate.state.AcceleratorState
    initialise = state_class.__init__

    def promote_to_fsdp(state: Any, *args: Any, **kwargs: Any) -> None:
        """Turns FSDP on. accelerate does so only for GPUs, and on CPUs would quietly train unsharded."""
        initialise(state, *args, **kwargs)
        if kwargs.get("fsdp_plugin") is not None and state.distributed_type == "MULTI_CPU":
            shared = {"distributed_type": accelerate.DistributedType.FSDP, "device": torch.device("cpu")}
            accelerate.PartialState._shared_state.update(shared)
            vars(state).update(shared, fsdp_plugin=kwargs["fsdp_plugin"])
            if state._mixed_precision != "no":
                state.fsdp_plugin.set_mixed_precision(state._mixed_precision)

    state_class.__init__ = promote_to_fsdp


def _allow_deepspeed() -> None:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # optional, and slow to compile
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    if hasattr(accelerate.PartialState, "_prepare_backend"):  # without a GPU it finds none
        accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
    if version("deepspeed") < (0, 20):
        for name in ("all_gather", "all_gather_into_tensor"):
            setattr(deepspeed.comm, name, _blocking(getattr(deepspeed.comm, name)))
    deepspeed.init_distributed("gloo")


def _blocking(collective: Any) -> Any:
    """Makes a collective block. DeepSpeed 0.14 waits only for its last gather, and gloo keeps no order."""

    def run(*args: Any, **kwargs: Any) -> Any:
        handle = collective(*args, **kwargs)
        if handle is not None:
            handle.wait()
        return handle

    return run
