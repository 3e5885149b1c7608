"""The model's part of a checkpoint. It stays in the backend's own format, and keeps the model's precision."""

from __future__ import annotations

import dataclasses
import traceback
from functools import partial
from pathlib import Path

from hfsavefix import engine, trainers
from hfsavefix.backends import claiming
from hfsavefix.frontends.save_model import Call
from hfsavefix.model import wrappers
from hfsavefix.plan import planning
from hfsavefix.storage import disk, staging
from hfsavefix.storage.staging import Stage
from hfsavefix.trainers import Folder

_CHECKPOINTING = ("_save_checkpoint", "_tune_save_checkpoint", "_maybe_log_save_evaluate")


def is_being_written() -> bool:
    """Whether the training loop is asking. `_internal_call` does not tell: scripts and callbacks pass it too."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return next((name for name in callers if name in (*_CHECKPOINTING, "call_event")), None) in _CHECKPOINTING


def save(call: Call, given: Folder) -> None:
    trainer, folder = call.trainer, Path(given).absolute()
    call = dataclasses.replace(call, options=call.options.for_checkpoints())
    model = trainers.model_of(trainer)
    claim = claiming.claim(model)
    if trainers.on_xla():
        folder.mkdir(parents=True, exist_ok=True)  # every rank adds its optimizer shard, shared disk or not
    # An override of `_save_checkpoint` may also save to a folder such as `best`, with no shards beside it.
    is_extra = str(trainer.state.global_step) not in folder.name
    has_weights = trainers.stock_gathers(trainer) or trainer.args.save_only_model or is_extra
    if not claim.unclaimed and (has_weights or wrappers.has_adapter(wrappers.bare(model))):
        return call.export(given, before_publishing=None)  # a push uploads copies of an earlier checkpoint's files

    # The weights stay sharded. With the config beside them, `recover` needs nothing else.
    inventory = claim.inventory(model)
    is_ours = trainers.has_stock_writer(trainer) and planning.can_stream(inventory)
    if is_ours and trainer.args.should_save:
        with engine.reported(folder), Stage(folder) as stage:
            write = partial(call.job(given).write, stage)
            planning.streamed(inventory, call.options, "", stage.path, write)
            for path in staging.files_in(stage.path):
                (folder / path.relative_to(stage.path)).parent.mkdir(parents=True, exist_ok=True)
                disk.move(path, folder / path.relative_to(stage.path))
    # Under ZeRO upstream would write them again, and raise over one that we have just worked round.
    with trainers.copy_of(trainer, **({"_save": lambda *_, **__: None} if is_ours else {})) as clone:
        call.upstream(clone, given)
    return None
