"""optimum-neuron's trainers: one writer under data parallelism, and a folder that loads after a sharded save."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer

from hfsavefix import engine, trainers
from hfsavefix.backends import neuron
from hfsavefix.errors import SaveError, describe
from hfsavefix.formats import folder as folders
from hfsavefix.frontends.save_model import Call
from hfsavefix.job import SaveJob, Writes
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.stand_ins import twin
from hfsavefix.plan import architecture, completeness
from hfsavefix.storage.staging import Stage
from hfsavefix.trainers import Folder


def export(call: Call, given: Folder) -> None:
    if writes_shards(call.trainer):
        with trainers.copy_of(call.trainer) as clone:
            call.upstream(clone, given)
        return _consolidate(call, Path(given).absolute())

    def upstream(_: Trainer, folder: Folder) -> None:
        with trainers.copy_of(call.trainer) as clone:
            call.upstream(clone, folder)

    # optimum-neuron's patch moves the weights to the host, which the engine does a few at a time.
    model = twin.build(trainers.model_of(_as_stock(call.trainer)))
    vars(model).pop("save_pretrained", None)
    # All ranks meet, as they do in upstream's save, and the master alone writes, as in `xm.save`.
    stock = dataclasses.replace(call, trainer=_as_stock(call.trainer), upstream=upstream)
    return stock.export(given, source=model, needs_all_ranks=True)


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

    def write(stage: Stage, *_: nn.Module | object) -> None:
        settings = getattr(trainer, "trn_config", None) or getattr(trainer.accelerator.state, "mp_plugin", None)
        if getattr(settings, "async_save", False):
            raise SaveError("with async_save, they may still be being written")
        neuron.consolidate(folder, stage.path, _shard_count(trainer))
        for entry in folders.present(stage.path, folders.MODEL_ENTRIES)[:1]:
            specs = {name: stored.spec for name, stored in folders.read_weights(entry).items()}
            with contextlib.suppress(architecture.NotBuiltError):
                completeness.require_architecture(folder / folders.CONFIG, specs)

    ranks = trainers.all_ranks(trainer, call.options.timeout)
    job = SaveJob(Inventory(), folder, call.options, write, Writes.FROM_ELSEWHERE, step=trainer.state.global_step)
    try:
        engine.save(dataclasses.replace(job, ranks=ranks, may_write=ranks.rank == 0, needs_all_ranks=True))
    except SaveError as error:
        raise SaveError(
            f"{folder} holds shards, but no model yet: {describe(error.__cause__ or error).rstrip('.')}. The shards "
            f"are kept. Bring all of them into that folder, then run: {neuron.consolidate_command(folder)}"
        ) from error
