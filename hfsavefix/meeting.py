"""Finds the other ranks of this job."""

from __future__ import annotations

from hfsavefix.backends import xla
from hfsavefix.ranks import store
from hfsavefix.ranks.agreement import Ranks
from hfsavefix.ranks.rendezvous import RendezvousRanks

in_process_group = store.of_this_process


def on_xla(rank: int, size: int, timeout: float) -> Ranks:
    if size == 1:
        return Ranks()
    found = store.of_process_group() or store.of_torchrun()
    if found is None:
        return RendezvousRanks(xla.rendezvous(), rank, size, timeout)
    return store.StoreRanks(found, rank, size, timeout, has_process_group=False)
