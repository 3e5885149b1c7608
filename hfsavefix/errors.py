"""What hfsavefix raises for a save, a load or a recovery."""

from collections.abc import Iterable


class SaveError(RuntimeError):
    """A complete model could not be written or read. The message gives the cause and the remedy."""


class DiskError(SaveError, OSError):
    """The cause is an `OSError`, which is what a script catches on stock."""


class UnknownFormatError(SaveError):
    """hfsavefix cannot read a file, which may well be sound."""


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, SaveError) else f"{type(error).__name__}: {error}"


def some(names: Iterable[object], limit: int = 4) -> str:
    """A list of names, short enough for a message."""
    ordered = [str(name) for name in sorted(names)]  # type: ignore[type-var]
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + rest
