"""Warns, when training starts, about what would spoil the save at its end. Never raises, and waits for nobody."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hfsavefix.errors import describe
from hfsavefix.frontends import backend, routes, side_files
from hfsavefix.frontends.attendance import Attendance
from hfsavefix.log import logger
from hfsavefix.options import Options


@contextlib.contextmanager
def checks(trainer: Any, options: Options, enabled: bool) -> Iterator[None]:
    """Surrounds `train()`."""
    attendance = Attendance(trainer, warns=enabled)
    try:
        attendance.start()
        for problem in _problems(trainer, options) if enabled else ():
            logger.warning(f"before training: {problem}")
    except Exception as error:
        logger.warning(f"before training: could not check that the final save will work ({describe(error)})")
    try:
        yield
    finally:
        attendance.withdraw()


def _problems(trainer: Any, options: Options) -> Iterator[str]:
    unsupported = backend.unsupported_because(trainer)
    if unsupported:
        if trainer.args.should_save:
            yield f"hfsavefix does not handle {unsupported}; saves are left to transformers, unchecked"
        return
    if not trainer.args.should_save:
        return
    folder = Path(trainer.args.output_dir).absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        with tempfile.TemporaryDirectory(dir=existing, prefix="_"):
            pass
    except OSError as error:
        yield f"{folder} is not writable ({describe(error)}). Change output_dir or its permissions"
    source = backend.source_of(trainer, options.dtype)
    only_trainable = routes.has_adapter(source.hollow)
    sizes = {
        source.weights[n]: s.nbytes
        for n, s in source.specs.items()
        if source.stand_ins[n].requires_grad or not only_trainable
    }
    needed, free = sum(sizes.values()), shutil.disk_usage(existing).free
    if free < needed:
        yield f"too little free space in {folder}: the model needs {needed:,} bytes and {free:,} are free"
    for obstacle in side_files.obstacles(trainer, None):
        yield f"{obstacle.problem}. At each save: {obstacle.consequence}"
