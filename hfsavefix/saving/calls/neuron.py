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
from hfsavefix.options import Options
from hfsavefix.saving import engine
from hfsavefix.saving.calls import save_model
from hfsavefix.saving.calls.save_model import Upstream
from hfsavefix.saving.plan import architecture
from hfsavefix.saving.request import SaveRequest, into_a_path


def export(upstream: Upstream, trainer: Trainer, folder: Folder, options: Options) -> None:
    def on_a_copy(_: Trainer, to: Folder) -> None:
        with copy_of(trainer) as clone:
            upstream.save_model(clone, to)

    if writes_shards(trainer):
        with context.entered(Context(Kind.DELEGATED, folder=Path(folder).absolute())):
            on_a_copy(trainer, folder)
        return _consolidate(trainer, Path(folder).absolute(), options)

    # optimum-neuron's patch moves the weights to the host, which the engine does a few at a time.
    stock = _as_stock(trainer)
    stock.model = twin.build(trainers.model_of(stock))
    vars(stock.model).pop("save_pretrained", None)
    request = save_model.request_for(upstream._replace(save_model=on_a_copy), stock, folder, options)
    # Upstream's save is collective too. The master alone writes, as in `xm.save`.
    return save_model.run_on_all_ranks(dataclasses.replace(request, is_collective=True), stock)


def writes_shards(trainer: Any) -> bool:
    return neuron.has_parallel_layers(trainer.model) or _shard_count(trainer) > 1


def _shard_count(trainer: Trainer) -> int:
    return getattr(trainer.args, "tensor_parallel_size", 1) * getattr(trainer.args, "pipeline_parallel_size", 1)


def _as_stock(trainer: Trainer) -> Trainer:
    """Returns a Trainer with the same attributes, whose `_save` writes the side files. From 0.4 Neuron's is none."""
    stock = object.__new__(Trainer)
    vars(stock).update(vars(trainer), is_fsdp_enabled=False, is_deepspeed_enabled=False, deepspeed=None)
    if not hasattr(trainer.args, "save_safetensors"):
        stock.args = copy.copy(trainer.args)
        vars(stock.args)["save_safetensors"] = True
    return stock


def _consolidate(trainer: Trainer, folder: Path, options: Options) -> None:
    """Collective. Joins the shards that upstream has written. They stay, whatever happens."""

    def write(stage: Path, *_: object) -> None:
        settings = getattr(trainer, "trn_config", None) or getattr(trainer.accelerator.state, "mp_plugin", None)
        if getattr(settings, "async_save", False):
            raise SaveError("with async_save, they may still be being written")
        neuron.consolidate(folder, stage, _shard_count(trainer))
        for entry in folders.present(stage, folders.MODEL_ENTRIES)[:1]:
            specs = {name: stored.spec for name, stored in folders.read_weights(entry).items()}
            with contextlib.suppress(architecture.NotBuiltError):
                architecture.require_match(folder / folders.CONFIG, specs)

    session = trainers.session_of(trainer, options.timeout)
    request = SaveRequest(
        Inventory(),
        folder,
        options,
        into_a_path(write),
        step=trainer.state.global_step,
        session=session,
        is_collective=True,
        may_write=session.rank == 0,
    )
    try:
        engine.save(request)
    except SaveError as error:
        raise SaveError(
            f"{folder} holds shards, but no model yet: {describe(error.__cause__ or error).rstrip('.')}. The shards "
            f"are kept. Bring all of them into that folder, then run: {neuron.consolidate_command(folder)}"
        ) from error
