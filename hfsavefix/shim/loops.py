"""The wrappers of accelerate's own saves and loads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from hfsavefix.checkpoints import of_accelerate
from hfsavefix.context import Folder
from hfsavefix.shim import registry


def save_state(
    wrapped: Callable, accelerator: Any, output_dir: Folder | None = None, *args: Any, **kwargs: Any
) -> Any:
    def upstream(its_accelerator: Any, folder: Folder | None) -> object:
        return wrapped(its_accelerator, folder, *args, **kwargs)

    return of_accelerate.save(upstream, accelerator, output_dir, registry.options.timeout)


def load_state(wrapped: Callable, accelerator: Any, input_dir: Folder | None = None, *args: Any, **kwargs: Any) -> Any:
    return wrapped(
        accelerator, of_accelerate.to_load(accelerator, input_dir, registry.options.timeout), *args, **kwargs
    )


def save_model(
    wrapped: Callable, accelerator: Any, model: nn.Module, save_directory: Folder, *args: Any, **kwargs: Any
) -> object:
    from hfsavefix.save.calls import loops  # only now, since it imports Trainer

    def upstream(its_accelerator: Any, its_model: nn.Module, folder: Folder) -> object:
        return wrapped(its_accelerator, its_model, folder, *args, **kwargs)

    is_served = loops.save(upstream, accelerator, model, save_directory, registry.options)
    return None if is_served else upstream(accelerator, model, save_directory)
