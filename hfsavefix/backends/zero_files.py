"""DeepSpeed ZeRO checkpoints of stages 1 to 3, read without DeepSpeed."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

from hfsavefix.errors import SaveError
from hfsavefix.formats import torch_zip
from hfsavefix.formats.tensors import Stored
from hfsavefix.model import pieces
from hfsavefix.model.pieces import Lazy

_MAX_RANKS = 2**16


def read(folder: Path) -> dict[str, Lazy]:
    if any(folder.glob("*mp_rank_01_*")) or any(folder.glob("*expert*")) or any(folder.glob("layer_*")):
        raise SaveError(f"{folder} is also tensor-, pipeline- or expert-parallel. Use DeepSpeed's ds_to_universal.py.")
    with pieces.understood(folder, "a ZeRO checkpoint"):
        optimizers = _optimizer_states(folder)
        is_stage_3 = "fp32_flat_groups" in optimizers[0]
        names = [f"zero_pp_rank_{rank}_" for rank in range(len(optimizers))] if is_stage_3 else [""]
        paths = [folder / f"{name}mp_rank_00_model_states.pt" for name in names]
        pieces.require(paths)
        models = [torch_zip.read(path) for path in paths]
        if len({model["global_steps"] for model in models}) > 1:
            raise SaveError(f"the files in {folder} are from different steps.")

        # Stage 1 keeps frozen weights only here. At stage 3 this has the buffers, and placeholders for the rest.
        module = {name: value for name, value in models[0]["module"].items() if isinstance(value, Stored)}
        tensors = {name: pieces.whole(stored) for name, stored in module.items()}
        dtypes = {name: stored.spec.dtype for name, stored in module.items()}
        if is_stage_3:
            tensors.update(_stage_3(models, optimizers, dtypes))
        else:
            tensors.update(_stage_1_or_2(models[0], optimizers, dtypes))
        for alias, name in models[0]["shared_params"].items():
            if name in tensors:
                tensors[alias] = tensors[name]
        return tensors


def _optimizer_states(folder: Path) -> list[Any]:
    found = sorted(folder.glob("*zero_pp_rank_*_optim_states.pt"))
    if not found:
        pieces.require([folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt"])
    count = torch_zip.read(found[0])["optimizer_state_dict"]["partition_count"]
    count = max(count) if isinstance(count, list) else count
    if not 0 < count <= _MAX_RANKS:
        raise ValueError(f"it claims {count} ranks")
    paths = [folder / re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", found[0].name) for rank in range(count)]
    pieces.require(paths)
    return [torch_zip.read(path)["optimizer_state_dict"] for path in paths]


def _stage_3(models: list[Any], optimizers: list[Any], dtypes: dict[str, str]) -> dict[str, Lazy]:
    """Each rank holds ceil(n / ranks) elements of every parameter, end to end across its flat groups."""
    tensors, offset = {}, 0
    for name, shape in (item for group in models[0]["param_shapes"] for item in group.items()):
        share = -(-math.prod(shape) // len(optimizers))
        runs = [run for state in optimizers for run in pieces.stretch(state["fp32_flat_groups"], offset, share)]
        tensors[name] = pieces.from_flat(name, shape, runs, dtypes.get(name))
        offset += share
    for state in optimizers:
        if sum(group.spec.numel for group in state["fp32_flat_groups"]) != offset:
            raise SaveError(f"{state['fp32_flat_groups'][0].path} is not the size of this model's share.")
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        fragments = [model["frozen_param_fragments"][name] for model in models]
        tensors[name] = pieces.from_flat(name, shape, pieces.stretch(fragments, 0, math.prod(shape)))
    return tensors


def _stage_1_or_2(model: Any, optimizers: list[Any], dtypes: dict[str, str]) -> dict[str, Lazy]:
    """Each parameter group is one flat buffer, cut over the ranks."""
    tensors = {}
    paddings = optimizers[0].get("param_alignment_paddings")
    for group, shapes in enumerate(model["param_shapes"]):
        parts, offset = [state["single_partition_of_fp32_groups"][group] for state in optimizers], 0
        for index, (name, shape) in enumerate(shapes.items()):
            runs = pieces.stretch(parts, offset, math.prod(shape))
            tensors[name] = pieces.from_flat(name, shape, runs, dtypes.get(name))
            offset += math.prod(shape) + (paddings[group][index] if paddings else 0)
    return tensors
