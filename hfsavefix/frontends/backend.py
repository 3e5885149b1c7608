"""Which backend a Trainer runs on, asked in the order of upstream's own `save_model`."""

from __future__ import annotations

import enum
from typing import Any

import transformers.trainer
from torch import nn

from hfsavefix.backends.xla import XlaRanks
from hfsavefix.frontends import meeting_point
from hfsavefix.model import wrappers
from hfsavefix.model.live_model import LiveModel
from hfsavefix.ranks.ranks import Ranks, StoreRanks, default_store


class Backend(enum.Enum):
    UNSHARDED = enum.auto()  # one process, DDP, ZeRO-1/2
    FSDP = enum.auto()
    ZERO3 = enum.auto()
    XLA = enum.auto()
    UNSUPPORTED = enum.auto()


def of(trainer: Any) -> Backend:
    if unsupported_because(trainer):
        return Backend.UNSUPPORTED
    upstream = transformers.trainer
    if (getattr(upstream, "is_torch_xla_available", None) or upstream.is_torch_tpu_available)():  # renamed in 4.39
        return Backend.XLA
    if trainer.is_fsdp_enabled:
        return Backend.FSDP
    if _deepspeed_config(trainer).get("zero_optimization", {}).get("stage") == 3:
        return Backend.ZERO3
    return Backend.UNSHARDED


def unsupported_because(trainer: Any) -> str | None:
    model, deepspeed = trainer.model, _deepspeed_config(trainer)
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if transformers.trainer.is_sagemaker_mp_enabled():
        return "SageMaker model parallelism"
    if getattr(model, "is_distributed_loading_by_transformers", False):
        return "transformers' distributed loading"
    if (getattr(model, "_tp_size", None) or 1) > 1 or deepspeed.get("tensor_parallel", {}).get("autotp_size", 0) > 1:
        return "tensor parallelism"
    if deepspeed.get("expert_parallel", {}).get("enabled"):
        return "expert parallelism"
    if parallelism is not None and not (trainer.is_fsdp_enabled and _only_data_parallel(parallelism)):
        return "parallelism_config"
    return None


def _only_data_parallel(parallelism: Any) -> bool:
    """FSDP2's hybrid sharding is configured through `parallelism_config`, but is plain FSDP."""
    data_parallel = getattr(parallelism, "dp_replicate_size", 0) * getattr(parallelism, "dp_shard_size", 0)
    return data_parallel == getattr(parallelism, "total_size", None)


def _deepspeed_config(trainer: Any) -> dict:
    return trainer.accelerator.state.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else {}


def stock_gathers(trainer: Any) -> bool:
    """Whether upstream, as configured, writes whole weights at every checkpoint."""
    backend = of(trainer)
    if backend is Backend.FSDP:
        return "FULL_STATE_DICT" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
    if backend is Backend.ZERO3:
        zero = _deepspeed_config(trainer)["zero_optimization"]
        prefixes, widths = ("stage3_", ""), ("16bit", "fp16")
        return any(zero.get(f"{p}gather_{w}_weights_on_model_save") is True for p in prefixes for w in widths)
    return True


def source_of(trainer: Any, dtype: str | None = None) -> LiveModel:
    try:
        return LiveModel(trainer.model, dtype, trainer.deepspeed)
    except Exception:
        if of(trainer) is not Backend.UNSHARDED or dtype or wrappers.has_wrappers(trainer.model):
            raise
        # A sparse or lazy tensor, say. Stock may well save this model, so list nothing and let upstream write it.
        return LiveModel(nn.Module())


def may_write(trainer: Any) -> bool:
    """optimum-neuron 0.4 answers `should_save` with yes on every rank."""
    each_node = getattr(trainer.args, "save_on_each_node", False)
    return trainer.args.should_save and (each_node or trainer.accelerator.is_main_process)


def all_ranks(trainer: Any, timeout: float | None, channel: str = "save") -> Ranks:
    accelerator = trainer.accelerator  # Neuron's args count data-parallel ranks only
    if accelerator.num_processes == 1:
        return Ranks()
    timeout = timeout or getattr(trainer.args, "ddp_timeout", 1800)  # Neuron 0.4's args have none
    rank, size = accelerator.process_index, accelerator.num_processes
    if default_store() is not None:
        ranks = StoreRanks(timeout, channel)
        return XlaRanks(rank, size, ranks) if of(trainer) is Backend.XLA else ranks
    point = meeting_point.of(rank, size)
    return XlaRanks(rank, size, meeting_point.RollCall(point, timeout, channel) if point else None)
