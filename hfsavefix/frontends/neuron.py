"""optimum-neuron's trainers: one writer under data parallelism, and a folder that loads after a sharded save."""

from __future__ import annotations

import contextlib
import copy
import importlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from hfsavefix.errors import SaveError, describe, some
from hfsavefix.formats import folder as folders
from hfsavefix.frontends import backend, pipeline
from hfsavefix.frontends.pipeline import Upstream
from hfsavefix.frontends.routes import Written
from hfsavefix.model import wrappers
from hfsavefix.options import Options
from hfsavefix.plan import architecture
from hfsavefix.storage import verify
from hfsavefix.storage.staging import Stage

_CONSOLIDATORS = (
    ("models.training.checkpointing", "consolidate_model_parallel_checkpoints_to_unified_checkpoint"),
    ("distributed.checkpointing", "consolidate_model_parallel_checkpoints_to_unified_checkpoint"),
    ("distributed.checkpointing", "consolidate_tensor_parallel_checkpoints_to_unified_checkpoint"),
)


def is_neuron(trainer: Any) -> bool:
    return any(cls.__module__.startswith("optimum.neuron.") for cls in type(trainer).__mro__)


def writes_shards(trainer: Any) -> bool:
    is_custom = any(wrappers.is_a(module, "optimum", "NeuronModelMixin") for module in trainer.model.modules())
    return is_custom or _shard_count(trainer) > 1


def _shard_count(trainer: Any) -> int:
    return getattr(trainer.args, "tensor_parallel_size", 1) * getattr(trainer.args, "pipeline_parallel_size", 1)


def export(trainer: Any, folder: Path, options: Options, first: Upstream | None) -> None:
    """Data parallel. All ranks meet, as they do in upstream's save, and the master alone writes, as in `xm.save`."""
    stock = _as_stock_trainer(trainer)
    with contextlib.nullcontext() if first else _without_patched_save_pretrained(trainer.model):
        pipeline.export(stock, folder, options, first, backend.all_ranks(stock, options.timeout))


def _as_stock_trainer(trainer: Any) -> Any:
    """From 0.4 NeuronTrainer is no Trainer. The side files still come from Trainer's `_save`."""
    stock = object.__new__(transformers.Trainer)
    vars(stock).update(vars(trainer), is_fsdp_enabled=False, is_deepspeed_enabled=False, deepspeed=None)
    if not hasattr(trainer.args, "save_safetensors"):
        stock.args = copy.copy(trainer.args)
        stock.args.save_safetensors = True
    return stock


@contextlib.contextmanager
def _without_patched_save_pretrained(model: Any) -> Iterator[None]:
    """optimum-neuron's patch moves the weights to the host, which the pipeline does a few at a time."""
    patched = vars(model).pop("save_pretrained", None)
    try:
        yield
    finally:
        if patched is not None:
            vars(model)["save_pretrained"] = patched


def consolidate(trainer: Any, folder: Path, options: Options) -> None:
    """Collective, after upstream has written its shards. They stay, whatever happens."""
    started = time.perf_counter()
    stock = _as_stock_trainer(trainer)
    ranks = backend.all_ranks(stock, options.timeout)
    try:
        with contextlib.ExitStack() as cleanup, ranks.together():
            ranks.exchange()
            stage = cleanup.enter_context(Stage(folder)) if ranks.rank == 0 else None
            pipeline.finish(stock, stage, _consolidated(trainer, stage) if stage else None, started, ranks)
    except SaveError as error:
        raise SaveError(
            f"{folder} holds shards, but no model yet: {describe(error).rstrip('.')}. The shards are kept. Bring all "
            f"of them into that folder, then run: optimum-cli neuron consolidate {folder} {folder}"
        ) from error


def _consolidated(trainer: Any, stage: Stage) -> Written:
    settings = getattr(trainer, "trn_config", None) or getattr(trainer.accelerator.state, "mp_plugin", None)
    if getattr(settings, "async_save", False):
        raise SaveError("with async_save, they may still be being written")
    # Upstream's function concatenates whichever shards it finds.
    patterns = (
        "tensor_parallel_shards/tp_rank_*/checkpoint.pt",
        "shards/model/dp_rank_*",
        "adapter_*/*/model/dp_rank_*",
    )
    shards: dict[Path, int] = {}
    for path in (path for pattern in patterns for path in stage.folder.glob(pattern)):
        if path.suffix == ".pt" and not path.name.endswith("info.pt"):
            shards[path.parent.parent] = shards.get(path.parent.parent, 0) + 1
    if set(shards.values()) != {_shard_count(trainer)}:
        raise SaveError(f"rank 0 sees {min(shards.values(), default=0)} of {_shard_count(trainer)} shards")

    _consolidator()(stage.folder, stage.path)
    if folders.shards_in(stage.path) and not folders.entry_point(stage.path):  # 0.0.15 leaves it in the working folder
        shutil.move(folders.INDEX, stage.path)
    tensors = verify.written_by_upstream(stage.path, ())
    for config in stage.folder.glob(f"adapter_*/{folders.ADAPTER_CONFIG}"):
        name = config.parent.name.removeprefix("adapter_")
        (stage.path / ("" if name == "default" else name) / config.name).write_bytes(config.read_bytes())
    if not tensors:
        raise SaveError("the consolidation wrote no weights")
    if folders.present(stage.path, folders.MODEL_ENTRIES):
        with contextlib.suppress(architecture.NotBuiltError):
            model = architecture.build(stage.folder / folders.CONFIG)
            found = architecture.compare(model, {str(name): tensor.spec for name, tensor in tensors.items()})
            if found.missing or found.wrong_shape:
                raise SaveError(
                    f"the result does not match config.json at {some([*found.missing, *found.wrong_shape])}"
                )
    return Written(len(tensors))


def _consolidator() -> Any:
    for module, function in _CONSOLIDATORS:
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(f"optimum.neuron.{module}"), function)
    raise SaveError("this optimum-neuron has no consolidation function that hfsavefix knows")
