"""The kind of call that is under way. The wrapper that knows sets it, so no other has to guess."""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Union

if TYPE_CHECKING:
    from transformers import Trainer

Folder = Union[str, "os.PathLike[str]"]  # as a caller has spelled it


class Kind(enum.Enum):
    SCRIPT = enum.auto()  # none of the others
    TRAINING = enum.auto()  # `train()` is running, and asks for a checkpoint whenever `control.should_save` is set
    CHECKPOINT = enum.auto()  # upstream is writing the checkpoint `folder`
    LOGGER = enum.auto()  # W&B or DVCLive saves through a second Trainer, on rank 0 alone
    DELEGATED = enum.auto()  # a save has called upstream's writer on `folder`, so the wrappers stand down there
    OVERRIDE = enum.auto()  # a save has called an override on `folder`, so the writers that it calls are staged


class Context(NamedTuple):
    kind: Kind = Kind.SCRIPT
    trainer: Trainer | None = None
    folder: Path | None = None
    postponed: list[Callable[[], object]] | None = None  # calls that wait for the checkpoint's commit
    written: Callable[[], list[Path]] = list  # the files that an override has written so far
    require_current: Callable[[], object] = bool  # raises if the live model has changed since its twin was gathered
    left_out: list[str] | None = None  # an override's own saves report here what they could not write

    @property
    def is_checkpoint(self) -> bool:
        """Whether a save now is the training loop's. An override may leave out upstream's `_save_checkpoint`."""
        is_asked = self.kind is Kind.TRAINING and self.trainer is not None and self.trainer.control.should_save
        return is_asked or self.kind is Kind.CHECKPOINT

    def delegates(self, folder: Folder) -> bool:
        """Whether a write to `folder` belongs to a save that is under way. A signal handler's does not."""
        path = Path(folder).absolute()
        return self.kind is Kind.DELEGATED and self.folder in (path, *path.parents)


_current = ContextVar("hfsavefix", default=Context())  # noqa: B039  (it is immutable)
current = _current.get


@contextlib.contextmanager
def entered(context: Context) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
