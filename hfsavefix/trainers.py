"""What a save needs to know of a Trainer, and the copy of it on which upstream's code runs."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Union

import transformers.trainer
from torch import nn
from transformers import Trainer

from hfsavefix import meeting
from hfsavefix.backends import whole
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.stand_ins import twin
from hfsavefix.plan import planning
from hfsavefix.ranks.agreement import Ranks
from hfsavefix.storage.staging import Stage

Folder = Union[str, "os.PathLike[str]"]
_COPY = "_is_hfsavefix_copy"


def on_xla() -> bool:
    upstream: Any = transformers.trainer
    return (getattr(upstream, "is_torch_xla_available", None) or upstream.is_torch_tpu_available)()  # renamed in 4.39


def on_sagemaker() -> bool:
    return transformers.trainer.is_sagemaker_mp_enabled()


def is_neuron(trainer: Trainer) -> bool:
    return any(cls.__module__.startswith("optimum.neuron.") for cls in type(trainer).__mro__)


def zero_settings(trainer: Trainer) -> dict[str, Any]:
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else {}
    return config.get("zero_optimization", {})


def fix_for(trainer: Trainer) -> str:
    """Asked in the order of upstream's own `save_model`."""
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
    """Whether more is cut than the batch, which FSDP and ZeRO count as."""
    config = getattr(trainer.accelerator.state, "parallelism_config", None)
    is_configured = any(getattr(config, f"{way}_size", 1) > 1 for way in ("tp", "cp", "sp"))
    return is_configured or any(map(whole.mark_on_module, model_of(trainer).modules()))


def stock_gathers(trainer: Trainer) -> bool:
    """Whether upstream, as configured, writes whole weights at every checkpoint."""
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
    """With DeepSpeed's engine around it, unless the script has put another model in its place."""
    model: Any = trainer.model
    engine = trainer.deepspeed
    return engine if engine is not None and wrappers.bare(engine) is wrappers.bare(model) else model


def has_stock_writer(trainer: Trainer) -> bool:
    return planning.is_code_of(trainer, "_save", "transformers.trainer")


def all_ranks_enter_save() -> bool:
    """True from 5.23, where `_save` itself asks whether this rank writes."""
    return "should_save" in inspect.unwrap(Trainer._save).__code__.co_names


def may_write(trainer: Trainer) -> bool:
    """optimum-neuron 0.4 answers `should_save` with yes on every rank."""
    each_node = getattr(trainer.args, "save_on_each_node", False)
    return trainer.args.should_save and (each_node or trainer.accelerator.is_main_process)


def all_ranks(trainer: Trainer, timeout: float | None) -> Ranks:
    accelerator = trainer.accelerator  # Neuron's args count data-parallel ranks only
    timeout = timeout or getattr(trainer.args, "ddp_timeout", 1800)  # Neuron 0.4's args have none
    if on_xla():
        return meeting.on_xla(accelerator.process_index, accelerator.num_processes, timeout)
    return meeting.in_process_group(timeout)


def target(trainer: Trainer, output_dir: Folder | None) -> Folder:
    given: Any = trainer.args.output_dir if output_dir is None else output_dir
    text = os.fspath(given)
    if trainer.args.should_save and (text.startswith("~") or "://" in text):
        local = Path(text).absolute()
        logger.warning(f"{text!r} is taken literally, as transformers takes it: the model goes to the local {local}")
    return given


def spelled_like(given: Folder, path: Path) -> Any:
    """`path`, which lies in the folder `given`, in the form of `given`: overrides derive other names from it."""
    text = os.fspath(given)
    inner = os.path.join(text, path.relative_to(Path(text).absolute()))
    if isinstance(given, Path):
        return Path(inner)
    return inner + os.sep if text.endswith(os.sep) and inner != text else inner


@contextlib.contextmanager
def copy_of(trainer: Trainer, **replacements: object) -> Iterator[Trainer]:
    """A shallow copy with these attributes. What other code stores on it is afterwards stored on the Trainer."""
    clone = twin.shallow_copy(trainer, **replacements, **{_COPY: True})
    before = dict(vars(clone))
    try:
        yield clone
    finally:
        stored = {name: value for name, value in vars(clone).items() if value is not before.get(name, before)}
        vars(trainer).update({name: value for name, value in stored.items() if name not in replacements})


def is_copy(trainer: Trainer) -> bool:
    """Whether a call on it is part of a save that the engine already runs."""
    return _COPY in vars(trainer)


def rebound(method: Callable, owner: object) -> Callable:
    """The same method, of another object. It may be under another library's wrapt wrapper."""
    function = getattr(method, "_self_parent", None) or getattr(method, "__func__", None)
    return function.__get__(owner, type(owner)) if function else method


_writing: dict[str, Trainer] = {}


@contextlib.contextmanager
def writing(stage: Stage, clone: Trainer) -> Iterator[None]:
    _writing[stage.root.name] = clone
    try:
        yield
    finally:
        del _writing[stage.root.name]


def copy_writing_to(folder: Folder | None) -> Trainer | None:
    """A closure over the live Trainer's `_save` passes the copy by. Its folder shows which save it is part of."""
    return next((_writing[part] for part in Path(folder or "").parts if part in _writing), None)
