"""What the backends' readers of checkpoints share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from hfsavefix.errors import SaveError, UnknownFormatError, describe, some


def require(paths: Iterable[Path]) -> None:
    absent = [path for path in paths if not path.is_file()]
    if absent:
        raise SaveError(
            f"{absent[0].parent} is missing {some((path.name for path in absent), 8)}. "
            "Copy every rank's files there; each node may hold some."
        )


@contextlib.contextmanager
def understood(folder: Path, kind: str) -> Iterator[None]:
    """Reports as damage any of the errors that a checkpoint's metadata, a free-form pickle, can cause."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise SaveError(f"{folder} is damaged, or is not {kind} that hfsavefix knows ({describe(error)}).") from error


def not_read(folder: Path, kind: str, way_out: str) -> UnknownFormatError:
    """Returns the error for an unsupported format. It is not damage, so `recover` tries no older checkpoint."""
    return UnknownFormatError(f"{folder} holds {kind}, which hfsavefix does not read. To get the model, {way_out}.")
