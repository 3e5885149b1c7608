"""`trainer_state.json`, which upstream cannot write once a NumPy value or a tensor has been logged."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import numpy as np
import torch
from transformers import TrainerState


def with_plain_values(state: TrainerState) -> TrainerState:
    """Returns a copy that holds Python's numbers and lists instead. Callbacks go on seeing what was logged."""
    clone = copy.copy(state)
    for field in dataclasses.fields(state):
        setattr(clone, field.name, _plain(getattr(state, field.name)))
    return clone


def _plain(value: Any) -> Any:
    if isinstance(value, (np.generic, np.ndarray, torch.Tensor)):
        return value.tolist()
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    return value
