"""Follows a run through its data, and brings a resumed one to the same place.

Trainer works the place out from the step alone. That misses an order of rows that was drawn from the global
generators, any pass over a stream but the first, and the end of the run.
"""

from __future__ import annotations

import copy
import json
import operator
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import wrapt
from transformers import Trainer, TrainerControl
from transformers.trainer_utils import has_length

from hfsavefix.checkpoints import interruptions
from hfsavefix.log import logger
from hfsavefix.ranks.voting import count_votes
from hfsavefix.resume.plan import ResumePlan
from hfsavefix.training import generators, stream

_EPOCH_START = "epoch_start_rng_{}.json"


class Position:
    def __init__(self, trainer: Trainer, plan: ResumePlan) -> None:
        self.trainer, self.plan = trainer, plan
        self.loader: Any = None
        self.epoch_start: generators.GeneratorStates | None = None  # kept only if the order of rows may depend on it
        self.stream: stream.Stream | None = None
        self.is_finished = self.has_skipped = False
        self.is_in_an_empty_epoch = False  # outside one, a callback may go through the data
        self._load_without_the_hook = trainer._load_rng_state

    def begin_training(self) -> None:
        """May be called twice, since `auto_find_batch_size` begins again."""
        state = self.trainer.state
        self.loader, self.stream, self.has_skipped = self.trainer.callback_handler.train_dataloader, None, False
        has_reached_the_end = self.plan.state is not None and state.global_step >= state.max_steps
        self.is_finished = has_reached_the_end or self.plan.run_has_ended
        if has_reached_the_end:
            logger.info(
                f"{self.plan.checkpoint} has reached this run's last step, {state.max_steps}: no step is trained"
            )

    def begin_an_epoch(self) -> None:
        self.is_in_an_empty_epoch = self.is_finished
        self.epoch_start = generators.state() if generators.are_used_by(self.loader) else None

    def end_an_epoch(self, control: TrainerControl) -> None:
        self.is_in_an_empty_epoch = False
        if self.is_finished:
            control.should_training_stop = True
            control.should_log = control.should_evaluate = control.should_save = False

    def end_training(self) -> None:
        """Makes the loader, which the callback handler keeps, act as stock's again."""
        self.is_in_an_empty_epoch, self.stream = False, None

    def save(self, checkpoint: Path) -> None:
        if self.epoch_start is not None:
            checkpoint.mkdir(parents=True, exist_ok=True)  # on a node that writes no weights
            self._file_in(checkpoint).write_text(json.dumps(self.epoch_start), encoding="utf-8")

    def _file_in(self, checkpoint: Path) -> Path:
        return checkpoint / _EPOCH_START.format(self.trainer.args.process_index)

    def is_resuming(self, loader: object) -> bool:
        """Returns whether it is the training loop that asks to skip batches of this loader."""
        return self.plan.state is not None and loader is self.loader and not self.has_skipped

    def skip_batches(self, skip: Callable[[Any], Any], count: int) -> Any:
        """Collective. Returns the rest of the resumed epoch. `skip` leaves out a loader's first `count` batches."""
        if self.is_finished:
            return []
        if isinstance(self.loader, _Loader) and not has_length(self.loader):
            self._skip_in_the_stream(count)
            return self.loader
        self._rewind()
        return skip(getattr(self.loader, "__wrapped__", self.loader))  # accelerate cannot tell its class through ours

    def _rewind(self) -> None:
        """Collective. Sets the generators as they were when the checkpoint's epoch began, if every rank can."""
        assert self.plan.checkpoint is not None
        self.has_skipped, file = True, self._file_in(self.plan.checkpoint)
        file = file if file.is_file() else self.plan.checkpoint / _EPOCH_START.format(0)  # the job has more ranks now
        # Whoever has deleted the RNG states does not want these either.
        is_wanted = any(self.plan.checkpoint.glob("rng_state*.pth")) and not interruptions.is_overwritten(
            self.plan.checkpoint
        )
        is_missing = not (file.is_file() and is_wanted)
        if self.epoch_start is not None and not count_votes(is_missing, self.trainer):
            self.epoch_start = json.loads(file.read_text(encoding="utf-8"))
            generators.restore(self.epoch_start)

    def _skip_in_the_stream(self, trainers_count: int) -> None:
        """Collective. The loader will next give the rest. Trainer's count is right only in the first pass."""
        assert self.plan.state is not None
        passes, batches = stream.place_of(self.plan.state, self.trainer.args)
        self.stream = stream.Stream(passes, batches if passes else trainers_count)
        self._rewind()
        on_arrival = partial(self._load_without_the_hook, str(self.plan.checkpoint))
        self.loader._self_rest = self.stream.rest(self.loader.__wrapped__, on_arrival, self.begin_an_epoch)

    def load_rng_state(self, wrapped: Callable, checkpoint: str | None) -> None:
        """Loads the generators, unless a resumed stream has."""
        if self.stream is not None:  # it may have drawn from them since
            return
        wrapped(checkpoint)
        if not self.has_skipped:  # so an epoch begins only now
            self.begin_an_epoch()

    def loader_for_a_resume(self, loader: Any) -> Any:
        """Returns the loader itself, unless it is a stream or the run may have finished."""
        assert self.plan.state is not None
        args = self.trainer.args
        if has_length(loader) and not self.plan.run_has_ended:
            # Releases round an epoch's steps differently. None has fewer than this.
            by_epochs = args.num_train_epochs * (len(loader) // args.gradient_accumulation_steps)
            if self.plan.state.get("global_step", 0) < (args.max_steps if args.max_steps > 0 else by_epochs):
                return loader
        return _Loader(loader, self)


class _Loader(wrapt.ObjectProxy):
    """Trainer's loader, except that it is empty in a finished run, and goes on from a resumed stream's place."""

    def __init__(self, loader: Any, position: Position) -> None:
        super().__init__(loader)
        self._self_position = position
        self._self_rest: Iterator | None = None

    def __iter__(self) -> Iterator:
        rest, self._self_rest = self._self_rest, None
        return rest or iter(() if self._self_position.is_in_an_empty_epoch else self.__wrapped__)

    def __reduce_ex__(self, _protocol: object) -> Any:
        return operator.itemgetter(0), ((self.__wrapped__,),)  # it unpickles as the loader itself

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def set_epoch(self, epoch: int) -> None:
        resumed = self._self_position.stream
        if hasattr(self.__wrapped__, "set_epoch"):
            self.__wrapped__.set_epoch(epoch if resumed is None else resumed.passes)
