"""The host's global random generators, from which samplers and streams draw their order of rows."""

from __future__ import annotations

import contextlib
import random
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from transformers import Trainer, set_seed

from hfsavefix.errors import SaveError
from hfsavefix.formats import torch_zip
from hfsavefix.model import wrappers
from hfsavefix.ranks.voting import count_votes

GeneratorStates = dict[str, Any]  # plain, so that JSON can hold it


def state() -> GeneratorStates:
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
        "torch": bytes(torch.get_rng_state().tolist()).hex(),
    }


def restore(saved: GeneratorStates) -> None:
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(saved["numpy"]))
    torch.set_rng_state(torch.tensor(list(bytes.fromhex(saved["torch"])), dtype=torch.uint8, device="cpu"))


def are_used_by(loader: Any) -> bool:
    """Returns whether the loader's order may depend on them. It does not with Trainer's usual samplers."""
    while getattr(loader, "batch_sampler", None) is not None:
        loader = loader.batch_sampler
    sampler = getattr(loader, "sampler", None)
    is_seeded = wrappers.is_a(sampler, "accelerate", "SeedableRandomSampler")
    return not (is_seeded or isinstance(sampler, torch.utils.data.SequentialSampler))


def seed_unless_saved(trainer: Trainer, checkpoint: Path) -> None:
    """Collective. Seeds a rank that has no RNG file, which would draw again what it drew at step 0."""
    args = trainer.args
    own = f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"
    is_missing = not (checkpoint / own).is_file()
    if is_missing:
        set_seed(zlib.crc32(f"{args.seed} {trainer.state.global_step} {args.process_index}".encode()))
        # One process and rank 0 of several name their file differently. Samplers draw from this generator.
        for file in (checkpoint / "rng_state.pth", checkpoint / "rng_state_0.pth") if args.process_index == 0 else ():
            with contextlib.suppress(SaveError, OSError):
                torch.set_rng_state(torch_zip.read(file)["cpu"].read())
    # Each rank draws the whole order of rows, and takes its share. So they must draw the same.
    must_agree = args.world_size > 1 and are_used_by(trainer.callback_handler.train_dataloader)
    if must_agree and count_votes(is_missing, trainer):
        restore(broadcast_object_list([state()])[0])
