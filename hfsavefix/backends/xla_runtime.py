"""The calls into torch-xla that any model on an XLA device needs, whether it is sharded or not."""

from __future__ import annotations


def settle() -> None:
    """Runs the pending graph. It may hold collectives, so every rank must, whether it writes or not."""
    import torch_xla.core.xla_model as xm

    xm.mark_step()


def wait_for_device() -> None:
    """Lets the graphs that have been started finish. Starts none."""
    import torch_xla.core.xla_model as xm

    xm.wait_device_ops()


def rank_and_size() -> tuple[int, int]:
    """Returns this rank, and how many there are. Under SPMD, every host takes itself for the only one."""
    import torch_xla.runtime as xr

    return xr.global_ordinal(), xr.world_size()


def is_later_host() -> bool:
    """Returns whether this is a host of an SPMD pod other than the first."""
    import torch_xla.runtime as xr

    return hasattr(xr, "is_spmd") and xr.is_spmd() and xr.process_index() > 0
