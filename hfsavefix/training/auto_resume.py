"""`auto_resume`: where a start of the same command goes on from, and the checkpoint that each start ends with."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers import EarlyStoppingCallback, Trainer, TrainerState

from hfsavefix import hooks, trainers
from hfsavefix.checkpoints import catalogue, committing, facts, of_trainer
from hfsavefix.checkpoints import record as records
from hfsavefix.checkpoints.choosing import Chooser
from hfsavefix.errors import SaveError
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.formats.checkpoints import Damage
from hfsavefix.log import logger
from hfsavefix.training import signals as termination

_CALL = "train() with auto_resume"
_users: dict[Path, weakref.ref[Trainer] | None] = {}  # by folder: the Trainer that may try again; None once it is done


def require_possible(trainer: Trainer) -> None:
    folder = _folder(trainer).resolve()
    user = _users.setdefault(folder, weakref.ref(trainer))
    if user is None or user() is not trainer:
        raise SaveError(
            f"this process has trained in {folder} already, and auto_resume would take those checkpoints for this "
            "run's. Give each Trainer, and each call of train(), an output_dir of its own."
        )
    if trainer.args.save_only_model:
        raise SaveError("auto_resume needs the optimizer's state in each checkpoint. Set save_only_model=False.")


def _folder(trainer: Trainer) -> Path:
    return Path(trainer.args.output_dir or "")


def means_the_latest(trainer: Trainer, given: object) -> bool:
    """Scripts find the latest checkpoint themselves, on a disk that may be behind the mirror. Ask before a fetch."""
    if not isinstance(given, (str, os.PathLike)) or Path(given).resolve().parent != _folder(trainer).resolve():
        return False
    held = catalogue.entries(_folder(trainer), "checkpoint-*")
    return Path(given).name in [each.path.name for each in (*held[:1], *[e for e in held if e.is_finished][:1])]


@contextlib.contextmanager
def started(trainer: Trainer, given: object, is_the_latest: bool, timeout: float | None) -> Iterator[object]:
    """Collective. Surrounds `train`, and yields what that gets in place of `resume_from_checkpoint`."""
    named = os.fspath(given) if given and isinstance(given, (str, os.PathLike)) else ""
    session = trainers.session_of(trainer, timeout)
    with committing.meeting(session, _CALL, _folder(trainer)):
        named, is_the_latest = session.tell("named", (named, is_the_latest), 0)  # each node may have looked by itself
        chooser = of_trainer.chooser_for(trainer, _folder(trainer), session)
        if is_the_latest and catalogue.UNFINISHED in chooser.lacks(Path(named)):
            named = ""
        own = _own_checkpoint(chooser, named, is_the_latest)
        is_over = session.step("over", None, lambda _: own is not None and _is_over(own, trainer))
    if session.rank == 0 and not (own or named):
        logger.info(f"{_folder(trainer)} has no checkpoint, so the run starts afresh")
    course = _Course(trainer)
    # Another evaluation at the start would try early stopping's patience.
    once = {"eval_on_start": False} if own and hasattr(trainer.args, "eval_on_start") else {}
    with (
        hooks.replacing(trainer.args, **once),
        hooks.replacing(facts.start_of(trainer), named=named, is_over=is_over, has_ended=course.has_ended),
        hooks.between_steps(trainer, course.between_steps),
        hooks.calling_first(trainer, course),
        course.signals.handled(),
    ):
        yield str(own) if own else named or None
        course.exit_if_signalled()
    _users[_folder(trainer).resolve()] = None
    if course.signals.received:  # just now, after the last vote
        raise termination.exit_for(course.signals.received)


def _own_checkpoint(chooser: Chooser, named: str, is_the_latest: bool) -> Path | None:
    """Returns the run's last checkpoint that lacks nothing, or None if it starts afresh or from `named`."""
    held = chooser.held()
    last = chooser.last(held, Damage.MINOR)
    if named and not is_the_latest and not (last and last.run and last.run.named == named):
        return None
    if last is None:
        if all(catalogue.UNFINISHED in chooser.lacks(each.path) for each in held):
            return None
        # A new start would rotate away what is left of the run.
        raise SaveError(f"{chooser.why_there_is_none(held)} To name the last one, drop auto_resume.")
    if chooser.session.rank == 0 and (passed_over := chooser.passed_over(last, held)):
        logger.warning(f"the last complete checkpoint is {last.path}. {passed_over}")
    return last.path


