"""`TrainingRun`: all that hfsavefix does and remembers during one call of `train()`.

1. `__init__` fetches from the mirror, agrees on the `ResumePlan`, and makes the parts that this run needs.
2. The shim installs the hooks that its table lists for a run. They are the methods below, and those of the parts.
3. `train` calls upstream, and then saves, exits or waits for the mirror as the options ask.
4. The shim removes the hooks.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.weak import WeakIdKeyDictionary
from transformers import Trainer, TrainerControl
from transformers.trainer_utils import TrainOutput

from hfsavefix import bugs, context, trainers
from hfsavefix.checkpoints import experiment, lineage
from hfsavefix.checkpoints import record as records
from hfsavefix.context import Context, Kind
from hfsavefix.errors import SaveError
from hfsavefix.options import ActiveFixes, Options
from hfsavefix.resume import best, row_order
from hfsavefix.resume import plan as plans
from hfsavefix.resume.global_batch import BatchCheck
from hfsavefix.resume.plan import ResumePlan
from hfsavefix.resume.resharding import Resharding
from hfsavefix.training import auto_resume, outcome, preflight, save_at_end, signals
from hfsavefix.training.auto_resume import AutoResume
from hfsavefix.training.position import Position

if TYPE_CHECKING:
    from hfsavefix.mirror.run import MirroredRun
    from hfsavefix.training.xla_gradients import XlaGradients

_under_way = WeakIdKeyDictionary()  # by Trainer, which may be unhashable


def of(trainer: Trainer | None) -> TrainingRun | None:
    """Returns None outside this Trainer's `train()`."""
    return None if trainer is None else _under_way.get(trainer)


