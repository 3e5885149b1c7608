"""What hfsavefix puts on a live Trainer during `train()`. A pickle or a deep copy of the Trainer has none of it."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from transformers import Trainer, TrainerCallback

from hfsavefix import bugs


def pickled_as(value: object) -> tuple[Callable, tuple]:
    """Returns the answer to `__reduce__` that leaves `value` in an object's place."""
    return operator.itemgetter(0), ((value,),)


class Callback(TrainerCallback):
    """A callback whose bugs do not end the run."""

    def __init_subclass__(cls) -> None:
        for name, event in list(vars(cls).items()):
            if name.startswith("on_"):
                setattr(cls, name, bugs.survived()(event))

    def __reduce__(self) -> tuple[Callable, tuple]:
        return TrainerCallback, ()


class _WrappedMethod:
    def __init__(self, wrapper: Callable, method: Callable) -> None:
        self._wrapper, self.__wrapped__ = wrapper, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return bugs.guarded(self._wrapper, self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Callable, tuple]:
        return pickled_as(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable:
        return copy.deepcopy(self.__wrapped__, memo)


@contextlib.contextmanager
def replacing(owner: object, **attributes: object) -> Iterator[None]:
    """Sets these attributes on one object for the length of the block. Its class is left alone."""
    own = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name, value in attributes.items():
            if vars(owner).get(name) is value:  # or else the script has set its own since
                delattr(owner, name)
                vars(owner).update({name: own[name]} if name in own else {})


def wrapping(owner: object, **wrappers: Callable) -> contextlib.AbstractContextManager[None]:
    """Wraps these methods of one object for the length of the block. Each wrapper gets the method first."""
    return replacing(owner, **{name: _WrappedMethod(each, getattr(owner, name)) for name, each in wrappers.items()})


@contextlib.contextmanager
def calling_first(trainer: Trainer, callback: Callback) -> Iterator[None]:
    """Makes this the Trainer's first callback for the length of the block."""
    handler = trainer.callback_handler
    handler.callbacks = [callback, *handler.callbacks]
    try:
        yield
    finally:
        remove(trainer, callback)


def remove(trainer: Trainer, *callbacks: Callback | None) -> None:
    handler = trainer.callback_handler  # it gets a new list, since it may be looping over the old one
    handler.callbacks = [each for each in handler.callbacks if not any(each is ours for ours in callbacks)]


class _EpochEnds(Callback):
    has_ended = False

    def on_epoch_end(self, *_: object, **__: object) -> None:
        self.has_ended = True

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self.has_ended = False


@contextlib.contextmanager
def between_steps(trainer: Trainer, hook: Callable[[Callable[[], object], bool], None]) -> Iterator[None]:
    """After each step and each epoch of the block, `hook` is given Trainer's call that logs, evaluates and saves.

    It is also told whether an epoch has ended. The loop ends the epoch before it stops.
    """
    epoch = _EpochEnds()

    def wrapper(wrapped: Callable, *args: Any, **kwargs: Any) -> None:
        hook(functools.partial(wrapped, *args, **kwargs), epoch.has_ended)

    with calling_first(trainer, epoch), wrapping(trainer, _maybe_log_save_evaluate=wrapper):
        yield
