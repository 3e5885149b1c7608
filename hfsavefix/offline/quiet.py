"""Keeps transformers' remarks about a model that is only being looked at from the user."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

from transformers.utils import logging


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    verbosity, bars = logging.get_verbosity(), logging._tqdm_active
    logging.set_verbosity(max(verbosity, logging.ERROR))
    logging._tqdm_active = False  # disable_progress_bar() would also reset the Hub client's setting
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)
        logging._tqdm_active = bars
