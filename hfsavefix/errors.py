"""Defines the errors of a save, a load or a recovery."""

from collections.abc import Iterable


class SaveError(RuntimeError):
    """A complete model could not be written or read. The message gives the cause and the remedy."""

    is_relayed = False


class DiskError(SaveError, OSError):
    """The cause is an `OSError`, which is what a script catches on stock."""


class UnknownFormatError(SaveError):
    """hfsavefix cannot read a file, which may well be valid."""


def relayed(error: SaveError) -> SaveError:
    """Marks an error that only passes on its `__cause__`, to the other ranks or with more words."""
    error.is_relayed = True
    return error


def origin(error: BaseException) -> BaseException:
    """Returns the error that was first raised."""
    while isinstance(error, SaveError) and error.is_relayed and error.__cause__:
        error = error.__cause__
    return error


def is_from_the_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) or "(os error " in str(error)  # as safetensors and tokenizers word it


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, SaveError) else f"{type(error).__name__}: {error}"


def some(names: Iterable[object], limit: int = 4) -> str:
    """Joins the names into a list that is short enough for a message."""
    ordered = [str(name) for name in sorted(names)]  # type: ignore[type-var]
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + rest
