"""Finds the other ranks of this job, and the way to talk to them."""

from __future__ import annotations

import datetime
import functools
import os

import torch
import torch.distributed as dist

from hfsavefix import context
from hfsavefix.context import Kind
from hfsavefix.ranks import transport
from hfsavefix.ranks.rendezvous import AllGather, RendezvousSession
from hfsavefix.ranks.session import Session
from hfsavefix.ranks.store import StoreSession


def in_process_group(timeout: float) -> Session:
    if not _has_process_group() or dist.get_world_size() == 1:
        return Session()
    place = dist.get_rank(), dist.get_world_size(), timeout
    if (store := _store_of_process_group()) is None:
        return RendezvousSession(_all_gather_on(transport.device_of(None)), *place, has_process_group=True)
    return StoreSession(store, *place, has_process_group=True, channel=_channel())


def on_xla(rank: int, size: int, timeout: float) -> Session:
    if size == 1:
        return Session()
    if (store := _store_of_process_group() or _store_of_torchrun()) is None:
        return RendezvousSession(_xla_rendezvous(), rank, size, timeout, has_process_group=False)
    return StoreSession(store, rank, size, timeout, has_process_group=False, channel=_channel())


def _channel() -> str:
    """Names this meeting's channel. A checkpoint's or an override's meeting may still be open around it."""
    now = context.current()
    return "in an override" if now.kind is Kind.OVERRIDE else "main" if now.postponed is None else "in a checkpoint"


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _store_of_process_group() -> dist.Store | None:
    if not _has_process_group():
        return None
    store = dist.distributed_c10d._get_default_store()
    try:
        store.add("hfsavefix/probe", 0)
    except (RuntimeError, TypeError):  # a placeholder: MPI's, or torch-xla's under XLA_USE_DUMMY_STORE
        return None
    return store


def _store_of_torchrun() -> dist.Store | None:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return _connect(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


@functools.cache
def _connect(host: str, port: int) -> dist.Store:
    return dist.TCPStore(host, port, timeout=datetime.timedelta(seconds=60), wait_for_workers=False)


def _all_gather_on(device: torch.device) -> AllGather:
    """Returns an all-gather on this device. `all_gather_object` would use the calling thread's current one."""

    def gather(own: torch.Tensor) -> list[torch.Tensor]:
        everyones = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(everyones, own)
        return everyones

    def all_gather(payload: bytes) -> list[bytes]:
        longest = max(int(length) for length in gather(torch.tensor([len(payload)], device=device)))
        padded = torch.frombuffer(bytearray(payload.ljust(longest + 1)), dtype=torch.uint8)
        return [reply.cpu().numpy().tobytes() for reply in gather(padded.to(device))]

    return all_gather


def _xla_rendezvous() -> AllGather:
    """Returns the calling rank's all-gather, for use in any thread: each has a default device of its own."""
    import torch_xla
    import torch_xla.core.xla_model as xm

    device = torch_xla._XLAC._xla_get_default_device()

    def all_gather(payload: bytes) -> list[bytes]:
        torch_xla._XLAC._xla_set_default_device(device)
        return xm.rendezvous("hfsavefix", payload)

    return all_gather
