"""`ResumePlan`: where a `train()` starts. The ranks agree on it in one meeting, before anything is loaded.

1. (each node) List the checkpoints on its disk. (all ranks) Examine those that `choose` asks about.
2. (rank 0, then each node) Put back what an interrupted second write of the chosen one has moved aside.
3. (rank 0) Read how it is sharded, and its batch. Each node may see another part of it.
"""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import Trainer, TrainingArguments

from hfsavefix import trainers
from hfsavefix.checkpoints import checkpoint, committing, experiment, for_trainer, replacing, sharding
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.checkpoint import UNFINISHED
from hfsavefix.checkpoints.choosing import Purpose, Request
from hfsavefix.checkpoints.listing import TRAINERS, Listing
from hfsavefix.checkpoints.record import Record
from hfsavefix.checkpoints.sharding import Format, Sharding
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.log import logger
from hfsavefix.options import ActiveFixes, Options
from hfsavefix.ranks.session import Session
from hfsavefix.resume import global_batch, row_order
from hfsavefix.resume.global_batch import SavedBatch

_FIXES = ("safe-checkpoint", "resume-anywhere")  # without either, the ranks do not meet


@dataclasses.dataclass(frozen=True)
class ResumePlan:
    argument: object = None  # what upstream's `train` gets as `resume_from_checkpoint`
    checkpoint: Path | None = None  # None if the run starts afresh, or if upstream is about to refuse the argument
    state: dict[str, Any] | None = None  # its trainer_state.json
    # With `resume-anywhere`:
    sharding: Sharding | None = None
    batch: SavedBatch = dataclasses.field(default_factory=SavedBatch)
    rows_were_seeded: bool = False
    # With `auto_resume`:
    starts_from: str = ""  # the path that the script passes at every start
    is_automatic: bool = False  # the checkpoint is the run's own last one
    run_has_ended: bool = False  # it has stopped early, so no step is trained, though Trainer would go on
    outcome: dict[str, Any] = dataclasses.field(default_factory=dict)  # what `train()` has returned after it


def path_in(argument: object) -> Path | None:
    """Returns the path that a script has passed as `resume_from_checkpoint`, if it has passed one."""
    return Path(argument) if argument and isinstance(argument, (str, os.PathLike)) else None


def names_the_last(trainer: Trainer, argument: object) -> bool:
    """Returns whether the script has looked up the last checkpoint, on a disk that may be behind the mirror."""
    named, folder = path_in(argument), _output_dir(trainer)
    if named is None or named.resolve().parent != folder.resolve():
        return False
    held = checkpoint.read_all(folder, TRAINERS)
    finished = [each for each in held if each.is_finished]
    return named.name in [each.path.name for each in (*held[:1], *finished[:1])]


def agree(trainer: Trainer, argument: object, is_the_last: bool, options: Options, fixes: ActiveFixes) -> ResumePlan:
    """Collective, unless the run starts afresh. `is_the_last` is what `names_the_last` has said before any fetch."""
    is_asked = argument is True or path_in(argument) is not None
    if not (options.auto_resume or (is_asked and any(fix in fixes.on for fix in _FIXES))):
        return ResumePlan(argument)
    session, plan = trainers.session_of(trainer, options.timeout), ResumePlan(argument)
    call = f"train() with {'auto_resume' if options.auto_resume else 'resume_from_checkpoint'}"
    with committing.meeting(session, call, _output_dir(trainer)):
        if options.auto_resume:
            plan = _with_the_runs_own(trainer, argument, is_the_last, session)
        if plan.argument and not plan.checkpoint and "safe-checkpoint" in fixes.on:
            plan = _with_the_one_asked_for(plan, trainer, session)
        plan = _with_its_state(plan, trainer)
        if "resume-anywhere" in fixes.on:
            plan = _with_its_sharding(plan, trainer, session)
        if plan.is_automatic:
            has_ended, outcome = session.step("ended", None, lambda _: _end_of(plan, trainer))
            return dataclasses.replace(plan, run_has_ended=has_ended, outcome=outcome)
        return plan


def _output_dir(trainer: Trainer) -> Path:
    return Path(trainer.args.output_dir or "")


