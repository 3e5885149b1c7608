"""`Trainer.save_model`, and the push that may follow it."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import nn
from transformers import Trainer

from hfsavefix import bugs, trainers
from hfsavefix.backends import claiming, xla_runtime
from hfsavefix.context import Folder
from hfsavefix.errors import SaveError
from hfsavefix.formats.fingerprints import FAULTY
from hfsavefix.log import logger
from hfsavefix.model.stand_ins import twin as twins
from hfsavefix.model.stand_ins.trainer import copy_of
from hfsavefix.model.tensors import Tensors
from hfsavefix.options import Options
from hfsavefix.saving import engine, side_files
from hfsavefix.saving.request import BaseWeights, Destination, SaveRequest, WriterKind

_COLLECTIVE = ("evaluate", "predict", "_save_optimizer_and_scheduler")  # an override may call these on every rank


class Upstream(NamedTuple):
    """Holds the installed `save_model`, and what is known of its code."""

    save_model: Callable[[Trainer, Folder], object]  # it does not push
    all_ranks_enter_save: bool  # in this release, `_save` itself asks whether the rank writes
    verdict: str = FAULTY


def save(upstream: Upstream, trainer: Trainer, output_dir: Folder | None, options: Options) -> None:
    """Serves a script's own call."""
    folder = trainers.target(trainer, output_dir)
    if trainers.on_xla() and xla_runtime.is_later_host() and not trainer.args.save_on_each_node:
        return _read_along(upstream, trainer, folder, options)
    export(upstream, trainer, folder, options)
    if trainer.args.push_to_hub:
        push(trainer, folder, lambda other: export(upstream, trainer, other, options))
    return None


def export(upstream: Upstream, trainer: Trainer, folder: Folder, options: Options) -> None:
    """Saves the Trainer's model without a push."""
    run_on_all_ranks(request_for(upstream, trainer, folder, options), trainer)


def run_on_all_ranks(request: SaveRequest, trainer: Trainer) -> None:
    engine.save(dataclasses.replace(request, session=trainers.session_of(trainer, request.options.timeout)))


def _read_along(upstream: Upstream, trainer: Trainer, folder: Folder, options: Options) -> None:
    """Reads the tensors on a later host of an SPMD pod. The first host publishes, but reading takes them all."""
    args = trainer.args
    is_saved_twice = args.push_to_hub and Path(folder).absolute() != Path(args.output_dir or "").absolute()
    for _ in range(2 if is_saved_twice else 1):
        request = request_for(upstream, trainer, folder, options)
        with tempfile.TemporaryDirectory() as scratch:
            path = request.folder if request.is_override else Path(scratch)
            run_on_all_ranks(dataclasses.replace(request, folder=path, only_reads=True), trainer)


def save_for_a_logger(upstream: Upstream, trainer: Trainer, output_dir: Folder | None, options: Options) -> None:
    """Serves W&B and DVCLive, which save through a second Trainer on rank 0 alone, so no other rank will come."""
    request = request_for(upstream._replace(verdict=FAULTY), trainer, trainers.target(trainer, output_dir), options)
    if not request.claim.is_split or trainer.accelerator.num_processes == 1:
        return engine.save(request)
    request.folder.mkdir(parents=True, exist_ok=True)
    logger.warning(
        f"no weights were written to {request.folder}: another Trainer sharded this model, and one rank cannot "
        "gather it. Call save_model() on that Trainer, on every rank."
    )
    return None


