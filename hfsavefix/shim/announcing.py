"""Wrappers that change nothing. Each knows something about a call, and tells the wrappers that run inside it."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from hfsavefix import context
from hfsavefix.context import Context, Kind
from hfsavefix.model import wrappers


def logger(wrapped: Callable, *args: object, **kwargs: object) -> object:
    with context.entered(Context(Kind.LOGGER)):
        return wrapped(*args, **kwargs)


def new_wrapper(wrapped: Callable, wrapper: nn.Module, /, *args: object, **kwargs: object) -> None:
    wrapped(wrapper, *args, **kwargs)
    wrappers.remember(wrapper)
