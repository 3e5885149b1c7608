"""The `hfsavefix` logger. It prints to stderr until the application configures logging itself."""

import logging
import sys


class _UntilConfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logger.handlers == [self]:
            level = "" if record.levelno < logging.WARNING else " warning:"
            sys.stderr.write(f"hfsavefix:{level} {record.getMessage()}\n")


logger = logging.getLogger("hfsavefix")
logger.addHandler(_UntilConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