def push(trainer: Trainer, exported: Folder, export: Callable[[Folder], object]) -> None:
    """Calls `push_to_hub`, which saves into `args.output_dir` and uploads that, but spares it a second export."""

    def save_model(output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = trainers.target(trainer, output_dir)
        if Path(folder).absolute() != Path(exported).absolute():
            export(folder)

    revision = {"revision": trainer.args.hub_revision} if hasattr(trainer.args, "hub_revision") else {}
    with copy_of(trainer, save_model=save_model) as clone, bugs.theirs():
        clone.push_to_hub(commit_message="Model save", **revision)  # type: ignore[arg-type]


def request_for(upstream: Upstream, trainer: Trainer, folder: Folder, options: Options) -> SaveRequest:
    """Returns the request for this rank alone. On XLA this first runs the pending graph, as every rank must."""
    if trainers.on_xla():
        xla_runtime.settle()
    args, model, path = trainer.args, trainers.model_of(trainer), Path(folder).absolute()
    output_dir = Path(args.output_dir or "")
    with engine.reported(path):
        claim = claiming.claim(model)
    if trainers.has_an_override(trainer):
        writer = WriterKind.OVERRIDE
    else:
        writer = WriterKind.STREAMABLE if getattr(args, "save_safetensors", True) else WriterKind.STOCK
    may_read_the_base = not trainers.has_stock_writer(trainer) and trainers.stock_gathers(trainer)
    # Under FSDP a node other than the first may hold no weights yet. On XLA upstream's save has a rendezvous.
    is_on_each_node = trainer.is_fsdp_enabled and args.save_on_each_node
    # A push may still be reading the files that are about to be replaced.
    may_be_pushing = path.resolve().is_relative_to(output_dir.resolve())
    return SaveRequest(
        model,
        path,
        options._replace(progress=not args.disable_tqdm, rescue_in=output_dir.absolute()),
        partial(_write, trainer),
        claim=claim,
        step=trainer.state.global_step,
        optimizer=trainers.optimizer_of(trainer),
        base_weights=BaseWeights.ALL if may_read_the_base else BaseWeights.CHANGED,
        writer=writer,
        write_live=partial(_write_live, upstream, trainer),
        saves_plain_models=trainers.saves_its_model_as_it_is(trainer),
        verdict=upstream.verdict,
        stand_by=partial(_stand_by, trainer) if upstream.all_ranks_enter_save else None,
        folder_as_spelled=folder,
        before_publishing=getattr(trainer, "_finish_current_push", None) if may_be_pushing else None,
        call="save_model()",
        is_collective=is_on_each_node or (trainers.on_xla() and upstream.verdict != FAULTY),
        may_write=trainers.may_write(trainer),
    )


def _write(
    trainer: Trainer, request: SaveRequest, destination: Destination, twin: nn.Module | None, state: Tensors | None
) -> None:
    """Calls the Trainer's `_save`."""

    def save(saver: Trainer, **more: object) -> None:
        # transformers 5 empties the dict that it is given, and this may be tried twice.
        with side_files.writing(request, destination, saver, **more) as folder, bugs.theirs():
            saver._save(folder) if state is None else saver._save(folder, state_dict=dict(state))

    if not request.is_override:
        return side_files.write(trainer, twin, destination, save)
    if twin is None or twin is trainer.model:
        return save(trainer)
    if trainers.is_sharded_by_transformers(trainer.model):
        state = None  # as on stock
    on_the_live_model = {name: getattr(trainer, name) for name in _COLLECTIVE}
    with copy_of(trainer, model=twin, **on_the_live_model) as clone:
        return save(clone, require_current=partial(_require_unchanged, trainer, _sample(trainer)))


def _sample(trainer: Trainer) -> object:
    return claiming.claim(trainers.model_of(trainer)).sample()


def _require_unchanged(trainer: Trainer, before: object) -> None:
    if _sample(trainer) != before:
        raise SaveError(
            "an override has changed the sharded model after it was gathered. Change self.model's own parameters "
            "there, or make the change before you call save_model()"
        )


def _stand_by(trainer: Trainer, request: SaveRequest, destination: Destination, twin: nn.Module | None) -> None:
    """Runs an override on a rank that does not write, since it may hold a barrier, or write a file for each rank."""
    if twin is not None and not trainers.has_stock_writer(trainer):
        twins.mute(twin)
    try:
        _write(trainer, request, destination, twin, None if twin is None else {})
    except Exception as error:
        if twin is None or isinstance(error, OSError):  # other errors come from the twin's missing weights
            raise


def _write_live(upstream: Upstream, trainer: Trainer, request: SaveRequest, destination: Destination) -> None:
    side_files.stage_the_model_card(trainers.model_of(trainer), destination)
    with side_files.writing(request, destination, trainer) as folder, bugs.theirs():
        upstream.save_model(trainer, folder)
