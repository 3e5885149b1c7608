"""`auto_resume`: the checkpoint that each start of the same command ends with. `resume/plan.py` finds it again."""

from __future__ import annotations

import contextlib
import signal
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers import EarlyStoppingCallback, Trainer

from hfsavefix import trainers
from hfsavefix.errors import SaveError
from hfsavefix.log import logger
from hfsavefix.training import signals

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


def _is_within_a_generation(trainer: Trainer) -> bool:
    """TRL's GRPO and RLOO train several steps on one set of completions, which no checkpoint holds."""
    args = trainer.args
    cycle = (getattr(args, "steps_per_generation", None) or 0) * getattr(args, "num_iterations", 1)
    return cycle > 0 and getattr(trainer, "_step", 0) % cycle != 0


class AutoResume:
    """Checkpoints on a signal and at the last step."""

    eval_on_start = False  # at a resume, another evaluation would try early stopping's patience

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.handlers = trainer, signals.Handlers()
        self.saved: tuple[int, bool] = (0, False)  # the last checkpoint's step, and whether it has the early stop
        self.may_stop_early = self.has_stopped_early = self.is_save_due = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Surrounds `train()`. A signal that comes after the last step still ends the process."""
        with self.handlers.handled():
            yield
            if number := signals.agreed(self.handlers.received, self.trainer):
                self._exit(number)
        _users[_folder(self.trainer).resolve()] = None
        if self.handlers.received:  # just now, after the last vote
            raise signals.exit_for(self.handlers.received)

    def begin_training(self) -> None:
        """Restores how long early stopping has waited, which Trainer forgets unless it is asked not to."""
        state = self.trainer.state
        self.saved = state.global_step, False
        for callback in self.trainer.callback_handler.callbacks:
            saved = (getattr(state, "stateful_callbacks", None) or {}).get(type(callback).__name__)
            if isinstance(callback, EarlyStoppingCallback) and isinstance(saved, dict):
                vars(callback).update(saved["attributes"])

    def note_a_checkpoint(self) -> None:
        self.saved = self.trainer.state.global_step, self.has_stopped_early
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
        if not (ends_an_epoch or stops) and _is_within_a_generation(self.trainer):
            return
        number = signals.agreed(self.handlers.received, self.trainer)
        if (number or stops) and self.saved != (state.global_step, self.has_stopped_early):
            self._save_out_of_turn(log_evaluate_and_save)
        if number and stops and not has_ended and not self.handlers.has_told_the_script:
            self.handlers.received = None  # the script ends here anyway, and the next start would not know that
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

    def spare_the_last(self, names: list[str]) -> list[str]:
        """Keeps the last for the next start. With a limit of one, Trainer ends by deleting all but the best."""
        if self.trainer.args.save_total_limit != 1 or not self.trainer.state.best_model_checkpoint:
            return names
        return [name for name in names if Path(name).name != trainers.checkpoint_name(self.trainer)]

    def _exit(self, number: int) -> None:
        if hasattr(self.trainer, "_finish_current_push"):
            self.trainer._finish_current_push()
        if self.trainer.args.process_index == 0:
            step = self.trainer.state.global_step
            logger.warning(
                f"{signal.Signals(number).name}: stopping after step {step}. The same command goes on from there"
            )
        raise signals.exit_for(number)
