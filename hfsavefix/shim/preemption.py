"""What `auto_resume` and `mirror` add to calls outside `train()`. Without those options, none of it does anything."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from hfsavefix.shim import registry
from hfsavefix.training import signals

if TYPE_CHECKING:
    from transformers import Trainer


def around_a_save(
    folder: object, trainer: Trainer | None = None, meets: bool = True
) -> contextlib.AbstractContextManager[None]:
    """Surrounds any save. It raises after a signal has stopped training, and gives the new files to the mirror."""
    options = registry.options
    if options.auto_resume or options.mirror:
        signals.require_running()
    if options.mirror is None or not isinstance(folder, (str, os.PathLike)):
        return contextlib.nullcontext()
    from hfsavefix.mirror import calls, mirror

    return calls.save(
        mirror.of(options.mirror, options.mirror_since), Path(folder).resolve(), trainer, meets, options.timeout
    )


def start_a_worker(wrapped: Callable, *_: object) -> None:
    """Wraps a builtin, whose module older releases of wrapt pass on as `self`."""
    wrapped()
    signals.shield_a_worker()