def _with_the_runs_own(trainer: Trainer, argument: object, is_the_last: bool, session: Session) -> ResumePlan:
    """Takes the run's last complete checkpoint. Without one, the run starts afresh or from the path that is named."""
    named = os.fspath(argument) if isinstance(argument, (str, os.PathLike)) else ""
    named, is_the_last = session.tell("named", (named, is_the_last), 0)  # each node may have looked by itself
    listed = for_trainer.listing_of(trainer, _output_dir(trainer), session, "own ")
    if is_the_last and UNFINISHED in listed.at(listed.folder / Path(named).name).problems:
        named = ""
    if own := listed.take(Request(Purpose.AUTO_RESUME, starts_from="" if is_the_last else named)):
        if session.rank == 0 and (record := records.read(own.contents)):
            experiment.require_the_same(trainer, record, str(own.path))
        _put_back(own.path, listed)
        return ResumePlan(str(own.path), own.path, starts_from=named, is_automatic=True)
    if session.rank == 0 and not named:
        logger.info(f"{listed.folder} has no checkpoint, so the run starts afresh")
    return ResumePlan(named or None, starts_from=named)


def _with_the_one_asked_for(plan: ResumePlan, trainer: Trainer, session: Session) -> ResumePlan:
    asked = path_in(plan.argument)
    listed = for_trainer.listing_of(trainer, _output_dir(trainer) if asked is None else asked.parent, session)
    taken = listed.take_to_resume(asked)
    if taken is None:
        return plan
    _put_back(taken.path, listed)
    argument = plan.argument if taken.path == asked else str(taken.path)
    return dataclasses.replace(plan, argument=argument, checkpoint=taken.path)


def _put_back(chosen: Path, listed: Listing) -> None:
    session = listed.session
    for turn, is_mine in (
        ("rank 0", session.rank == 0),
        ("each node", listed.lists_for_its_node),
    ):  # two may share a disk
        if is_mine:
            replacing.put_back(chosen, replacing.TRAINERS)
        session.wait(f"put back by {turn}")
    if session.rank == 0 and not listed.loads_in_its_own_way and not checkpoints.has_optimizer_state(chosen):
        logger.warning(f"{chosen} is missing the state of the optimizer or of the schedule, so neither is restored")


def _with_its_state(plan: ResumePlan, trainer: Trainer) -> ResumePlan:
    """Reads it from the checkpoint that we have chosen or, if we have not, from the one that upstream will take."""
    folder = plan.checkpoint or path_in(plan.argument)
    if folder is None and plan.argument is True and os.path.isdir(trainer.args.output_dir or ""):
        folder = path_in(transformers.trainer.get_last_checkpoint(trainer.args.output_dir))
    if folder is None or not (folder / checkpoints.STATE).is_file():
        return plan
    return dataclasses.replace(plan, checkpoint=folder, state=folders.read_json(folder / checkpoints.STATE))


def _with_its_sharding(plan: ResumePlan, trainer: Trainer, session: Session) -> ResumePlan:
    def look(_: object) -> tuple[Sharding, SavedBatch, bool] | None:
        if plan.checkpoint is None or plan.state is None:
            return None
        return (
            sharding.of_checkpoint(plan.checkpoint, sharding.of_run(trainer).format),
            global_batch.of_checkpoint(plan.checkpoint, plan.state, trainer),
            row_order.was_seeded(plan.checkpoint),
        )

    seen = session.step("looked", None, look)
    if seen is None:
        return plan
    (found, ranks, backend), batch, was_seeded = seen
    saved = Sharding(Format(found), ranks, backend)
    return dataclasses.replace(plan, sharding=saved, batch=SavedBatch(*batch), rows_were_seeded=was_seeded)


def _end_of(plan: ResumePlan, trainer: Trainer) -> tuple[bool, dict[str, Any]]:
    assert plan.checkpoint is not None and plan.state is not None
    record = records.read(plan.checkpoint) or Record()
    return _has_ended(record, plan.state, trainer.args), record.outcome


def _has_ended(record: Record, state: dict[str, Any], args: TrainingArguments) -> bool:
    """Returns whether the run has stopped early or for good. More steps revive only one that ran out of steps."""
    if not record.ended_at or record.step == state["max_steps"]:
        return False
    is_longer = (
        args.max_steps > record.ended_at if args.max_steps > 0 else args.num_train_epochs > state["num_train_epochs"]
    )
    if record.ended_at >= state["max_steps"] and is_longer:
        return False
    if record.step != record.ended_at and not args.load_best_model_at_end:  # release 0.3 let Trainer delete the last
        raise SaveError(
            f"this run has ended at step {record.ended_at}, and only its checkpoint of step {record.step} is left, so "
            "a save would replace the final model with that. To go on from it all the same, drop auto_resume."
        )
    logger.info(f"this run has ended at step {record.ended_at}: no step is trained. To go on, drop auto_resume")
    return True
