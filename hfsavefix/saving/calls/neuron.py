"""optimum-neuron's trainers: one writer under data parallelism, and a folder that loads after a sharded save."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from pathlib import Path
from typing import Any

from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.backends import neuron
from hfsavefix.context import Context, Folder, Kind
from hfsavefix.errors import SaveError, describe
from hfsavefix.formats import folder as folders
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.stand_ins import twin
from hfsavefix.model.stand_ins.trainer import copy_of
from hfsavefix.saving import engine
from hfsavefix.saving.calls import save_model
from hfsavefix.saving.calls.save_model import Call, TrainerExporter
from hfsavefix.saving.job import FilesExporter, SaveJob
from hfsavefix.saving.plan import architecture, completeness


def export(call: Call, folder: Folder) -> None:
    def upstream(_: Trainer, to: Folder) -> None:
        with copy_of(call.trainer) as clone:
            call.upstream(clone, to)

    if writes_shards(call.trainer):
        with context.entered(Context(Kind.DELEGATED, folder=Path(folder).absolute())):
            upstream(call.trainer, folder)
        return _consolidate(call, Path(folder).absolute())

    # optimum-neuron's patch moves the weights to the host, which the engine does a few at a time.
    stock = _as_stock(call.trainer)
    stock.model = twin.build(trainers.model_of(stock))
    vars(stock.model).pop("save_pretrained", None)
    as_stock = dataclasses.replace(call, trainer=stock, upstream=upstream)
    exporter = TrainerExporter(as_stock, folder)
    exporter.is_collective = True  # as upstream's save is. The master alone writes, as in `xm.save`
    return save_model.export(as_stock, folder, exporter)


def writes_shards(trainer: Any) -> bool:
    return neuron.has_parallel_layers(trainer.model) or _shard_count(trainer) > 1


def _shard_count(trainer: Trainer) -> int:
    return getattr(trainer.args, "tensor_parallel_size", 1) * getattr(trainer.args, "pipeline_parallel_size", 1)


def _as_stock(trainer: Trainer) -> Trainer:
    """From 0.4 NeuronTrainer is no Trainer. The side files still come from Trainer's `_save`."""
    stock = object.__new__(Trainer)
    vars(stock).update(vars(trainer), is_fsdp_enabled=False, is_deepspeed_enabled=False, deepspeed=None)
    if not hasattr(trainer.args, "save_safetensors"):
        stock.args = copy.copy(trainer.args)
        vars(stock.args)["save_safetensors"] = True
    return stock


def _consolidate(call: Call, folder: Path) -> None:
    """Collective, after upstream has written its shards. They stay, whatever happens."""
    trainer = call.trainer

    def write(stage: Path, *_: object) -> None:
        settings = getattr(trainer, "trn_config", None) or getattr(trainer.accelerator.state, "mp_plugin", None)
        if getattr(settings, "async_save", False):
            raise SaveError("with async_save, they may still be being written")
        neuron.consolidate(folder, stage, _shard_count(trainer))
        for entry in folders.present(stage, folders.MODEL_ENTRIES)[:1]:
            specs = {name: stored.spec for name, stored in folders.read_weights(entry).items()}
            with contextlib.suppress(architecture.NotBuiltError):
                completeness.require_architecture(folder / folders.CONFIG, specs)

    session, exporter = trainers.session_of(trainer, call.options.timeout), FilesExporter(write)
    exporter.may_write, exporter.is_collective = session.rank == 0, True
    try:
        engine.save(SaveJob(Inventory(), folder, call.options, exporter, step=trainer.state.global_step), session)
    except SaveError as error:
        raise SaveError(
            f"{folder} holds shards, but no model yet: {describe(error.__cause__ or error).rstrip('.')}. The shards "
            f"are kept. Bring all of them into that folder, then run: {neuron.consolidate_command(folder)}"
        ) from error
