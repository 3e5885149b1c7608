"""Recognises weights in formats that hfsavefix can name, but not read."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import NamedTuple

# Of files that may hold tensors.
SUFFIXES = (".bin", ".ckpt", ".distcp", ".gguf", ".h5", ".msgpack", ".onnx", ".pt", ".pth", ".safetensors")
_VERL = "model_world_size_*_rank_*.pt"
# The files, what to call them, and the way out, in which {} is their folder.
_CHECKPOINTS = (
    (
        (_VERL, f"actor/{_VERL}", f"global_step_*/{_VERL}", f"global_step_*/actor/{_VERL}"),
        "a verl FSDP checkpoint",
        "run `python -m verl.model_merger merge --backend fsdp --local_dir {} --target_dir DST`",
    ),
    (
        ("mp_rank_*/model_optim_rng.pt", "iter_*/mp_rank_*/model_optim_rng.pt"),
        "a Megatron checkpoint",
        "use the converter of the Megatron release that wrote it",
    ),
)


class Foreign(NamedTuple):
    kind: str
    place: Path
    way_out: str


def checkpoint_in(folder: Path) -> Foreign | None:
    for patterns, kind, way_out in _CHECKPOINTS:
        places = {path.parent for pattern in patterns for path in folder.glob(pattern)}
        if places:
            place = max(places, key=lambda path: (len(str(path)), path))  # the highest step
            return Foreign(kind, place, way_out.format(shlex.quote(str(place))))
    return None
