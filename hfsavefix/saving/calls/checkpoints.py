"""The model's part of a checkpoint. It stays in the backend's own format, and keeps the model's precision."""

from __future__ import annotations

import dataclasses
from functools import partial

from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.context import Context, Folder, Kind
from hfsavefix.model import overrides, wrappers
from hfsavefix.model.stand_ins.trainer import copy_of
from hfsavefix.options import Options
from hfsavefix.saving import engine
from hfsavefix.saving.calls import save_model
from hfsavefix.saving.calls.save_model import Upstream
from hfsavefix.saving.request import SaveRequest
from hfsavefix.storage import disk, staging
from hfsavefix.storage.staging import Stage


def is_being_written(trainer: Trainer) -> bool:
    """Returns whether a save now is a checkpoint's. `_internal_call` does not tell, since scripts pass it too."""
    is_overridden = not overrides.are_stock_methods(trainer, "_save_checkpoint")  # it may never call upstream's
    return trainers.is_asked_to_checkpoint(trainer) and (context.current().kind is Kind.CHECKPOINT or is_overridden)


def save(upstream: Upstream, trainer: Trainer, folder: Folder, options: Options) -> None:
    request = save_model.request_for(upstream, trainer, folder, options.for_checkpoints())
    # An override may also save to another folder, with no shards beside it.
    checkpoint = context.current().folder or trainers.checkpoint_folder(trainer, getattr(trainer, "_trial", None))
    has_shards = request.folder == checkpoint and not trainer.args.save_only_model
    if has_shards and trainers.on_xla():
        request.folder.mkdir(parents=True, exist_ok=True)  # every rank adds its optimizer shard, shared disk or not
    has_adapter = wrappers.has_adapter(wrappers.bare(trainers.model_of(trainer)))
    if not has_shards or (not request.claim.unclaimed and (trainers.stock_gathers(trainer) or has_adapter)):
        # It need not wait for a push, which uploads copies of an earlier checkpoint's files.
        save_model.run_on_all_ranks(dataclasses.replace(request, before_publishing=None), trainer)
    else:
        _save_beside_the_shards(upstream, trainer, request)


def _save_beside_the_shards(upstream: Upstream, trainer: Trainer, request: SaveRequest) -> None:
    """Leaves the weights sharded, and writes the side files. With the config there, `recover` needs nothing else."""
    from hfsavefix.saving.plan import planning, streamable

    inventory = request.claim.inventory(trainers.model_of(trainer))
    is_ours = not request.is_override and streamable.can_stream(inventory)
    if is_ours and trainer.args.should_save:
        with engine.reported(request.folder), Stage(request.folder) as stage:
            planning.learn_names(inventory, stage.path, partial(request.write, request, stage))
            _move_side_files(stage)
    # Under ZeRO upstream would write them again, and raise over one that we have just worked round.
    replacements = {"_save": lambda *_, **__: None} if is_ours else {}
    with copy_of(trainer, **replacements) as clone, context.entered(Context(Kind.DELEGATED, clone, request.folder)):
        upstream.save_model(clone, request.folder_as_spelled)


def _move_side_files(stage: Stage) -> None:
    for path in staging.files_in(stage.path):
        target = stage.folder / path.relative_to(stage.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        disk.move(path, target)
