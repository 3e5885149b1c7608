"""Silences transformers while a model is only being inspected."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from logging import LogRecord

from transformers.utils import logging


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Filters transformers' messages without changing its verbosity, which our own logger follows."""
    handlers, bars = list(logging.get_logger().handlers), logging._tqdm_active
    for handler in handlers:
        handler.addFilter(_matters)
    logging._tqdm_active = False  # disable_progress_bar() would also reset the Hub client's setting
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(_matters)
        logging._tqdm_active = bars


def _matters(record: LogRecord) -> bool:
    return record.levelno >= logging.ERROR or not record.name.startswith("transformers")
