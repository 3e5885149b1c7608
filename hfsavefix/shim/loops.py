"""The wrappers of accelerate's own saves and loads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hfsavefix.checkpoints import for_accelerate
from hfsavefix.context import Folder
from hfsavefix.log import warn_once
from hfsavefix.shim import registry


def save_state(
    wrapped: Callable, accelerator: Any, output_dir: Folder | None = None, *args: Any, **kwargs: Any
) -> Any:
    def upstream(its_accelerator: Any, folder: Folder | None) -> object:
        return wrapped(its_accelerator, folder, *args, **kwargs)

    if registry.options.auto_resume or registry.options.mirror:
        warn_once("auto_resume and mirror serve only Trainer: accelerate's save_state() is not mirrored or resumed")
    return for_accelerate.save(upstream, accelerator, output_dir, registry.options.timeout)


def load_state(wrapped: Callable, accelerator: Any, input_dir: Folder | None = None, *args: Any, **kwargs: Any) -> Any:
    return wrapped(
        accelerator, for_accelerate.to_load(accelerator, input_dir, registry.options.timeout), *args, **kwargs
    )
