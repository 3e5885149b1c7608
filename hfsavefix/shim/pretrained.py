"""The wrappers of `save_pretrained` and `merge_and_unload`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable

from torch import nn

from hfsavefix.frontends import merge_and_unload as merges
from hfsavefix.frontends import save_pretrained as saves
from hfsavefix.shim import registry


def save_pretrained(wrapped: Callable, model: nn.Module, *args: object, **kwargs: object) -> object:
    arguments = {**dict(zip(inspect.signature(wrapped).parameters, args)), **kwargs}
    folder = arguments.pop("save_directory", None)
    if not isinstance(folder, (str, os.PathLike)) or saves.is_left_to_upstream(model, folder, arguments):
        return wrapped(*args, **kwargs)
    saves.save(wrapped, model, folder, arguments, registry.options)
    return None


def merge_and_unload(wrapped: Callable, tuner: nn.Module, *args: object, **kwargs: object) -> object:
    return merges.guarded(tuner, lambda: wrapped(*args, **kwargs))
