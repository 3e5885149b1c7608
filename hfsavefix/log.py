"""The `hfsavefix` logger. It prints to stderr until the application configures logging itself."""

import functools
import logging
import os
import sys

logger = logging.getLogger("hfsavefix")


@functools.cache
def warn_once(message: str) -> None:
    """Logs this warning, unless the process has logged the same one before."""
    logger.warning(message)


class _UntilConfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _has_other_handlers():
            return
        level = "" if record.levelno < logging.WARNING else " warning:"
        line = f"hfsavefix:{level} {record.getMessage()}\n"
        if tqdm := getattr(sys.modules.get("tqdm"), "tqdm", None):
            tqdm.write(line, sys.stderr, end="", nolock=True)  # making its lock fixes multiprocessing's start method
        else:
            sys.stderr.write(line)


def _has_other_handlers() -> bool:
    return bool(logging.root.handlers) or len(logger.handlers) > 1


def _is_enabled_for(level: int) -> bool:
    """Acts as on any logger, but keeps INFO on until the application asks logging or transformers for less."""
    if level == logging.INFO and logger.level == logging.NOTSET:
        verbosity = logging.getLogger("transformers").level
        # WARNING is also the default, so only the variable shows that it was asked for.
        if verbosity > logging.WARNING or (verbosity == logging.WARNING and os.getenv("TRANSFORMERS_VERBOSITY")):
            return False
        if not _has_other_handlers() and logging.root.manager.disable < level:
            level = logging.WARNING
    return logging.Logger.isEnabledFor(logger, level)


logger.addHandler(_UntilConfigured())
# A level of our own would override the one that the application sets later, on the root logger.
logger.isEnabledFor = _is_enabled_for  # type: ignore[method-assign]