def _is_over(checkpoint: Path, trainer: Trainer) -> bool:
    """Whether the run has ended at another step than Trainer would see. More steps revive only one that ran out."""
    contents, args = catalogue.entry(checkpoint).contents, trainer.args
    record, state = records.read(contents), folders.read_json(contents / checkpoints.STATE)
    if record is None or not record.ended_at or record.step == state["max_steps"]:
        return False
    is_longer = (
        args.max_steps > record.ended_at if args.max_steps > 0 else args.num_train_epochs > state["num_train_epochs"]
    )
    if record.ended_at >= state["max_steps"] and is_longer:
        return False
    logger.info(f"this run has ended at step {record.ended_at}: no step is trained. To go on, drop auto_resume")
    return True


class _Course(hooks.Callback):
    """One start of the run."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.signals = trainer, termination.Signals()
        self.saved: tuple[int, bool] = (0, False)  # the last checkpoint's step, and whether it has the early stop
        self.may_stop_early = self.has_stopped_early = self.is_save_due = False

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        """Unless asked to, Trainer forgets how long early stopping has waited."""
        self.saved = state.global_step, False
        for callback in self.trainer.callback_handler.callbacks:
            saved = (getattr(state, "stateful_callbacks", None) or {}).get(type(callback).__name__)
            if isinstance(callback, EarlyStoppingCallback) and isinstance(saved, dict):
                vars(callback).update(saved["attributes"])

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.signals.take_over()

    def on_save(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self.saved = state.global_step, self.has_stopped_early
        self.may_stop_early = self.is_save_due = False

    def has_ended(self) -> bool:
        """A stop that follows from an evaluation or a log is early stopping. Any other may be a time limit."""
        self.has_stopped_early |= self.may_stop_early and self.trainer.control.should_training_stop
        return self.has_stopped_early or self.trainer.state.global_step >= self.trainer.state.max_steps

    def between_steps(self, log_evaluate_and_save: Callable[[], object], ends_an_epoch: bool) -> None:
        control, state = self.trainer.control, self.trainer.state
        is_epochs_last_step = not ends_an_epoch and state.epoch % 1 == 0
        # A resume from before the epoch's evaluation would leave that out.
        if is_epochs_last_step and control.should_save and self._evaluates_each_epoch:
            control.should_save, self.is_save_due = False, True
        control.should_save |= ends_an_epoch and self.is_save_due
        self.may_stop_early = not control.should_training_stop
        log_evaluate_and_save()
        has_ended, self.may_stop_early = self.has_ended(), False
        stops = self.trainer.control.should_training_stop
        if not ends_an_epoch and (stops or is_epochs_last_step):  # the loop ends the epoch next
            return
        number = self.signals.agreed(self.trainer)
        if (number or stops) and self.saved != (state.global_step, self.has_stopped_early):
            self._save_out_of_turn(log_evaluate_and_save)
        if stops and has_ended:
            self._tell_the_best()
        if number and stops and not has_ended and not self.signals.has_told_the_script:
            self.signals.received = None  # the script ends here anyway, and the next start would not know that
        elif number:
            self._exit(number)

    @property
    def _evaluates_each_epoch(self) -> bool:
        args = self.trainer.args
        return (getattr(args, "eval_strategy", None) or getattr(args, "evaluation_strategy", None)) == "epoch"

    def _save_out_of_turn(self, log_evaluate_and_save: Callable[[], object]) -> None:
        state = self.trainer.state
        if self.saved[0] != state.global_step == getattr(state, "best_global_step", None):
            state.best_global_step = None  # the unbroken run has no checkpoint here that it could load as the best
        self.trainer.control.should_save = True
        log_evaluate_and_save()  # it has done the rest

    def _tell_the_best(self) -> None:
        """With a limit of one, Trainer ends by deleting every other checkpoint."""
        state, args = self.trainer.state, self.trainer.args
        if args.save_total_limit == 1 and state.best_model_checkpoint and args.process_index == 0:
            best = Path(state.best_model_checkpoint)
            if best.resolve().parent == _folder(self.trainer).resolve() and (record := records.read(best)):
                records.write(best, dataclasses.replace(record, ended_at=state.global_step))

    def exit_if_signalled(self) -> None:
        if number := self.signals.agreed(self.trainer):
            self._exit(number)

    def _exit(self, number: int) -> None:
        getattr(self.trainer, "_finish_current_push", bool)()
        if self.trainer.args.process_index == 0:
            step = self.trainer.state.global_step
            logger.warning(
                f"{signal.Signals(number).name}: stopping after step {step}. The same command goes on from there"
            )
        raise termination.exit_for(number)
