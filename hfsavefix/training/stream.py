"""Resuming data that has no length. Trainer takes every step so far to lie in the first pass over it."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from transformers import TrainerState, TrainingArguments


def place_of(saved: dict[str, Any], args: TrainingArguments) -> tuple[int, int]:
    """Returns the number of finished passes, and of batches taken from the next.

    Without a length, Trainer's `epoch` is the former, plus the latter as a share of the whole run's batches.
    """
    had_no_length = saved.get("num_train_epochs") == sys.maxsize  # or else the checkpoint's data was other data
    epoch = (saved.get("epoch") or 0) if had_no_length else 0
    passes = max(math.ceil(epoch) - 1, 0)
    return passes, round((epoch - passes) * saved.get("max_steps", 0) * args.gradient_accumulation_steps)


class Stream:
    """Counts on from a place in the stream. Trainer counts from pass 0, so its `epoch` is corrected at each step."""

    def __init__(self, passes: int, batches: int) -> None:
        self.passes, self.batches = passes, batches

    def rest(self, loader: Any, on_arrival: Callable[[], object], on_next_pass: Callable[[], object]) -> Iterator:
        """Yields the rest of this pass or, if it has none, the next pass: Trainer may stop at an empty one."""
        batches = self._start(loader)
        for _ in itertools.islice(batches, self.batches):
            pass
        on_arrival()
        first = list(itertools.islice(batches, 1))
        if not first:
            self.count_a_pass()
            on_next_pass()
            batches = self._start(loader)
        yield from itertools.chain(first, batches)

    def _start(self, loader: Any) -> Iterator:
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self.passes)
        return iter(loader)

    def count_a_batch(self) -> None:
        self.batches += 1

    def count_a_step(self, args: TrainingArguments, state: TrainerState) -> None:
        self.count_a_batch()
        state.epoch = self.passes + self.batches / (state.max_steps * args.gradient_accumulation_steps)

    def count_a_pass(self) -> None:
        self.passes, self.batches = self.passes + 1, 0
