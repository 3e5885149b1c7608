"""The host's global random generators, from which samplers and streams draw their order of rows."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from hfsavefix.model import wrappers

State = dict[str, Any]  # plain, so that JSON can hold it


def state() -> State:
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
        "torch": bytes(torch.get_rng_state().tolist()).hex(),
    }


def restore(saved: State) -> None:
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(saved["numpy"]))
    torch.set_rng_state(torch.tensor(list(bytes.fromhex(saved["torch"])), dtype=torch.uint8, device="cpu"))


def are_used_by(loader: Any) -> bool:
    """Whether the loader's order may depend on them. It does not with Trainer's usual samplers."""
    while getattr(loader, "batch_sampler", None) is not None:
        loader = loader.batch_sampler
    sampler = getattr(loader, "sampler", None)
    is_seeded = wrappers.is_a(sampler, "accelerate", "SeedableRandomSampler")
    return not (is_seeded or isinstance(sampler, torch.utils.data.SequentialSampler))
