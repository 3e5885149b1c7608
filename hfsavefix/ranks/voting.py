"""Counts votes of the ranks in the training loop, with the group that training uses."""

from __future__ import annotations

import torch
from transformers import Trainer


def count_votes(agree: bool, trainer: Trainer) -> int:
    """Collective. Returns how many ranks have passed True."""
    if trainer.args.world_size == 1:
        return int(agree)
    vote = torch.tensor(float(agree), device=trainer.accelerator.device)
    return int(trainer.accelerator.reduce(vote, "sum").item())
