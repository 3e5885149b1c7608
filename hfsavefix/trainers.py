"""What saves and checkpoints need to know of a Trainer, on any release."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import transformers.trainer
from torch import nn
from transformers import Trainer

from hfsavefix import context
from hfsavefix.backends import claiming, whole
from hfsavefix.context import Folder, Kind
from hfsavefix.log import logger
from hfsavefix.model import overrides, wrappers
from hfsavefix.ranks import finding
from hfsavefix.ranks.session import Session


def on_xla() -> bool:
    upstream: Any = transformers.trainer
    return (getattr(upstream, "is_torch_xla_available", None) or upstream.is_torch_tpu_available)()  # renamed in 4.39


def on_sagemaker() -> bool:
    return transformers.trainer.is_sagemaker_mp_enabled()


def is_neuron(trainer: Trainer) -> bool:
    return any(cls.__module__.startswith("optimum.neuron.") for cls in type(trainer).__mro__)


def has_stock_checkpoints(trainer: Trainer) -> bool:
    """Returns False on Neuron and SageMaker, which write checkpoints in ways of their own."""
    return not (is_neuron(trainer) or on_sagemaker())


def is_sharded_by_transformers(model: object) -> bool:
    """Returns whether transformers has sharded the model by a `DistributedConfig`."""
    return bool(getattr(model, "is_distributed_loading_by_transformers", False))


def is_asked_to_checkpoint(trainer: Trainer) -> bool:
    now = context.current()
    return now.is_checkpoint and now.trainer is trainer


def checkpoint_name(trainer: Trainer) -> str:
    return f"{transformers.trainer.PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"


def checkpoint_folder(trainer: Trainer, trial: Any) -> Path:
    return Path(trainer._get_output_dir(trial=trial), checkpoint_name(trainer)).absolute()


def zero_settings(trainer: Trainer) -> dict[str, Any]:
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else {}
    return config.get("zero_optimization", {})


def fix_for(trainer: Trainer) -> str:
    """Returns the id of the fix for this Trainer's saves. It asks in the order of upstream's own `save_model`."""
    if on_xla():
        return "xla-fsdp"
    if _is_parallel(trainer):
        return "parallel-save"
    if trainer.is_fsdp_enabled:
        return "fsdp-sharded"
    if zero_settings(trainer).get("stage") == 3:
        return "zero3-gather"
    return "ddp-unwrap" if wrappers.has_wrappers(model_of(trainer)) and not trainer.deepspeed else "safe-write"


def _is_parallel(trainer: Trainer) -> bool:
    """Returns whether there is tensor, context, sequence, expert or pipeline parallelism. FSDP and ZeRO are none."""
    config = getattr(trainer.accelerator.state, "parallelism_config", None)
    is_configured = any(getattr(config, f"{way}_size", 1) > 1 for way in ("tp", "cp", "sp"))
    return is_configured or any(map(whole.mark_on_module, model_of(trainer).modules()))


def stock_gathers(trainer: Trainer) -> bool:
    """Returns whether upstream, as configured, writes whole weights at every checkpoint."""
    if trainer.is_fsdp_enabled and not on_xla():
        return "FULL_STATE_DICT" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
    zero = zero_settings(trainer)
    flags = (
        f"{prefix}gather_{bits}_weights_on_model_save" for prefix in ("stage3_", "") for bits in ("16bit", "fp16")
    )
    has_tensor_parallelism = any(
        wrappers.is_a(m, "deepspeed", "TensorParallel_Layer") for m in model_of(trainer).modules()
    )
    return not (zero.get("stage") == 3 or has_tensor_parallelism) or any(zero.get(flag) is True for flag in flags)


def model_of(trainer: Trainer) -> nn.Module:
    """Returns the model, with DeepSpeed's engine around it unless the script has put another model in its place."""
    model: Any = trainer.model
    engine = trainer.deepspeed
    wrappers.remember(getattr(trainer, "model_wrapped", model))  # without apply(), nothing has seen it made
    return engine if engine is not None and wrappers.bare(engine) is wrappers.bare(model) else model


def saves_its_model_as_it_is(trainer: Trainer) -> bool:
    """Returns whether upstream's `save_model` hands the bare `trainer.model` to `_save`, and gathers nothing."""
    if on_xla() or trainer.is_fsdp_enabled or zero_settings(trainer).get("stage") == 3:
        return False
    model: Any = trainer.model
    has_its_engine = model_of(trainer) is trainer.deepspeed
    return wrappers.bare(model) is model and (has_its_engine or not trainer.is_deepspeed_enabled)


def optimizer_of(trainer: Trainer | None) -> object:
    return getattr(trainer, "optimizer", None)  # scripts delete it to make room for a save


def has_stock_writer(trainer: Trainer) -> bool:
    return overrides.are_stock_methods(trainer, "_save")


def has_an_override(trainer: Trainer) -> bool:
    """Returns whether `_save` or the model's `save_pretrained` is overridden."""
    return not (has_stock_writer(trainer) and overrides.saves_as_stock(wrappers.bare(model_of(trainer))))


def may_write(trainer: Trainer) -> bool:
    """Returns whether this rank writes. `should_save` is not enough: optimum-neuron 0.4 sets it on every rank."""
    each_node = getattr(trainer.args, "save_on_each_node", False)
    return trainer.args.should_save and (each_node or trainer.accelerator.is_main_process)


def session_of(trainer: Trainer, timeout: float | None) -> Session:
    accelerator = trainer.accelerator  # Neuron's args count data-parallel ranks only
    timeout = timeout or getattr(trainer.args, "ddp_timeout", 1800)  # Neuron 0.4's args have none
    if on_xla():
        return finding.on_xla(accelerator.process_index, accelerator.num_processes, timeout)
    session = finding.in_process_group(timeout)
    # A script may make a process group for its own ends, and give each rank a Trainer that knows of no other.
    is_alone = session.size > 1 and accelerator.num_processes == 1 and not claiming.claim(model_of(trainer)).is_split
    return Session() if is_alone else session


def target(trainer: Trainer, output_dir: Folder | None) -> Folder:
    given: Any = trainer.args.output_dir if output_dir is None else output_dir
    text = os.fspath(given)
    is_first = context.current().kind not in (Kind.DELEGATED, Kind.OVERRIDE)
    if is_first and trainer.args.should_save and (text.startswith("~") or "://" in text):
        local = Path(text).absolute()
        logger.warning(f"{text!r} is taken literally, as transformers takes it: the model goes to the local {local}")
    return given
