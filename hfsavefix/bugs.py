"""Keeps a bug of ours from costing a run.

Upstream enters our code through a wrapper or a hook, and both run in `guarded`. In one process, an exception that we
did not mean to raise then gives one warning, and upstream's call goes on as on stock. With several ranks only an
`optional` step may fail so, since the others wait for the rest.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from hfsavefix import context
from hfsavefix.context import Kind
from hfsavefix.errors import SaveError, describe, is_from_the_disk, origin
from hfsavefix.log import logger

strict = False  # set by `apply(strict=True)`: a bug raises
_THEIRS = "_raised_outside_hfsavefix"
_reported: set[tuple[str, int | None]] = set()


@contextlib.contextmanager
def theirs() -> Iterator[None]:
    """Surrounds a call of upstream's or the user's code, whose errors are not our bugs."""
    try:
        yield
    except Exception as error:
        vars(error)[_THEIRS] = True
        raise


def is_theirs(error: BaseException) -> bool:
    return _THEIRS in vars(error) or is_from_a_signal_handler(error)


def is_from_a_signal_handler(error: BaseException) -> bool:
    """True if the script has raised it to stop what it was doing, which may be any line of ours."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(origin(error).__traceback__))


def is_a_bug(error: BaseException) -> bool:
    """True unless we meant to raise it, or it comes from upstream, the user or the disk."""
    cause = origin(error)
    is_explained = is_theirs(error) or is_theirs(cause) or isinstance(cause, SaveError) or is_from_the_disk(cause)
    return isinstance(cause, Exception) and not is_explained


def is_survivable(error: BaseException) -> bool:
    """True if upstream's call will go on in spite of this error."""
    return is_a_bug(error) and not strict and _is_one_process()


@contextlib.contextmanager
def optional(step: str) -> Iterator[None]:
    """Surrounds a step that the model can do without, and that waits for no other rank."""
    try:
        yield
    except Exception as error:
        if is_from_a_signal_handler(error):
            raise
        if not is_a_bug(error):
            logger.warning(f"could not {step}: {describe(error)}")
        elif strict:
            raise
        else:
            _report(error, f"It did not {step}, and goes on")


@contextlib.contextmanager
def survived() -> Iterator[None]:
    """Surrounds a step that stock does not have."""
    try:
        yield
    except Exception as error:
        if not is_survivable(error):
            raise
        _report(error, "This call goes on as it would without hfsavefix. Run `hfsavefix check` on what it saves")


def guarded(wrapper: Callable, wrapped: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `wrapper(wrapped, ...)`. After a bug in it, upstream's call is made, unless it has been."""
    results: list[object] = []
    errors: list[Exception] = []
    outside = context.current()

    def upstream(*its_args: Any, **its_kwargs: Any) -> Any:
        now = context.current()
        if now is not outside and now.kind is Kind.DELEGATED:  # it writes into our stage, which a bug discards
            with theirs():
                return wrapped(*its_args, **its_kwargs)
        try:
            with theirs():
                results.append(wrapped(*its_args, **its_kwargs))
        except Exception as error:
            errors.append(error)
            raise
        return results[-1]

    upstream.__wrapped__ = wrapped  # type: ignore[attr-defined]  # for its signature
    with survived():
        return wrapper(upstream, *args, **kwargs)
    if errors:
        raise errors.pop()
    return results[-1] if results else upstream(*args, **kwargs)


def _is_one_process() -> bool:
    dist, state = sys.modules.get("torch.distributed"), sys.modules.get("accelerate.state")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_world_size() == 1
    return state is None or state.PartialState._shared_state.get("num_processes", 1) == 1  # XLA needs no group


def _report(error: BaseException, consequence: str) -> None:
    """Warns once for each line that raises."""
    cause = origin(error)
    frame = traceback.extract_tb(cause.__traceback__)[-1]
    if (frame.filename, frame.lineno) not in _reported:
        _reported.add((frame.filename, frame.lineno))
        lines = "".join(traceback.format_exception(type(cause), cause, cause.__traceback__))
        logger.warning(f"a bug in hfsavefix has raised {describe(cause)}. {consequence}. Please report this:\n{lines}")
