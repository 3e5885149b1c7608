"""Follows a run through its data, and brings a resumed one to the same place.

Trainer works the place out from the step alone. That misses an order of rows that was drawn from the global
generators, any pass over a stream but the first, and the end of the run.
"""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import wrapt
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from hfsavefix import hooks
from hfsavefix.checkpoints import catalogue, facts
from hfsavefix.formats import checkpoints
from hfsavefix.formats import folder as folders
from hfsavefix.log import logger
from hfsavefix.ranks.voting import ranks_that
from hfsavefix.training import generators, stream

_EPOCH_START = "epoch_start_rng_{}.json"


class Position(hooks.Callback):
    """The last callback while `train()` runs. `checkpoint` is the one that is resumed, and `saved` its state."""

    def __init__(self, trainer: Trainer, checkpoint: Path | None, saved: dict[str, Any] | None) -> None:
        self.trainer, self.checkpoint, self.saved = trainer, checkpoint, saved
        self._load_rng_state = trainer._load_rng_state
        self.loader: Any = None
        self.epoch_start: generators.State | None = None  # kept only if the order of rows may depend on it
        self.stream: stream.Stream | None = None
        self.is_finished = self.has_skipped = False
        self.is_in_an_empty_epoch = False  # outside one, a callback may go through the data

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        hooks.remove(self.trainer, self.stream)  # `auto_find_batch_size` begins again
        self.loader, self.stream, self.has_skipped = self.trainer.callback_handler.train_dataloader, None, False
        has_reached_the_end = self.saved is not None and state.global_step >= state.max_steps
        self.is_finished = has_reached_the_end or facts.start_of(self.trainer).is_over
        if has_reached_the_end:
            logger.info(f"{self.checkpoint} has reached this run's last step, {state.max_steps}: no step is trained")

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self.is_in_an_empty_epoch = self.is_finished
        self.epoch_start = generators.state() if generators.are_used_by(self.loader) else None

    def on_epoch_end(self, args: object, state: object, control: TrainerControl, **_: object) -> None:
        self.is_in_an_empty_epoch = False
        if self.is_finished:
            control.should_training_stop = True
            control.should_log = control.should_evaluate = control.should_save = False

    def save(self, checkpoint: Path) -> None:
        if self.epoch_start is not None:
            checkpoint.mkdir(parents=True, exist_ok=True)  # on a node that writes no weights
            self._file_in(checkpoint).write_text(json.dumps(self.epoch_start), encoding="utf-8")

    def _file_in(self, checkpoint: Path) -> Path:
        return checkpoint / _EPOCH_START.format(self.trainer.args.process_index)

    def is_resuming(self, loader: object) -> bool:
        """Whether it is the training loop that asks to skip batches of this loader."""
        return self.saved is not None and loader is self.loader and not self.has_skipped

    @property
    def is_in_a_stream(self) -> bool:
        return isinstance(self.loader, _Loader) and not has_length(self.loader)

    def rewind(self) -> None:
        """Collective. Sets the generators as they were when the checkpoint's epoch began, if every rank can."""
        assert self.checkpoint is not None
        self.has_skipped, file = True, self._file_in(self.checkpoint)
        file = file if file.is_file() else self.checkpoint / _EPOCH_START.format(0)  # the job has more ranks now
        # Whoever has deleted the RNG states does not want these either.
        is_wanted = any(self.checkpoint.glob("rng_state*.pth")) and not catalogue.is_overwritten(self.checkpoint)
        is_lacking = not (file.is_file() and is_wanted)
        if self.epoch_start is not None and not ranks_that(is_lacking, self.trainer):
            self.epoch_start = json.loads(file.read_text(encoding="utf-8"))
            generators.restore(self.epoch_start)

    def skip_in_the_stream(self, trainers_count: int) -> None:
        """Collective. The loader will next give the rest. Trainer's count is right only in the first pass."""
        assert self.saved is not None
        passes, batches = stream.place_of(self.saved, self.trainer.args)
        self.stream = stream.Stream(passes, batches if passes else trainers_count)
        self.trainer.callback_handler.callbacks.insert(0, self.stream)  # the others read `state.epoch`
        self.rewind()
        on_arrival = partial(self._load_rng_state, str(self.checkpoint))
        self.loader._self_rest = self.stream.rest(self.loader.__wrapped__, on_arrival, self.on_epoch_begin)

    def load_rng_state(self, wrapped: Callable, checkpoint: str | None) -> None:
        """Wraps `Trainer._load_rng_state`."""
        if self.stream is not None:  # it has loaded them, and may have drawn from them since
            return
        wrapped(checkpoint)
        if not self.has_skipped:  # so an epoch begins only now
            self.on_epoch_begin()

    def loader_for_trainer(self, get_train_dataloader: Callable[[], Any]) -> Any:
        """Wraps `Trainer.get_train_dataloader`. Most resumes get the loader itself."""
        assert self.saved is not None
        loader, args = get_train_dataloader(), self.trainer.args
        if has_length(loader) and not facts.start_of(self.trainer).is_over:
            # Releases round an epoch's steps differently. None has fewer than this.
            by_epochs = args.num_train_epochs * (len(loader) // args.gradient_accumulation_steps)
            if self.saved.get("global_step", 0) < (args.max_steps if args.max_steps > 0 else by_epochs):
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
        return hooks.pickled_as(self.__wrapped__)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def set_epoch(self, epoch: int) -> None:
        resumed = self._self_position.stream
        if hasattr(self.__wrapped__, "set_epoch"):
            self.__wrapped__.set_epoch(epoch if resumed is None else resumed.passes)


def of(trainer: Trainer | None) -> Position | None:
    """None outside `train()`."""
    callbacks = trainer.callback_handler.callbacks if trainer else ()
    return next((callback for callback in callbacks if isinstance(callback, Position)), None)


@contextlib.contextmanager
def followed(trainer: Trainer, checkpoint: Path | None) -> Iterator[None]:
    """Surrounds `train()`. For a resume, it also replaces two methods of this Trainer."""
    file = checkpoint / checkpoints.STATE if checkpoint else None
    saved = folders.read_json(file) if file and file.is_file() else None
    position = Position(trainer, checkpoint, saved)
    wrappers: dict[str, Callable] = {}
    if saved is not None:
        wrappers = {"get_train_dataloader": position.loader_for_trainer, "_load_rng_state": position.load_rng_state}
    trainer.callback_handler.callbacks.append(position)
    try:
        with hooks.wrapping(trainer, **wrappers):
            yield
    finally:
        position.is_in_an_empty_epoch = False  # the callback handler keeps the loader
        hooks.remove(trainer, position, position.stream)
        position.stream = None