class TrainingRun:
    """Each part is None unless a fix, an option or the checkpoint calls for it."""

    def __init__(self, trainer: Trainer, resume_from_checkpoint: object, options: Options, fixes: ActiveFixes) -> None:
        """Collective if the run resumes, or has `auto_resume` or a mirror."""
        self.trainer, self.options, self.fixes = trainer, options, fixes
        self._has_ended_an_epoch = False
        is_served = trainers.has_stock_checkpoints(trainer)
        self.is_protected = is_served and "safe-checkpoint" in fixes.on
        session = trainers.session_of(trainer, None)
        session.mark_active()

        self.mirror: MirroredRun | None = None
        self.plan = ResumePlan(resume_from_checkpoint)
        if options.auto_resume or options.mirror:
            self._require_options_possible(is_served)
        if is_served:
            is_the_last = options.auto_resume and plans.names_the_last(trainer, resume_from_checkpoint)
            if options.mirror:
                self.mirror = self._fetch_from(options.mirror, resume_from_checkpoint, is_the_last)
            self.plan = plans.agree(trainer, resume_from_checkpoint, is_the_last, options, fixes)
        plan = self.plan
        if self.mirror:
            self.mirror.require_continued(plan.checkpoint)
        lineage.note_start(trainer, plan.checkpoint, plan.starts_from, self.mirror.found if self.mirror else ())
        if self.is_protected:
            with bugs.optional("describe the experiment"):
                resumed = records.read(plan.checkpoint) if plan.checkpoint else None
                lineage.note_experiment(trainer, experiment.begin(trainer, resumed))

        self.resharding: Resharding | None = None
        self.batch_check: BatchCheck | None = None
        if plan.checkpoint and plan.sharding:
            self.resharding = Resharding(trainer, plan.checkpoint, plan.sharding, options.timeout)
            self.batch_check = BatchCheck(trainer, plan.checkpoint, plan.batch)
        self.position = Position(trainer, plan) if self.is_protected else None
        self.auto_resume = AutoResume(trainer) if options.auto_resume else None
        self.xla_gradients = self._xla_gradients() if "xla-fsdp" in fixes.chosen else None
        self.roll_call = preflight.RollCall(session) if "safe-write" in fixes.on and session.size > 1 else None

    def _require_options_possible(self, is_served: bool) -> None:
        if not is_served or getattr(self.trainer, "hp_search_backend", None) is not None:
            raise SaveError(
                "auto_resume and mirror do not serve Neuron, SageMaker or hyperparameter_search. Drop them."
            )
        if self.options.auto_resume:
            auto_resume.require_possible(self.trainer)

    def _fetch_from(self, url: str, argument: object, is_the_last: bool) -> MirroredRun:
        from hfsavefix.mirror import mirror
        from hfsavefix.mirror.run import MirroredRun

        run = MirroredRun(self.trainer, mirror.of(url, self.options.mirror_since), self.options.timeout)
        named = plans.path_in(argument)
        if self.options.auto_resume:
            starts_from = "" if is_the_last or named is None else os.fspath(argument)  # type: ignore[call-overload]
            run.begin(named, starts_from, True, functools.partial(experiment.require_the_same, self.trainer))
        else:
            run.begin(named, "", bool(argument), None)
        return run

    def _xla_gradients(self) -> XlaGradients | None:
        from hfsavefix.training import xla_gradients

        return xla_gradients.of(self.trainer)

    def train(self, upstream: Callable[[], object]) -> object:
        with (
            self._registered(),
            self.auto_resume.listening() if self.auto_resume else contextlib.nullcontext(),
            self.mirror.flushed(signals.Terminated) if self.mirror else contextlib.nullcontext(),
            context.entered(Context(Kind.TRAINING, self.trainer)),
        ):
            save_at_end.forget(self.trainer)
            if "safe-write" in self.fixes.on:
                preflight.warn_of_problems(self.trainer, self.options)
            result = upstream()
            if (self.auto_resume or self.mirror) and isinstance(result, TrainOutput):
                result = self._with_its_outcome(result)
            if self.options.save_at_end:
                save_at_end.save(self.trainer)
        return result

    def _with_its_outcome(self, result: TrainOutput) -> TrainOutput:
        trainer, plan = self.trainer, self.plan
        if plan.outcome and plan.state and plan.state.get("global_step") == trainer.state.global_step:
            return outcome.restored(trainer, result, plan.outcome)
        if trainer.args.process_index == 0:
            with bugs.optional("record the run's final figures"):
                figures = outcome.record(trainer, result)
                if self.mirror:
                    self.mirror.outcome = trainers.checkpoint_name(trainer), figures
        return result

    @contextlib.contextmanager
    def _registered(self) -> Iterator[None]:
        _under_way[self.trainer] = self
        try:
            yield
        finally:
            _under_way.pop(self.trainer, None)
            if self.position:
                self.position.end_training()

    def resharding_of(self, checkpoint: str | Path | None) -> Resharding | None:
        """Returns None for a load of any other checkpoint than the one that this run resumes."""
        return self.resharding if checkpoint and Path(checkpoint) == self.plan.checkpoint else None

    def note_checkpoint(self, folder: Path) -> None:
        """Is told of each checkpoint that all ranks have committed."""
        if self.mirror:
            self.mirror.note_checkpoint(folder)

    # The hooks. Each gets the method that it replaces first.

    def call_event(self, call_the_callbacks: Callable, event: str, *args: object, **kwargs: object) -> TrainerControl:
        """Is the run's one callback. It acts before and after the script's, and is not in their list."""
        self._before_callbacks(event)
        control = call_the_callbacks(event, *args, **kwargs)
        self._after_callbacks(event, control)
        return control

    def _before_callbacks(self, event: str) -> None:
        trainer, plan = self.trainer, self.plan
        if event == "on_train_begin":
            if self.batch_check:
                self.batch_check.require_the_same(plan.run_has_ended)
            if self.is_protected and plan.checkpoint and plan.state:
                best.find_again(trainer, plan.checkpoint, plan.state.get("best_model_checkpoint"))
        elif event in ("on_epoch_begin", "on_epoch_end"):
            self._has_ended_an_epoch = event == "on_epoch_end"

        if self.auto_resume:
            if event == "on_train_begin":
                self.auto_resume.begin_training()
            elif event == "on_step_begin":
                self.auto_resume.handlers.take_over()
            elif event == "on_save":
                self.auto_resume.note_a_checkpoint()

        if stream := self.position and self.position.stream:  # the script's callbacks read `state.epoch`
            if event == "on_substep_end":
                stream.count_a_batch()
            elif event == "on_step_end":
                stream.count_a_step(trainer.args, trainer.state)
            elif event == "on_epoch_end":
                stream.count_a_pass()

    def _after_callbacks(self, event: str, control: TrainerControl) -> None:
        if self.roll_call and event == "on_step_end":
            self.roll_call.count_a_step()
        if self.position:  # the script's callbacks may draw random numbers, or set `control`
            if event == "on_train_begin":
                self.position.begin_training()
            elif event == "on_epoch_begin":
                self.position.begin_an_epoch()
            elif event == "on_epoch_end":
                self.position.end_an_epoch(control)

    def get_train_dataloader(self, make_the_loader: Callable[[], Any]) -> Any:
        """Gives a resumed run the batch, the order of rows and the position that its checkpoint had."""
        if self.batch_check:
            self.batch_check.before_the_loader()
        loader = make_the_loader()
        if self.plan.sharding:
            row_order.keep(loader, self.plan.rows_were_seeded)
        return self.position.loader_for_a_resume(loader) if self.position and self.plan.state is not None else loader

    def load_rng_state(self, load: Callable, checkpoint: str | None) -> None:
        if self.position and self.plan.state is not None:
            self.position.load_rng_state(load, checkpoint)
        else:
            load(checkpoint)

    def between_steps(self, log_evaluate_and_save: Callable, *args: object, **kwargs: object) -> None:
        """Runs after each step and each epoch. The loop ends the epoch before it stops."""
        action = functools.partial(log_evaluate_and_save, *args, **kwargs)
        if self.mirror:
            action = functools.partial(self.mirror.between_steps, action)
        if self.auto_resume:
            action = functools.partial(self.auto_resume.between_steps, action, self._has_ended_an_epoch)
        action()

    def save_unless_stopped(self, save_model: Callable, *args: object, **kwargs: object) -> object:
        """Raises `Terminated` again after a stop. An override may never reach a wrapper that would."""
        signals.require_running()
        return save_model(*args, **kwargs)
