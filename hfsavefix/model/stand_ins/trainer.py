"""Makes a shallow copy of the Trainer, which holds a twin in place of the model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from hfsavefix.model.stand_ins import twin

T = TypeVar("T")


@contextlib.contextmanager
def copy_of(trainer: T, kind: type | None = None, /, **replacements: object) -> Iterator[T]:
    """Yields a copy with these attributes replaced. What other code sets on it is then set on the Trainer."""
    clone = twin.shallow_copy(trainer, kind, **replacements)
    before = dict(vars(clone))
    try:
        yield clone
    finally:
        stored = {name: value for name, value in vars(clone).items() if value is not before.get(name, before)}
        vars(trainer).update({name: value for name, value in stored.items() if name not in replacements})
