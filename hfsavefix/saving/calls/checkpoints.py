"""The model's part of a checkpoint. It stays in the backend's own format, and keeps the model's precision."""

from __future__ import annotations

import dataclasses
from functools import partial

from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.context import Context, Folder, Kind
from hfsavefix.model import overrides, wrappers
from hfsavefix.model.stand_ins.trainer import copy_of
from hfsavefix.saving import engine
from hfsavefix.saving.calls import save_model
from hfsavefix.saving.calls.save_model import Call, TrainerExporter
from hfsavefix.saving.plan import planning
from hfsavefix.storage import disk, staging
from hfsavefix.storage.staging import Stage


def is_being_written(trainer: Trainer) -> bool:
    """`_internal_call` does not tell: scripts pass it too. An override may leave out upstream's method."""
    is_overridden = not overrides.are_trainers(trainer, "_save_checkpoint")
    return trainers.is_asked_to_checkpoint(trainer) and (context.current().kind is Kind.CHECKPOINT or is_overridden)


def save(call: Call, folder: Folder) -> None:
    trainer, call = call.trainer, dataclasses.replace(call, options=call.options.for_checkpoints())
    exporter = TrainerExporter(call, folder)
    exporter.waits_for_push = False  # that uploads copies of an earlier checkpoint's files
    job = save_model.job_for(call, folder, exporter)
    # An override may also save to another folder, with no shards beside it.
    checkpoint = context.current().folder or trainers.checkpoint_folder(trainer, getattr(trainer, "_trial", None))
    has_shards = job.folder == checkpoint and not trainer.args.save_only_model
    if has_shards and trainers.on_xla():
        job.folder.mkdir(parents=True, exist_ok=True)  # every rank adds its optimizer shard, shared disk or not
    has_adapter = wrappers.has_adapter(wrappers.bare(trainers.model_of(trainer)))
    if not has_shards or (not job.claim.unclaimed and (trainers.stock_gathers(trainer) or has_adapter)):
        return engine.save(job, trainers.session_of(trainer, call.options.timeout))

    # The weights stay sharded. With the config beside them, `recover` needs nothing else.
    inventory = job.claim.inventory(trainers.model_of(trainer))
    is_ours = not exporter.is_override and planning.can_stream(inventory)
    if is_ours and trainer.args.should_save:
        with engine.reported(job.folder), Stage(job.folder) as stage:
            planning.learn_names(inventory, stage.path, partial(exporter.write, stage))
            _move_side_files(stage)
    # Under ZeRO upstream would write them again, and raise over one that we have just worked round.
    with copy_of(trainer, **({"_save": lambda *_, **__: None} if is_ours else {})) as clone:
        with context.entered(Context(Kind.DELEGATED, clone, job.folder)):
            call.upstream(clone, folder)
        return None


def _move_side_files(stage: Stage) -> None:
    for path in staging.files_in(stage.path):
        target = stage.folder / path.relative_to(stage.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        disk.move(path, target)
