"""The files of a ZeRO checkpoint. The master weights and each slot of the optimizer are laid out alike."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

from hfsavefix.backends import checkpoint_files
from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.formats import torch_zip
from hfsavefix.formats.tensors import Stored
from hfsavefix.model import tensors
from hfsavefix.model.tensors import Weight

_MAX_RANKS = 2**16
_KIND = "a ZeRO checkpoint"
Flats = list[list[Stored]]  # each rank's flat buffers


def find_checkpoints(folder: Path) -> list[tuple[str, Path]]:
    tags = {path.parent for pattern in ("*_states.pt", "*/*_states.pt") for path in folder.glob(pattern)}
    by_step = sorted(tags, key=lambda tag: [int(number) for number in re.findall(r"\d+", tag.name)], reverse=True)
    return [
        ("a DeepSpeed ZeRO checkpoint", tag)
        for tag in by_step
        if not tag.name.startswith(("checkpoint-", "checkpoint_"))
    ]


def folder_in(checkpoint: Path) -> Path:
    """Returns the subfolder that DeepSpeed would load."""
    latest = checkpoint / "latest"
    if latest.is_file():
        return folders.inside(checkpoint, latest.read_text(encoding="utf-8").strip(), latest)
    return find_checkpoints(checkpoint)[0][1]


def read_checkpoint(path: Path) -> dict[str, Weight]:
    with checkpoint_files.understood(path, _KIND):
        optimizers = _optimizer_states(path)
        is_stage_3 = _is_stage_3(optimizers)
        models = _model_states(path, len(optimizers) if is_stage_3 else None)
        if len({model["global_steps"] for model in models}) > 1:
            raise SaveError(f"the files in {path} are from different steps.")

        # Stage 1 keeps frozen weights only here. At stage 3 this has the buffers, and placeholders for the rest.
        module = {name: value for name, value in models[0]["module"].items() if isinstance(value, Stored)}
        weights = {name: tensors.in_file(stored) for name, stored in module.items()}
        dtypes = {name: stored.spec.dtype for name, stored in module.items()}
        weights.update(_by_name(models[0], optimizers, _masters(optimizers), dtypes))
        for name, shape in (models[0].get("frozen_param_shapes") or {}).items() if is_stage_3 else ():
            fragments = [model["frozen_param_fragments"][name] for model in models]
            weights[name] = tensors.in_runs(name, shape, tensors.stretch(fragments, 0, math.prod(shape)))
        for alias, name in models[0]["shared_params"].items():
            if name in weights:
                weights[alias] = weights[name]
        return weights


def trained_names(path: Path) -> set[str]:
    """Returns the names of the parameters that the optimizer held, with those that are tied to them."""
    with checkpoint_files.understood(path, _KIND):
        model = torch_zip.read(min(path.glob("*mp_rank_00_model_states.pt")))
        held = {name for group in model["param_shapes"] or () for name in group}
        return held | {alias for alias, name in model["shared_params"].items() if name in held}


def read_optimizer(path: Path) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """Returns the optimizer's state dict by parameter name, as FSDP's is, the engine's state, and the loss scaler."""
    with checkpoint_files.understood(path, _KIND):
        optimizers = _optimizer_states(path)
        [model] = _model_states(path, 1 if _is_stage_3(optimizers) else None)
        key = "optimizer_state_dict" if _is_stage_3(optimizers) else "base_optimizer_state"
        inner, names = [each[key] for each in optimizers], [list(shapes) for shapes in model["param_shapes"]]
        state: dict[str, dict[str, Any]] = {name: {} for buffer in names for name in buffer}
        for slot, first in inner[0]["state"].get(0, {}).items():
            values = [[each["state"][index][slot] for index in range(len(names))] for each in inner]
            if isinstance(first, Stored) and len(first.spec.shape) == 1 and _covers(values, _masters(optimizers)):
                found: dict[str, Any] = _by_name(model, optimizers, values, {})
            else:
                shared = [_shared(slot, [own[index] for own in values]) for index in range(len(names))]
                found = {name: value for buffer, value in zip(names, shared) for name in buffer}
            for name, value in found.items():
                state[name][slot] = value
        groups = [
            {**group, "params": [name for index in group["params"] for name in names[index]]}
            for group in inner[0]["param_groups"]
        ]
        return {"state": state, "param_groups": groups}, model, optimizers[0].get("loss_scaler")


def _covers(values: Flats, masters: Flats) -> bool:
    """Returns whether a slot is as long as the master copy. It may be longer, since it keeps its padding."""
    return all(a.spec.numel >= b.spec.numel for own, its in zip(values, masters) for a, b in zip(own, its))


def _shared(slot: str, values: list[Any]) -> Any:
    """Returns a number of which each rank has a copy, such as the step."""
    are_numbers = all(not isinstance(value, Stored) or value.spec.numel == 1 for value in values)
    if not are_numbers or len({each.read().item() if isinstance(each, Stored) else each for each in values}) > 1:
        raise SaveError(f"the optimizer's {slot} is quantized or factored, and laid out by shard")
    return values[0]


def _is_stage_3(optimizers: list[Any]) -> bool:
    return "fp32_flat_groups" in optimizers[0]


def _masters(optimizers: list[Any]) -> Flats:
    key = "fp32_flat_groups" if _is_stage_3(optimizers) else "single_partition_of_fp32_groups"
    return [state[key] for state in optimizers]


def _model_states(folder: Path, ranks: int | None) -> list[Any]:
    """Reads each rank's model file. Below stage 3, `ranks` is None and one file serves them all."""
    names = [""] if ranks is None else [f"zero_pp_rank_{rank}_" for rank in range(ranks)]
    files = [folder / f"{name}mp_rank_00_model_states.pt" for name in names]
    checkpoint_files.require(files)
    return [torch_zip.read(file) for file in files]


def _optimizer_states(folder: Path) -> list[Any]:
    if any(folder.glob("*mp_rank_01_*")) or any(folder.glob("*expert*")) or any(folder.glob("layer_*")):
        way_out = "resume it and call save_model() after hfsavefix.apply(), or use DeepSpeed's ds_to_universal.py"
        kind = "a tensor-, pipeline- or expert-parallel DeepSpeed checkpoint"
        raise checkpoint_files.not_read(folder, kind, way_out)
    found = sorted(folder.glob("*zero_pp_rank_*_optim_states.pt"))
    if not found:
        checkpoint_files.require([folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt"])
    count = torch_zip.read(found[0])["optimizer_state_dict"]["partition_count"]
    count = max(count) if isinstance(count, list) else count
    if not 0 < count <= _MAX_RANKS:
        raise ValueError(f"it claims {count} ranks")
    paths = [folder / re.sub(r"pp_rank_\d+", f"pp_rank_{rank}", found[0].name) for rank in range(count)]
    checkpoint_files.require(paths)
    return [torch_zip.read(path)["optimizer_state_dict"] for path in paths]


def _by_name(model: Any, optimizers: list[Any], flats: Flats, dtypes: dict[str, str]) -> dict[str, Weight]:
    if _is_stage_3(optimizers):
        return _stage_3(model, flats, dtypes)
    return _stage_1_or_2(model, flats, optimizers[0].get("param_alignment_paddings"), dtypes)


def _stage_3(model: Any, flats: Flats, dtypes: dict[str, str]) -> dict[str, Weight]:
    """Reads stage 3, where each rank holds ceil(n / ranks) elements of every parameter, end to end in its buffers."""
    weights, offset = {}, 0
    for name, shape in (item for group in model["param_shapes"] for item in group.items()):
        share = -(-math.prod(shape) // len(flats))
        runs = [run for own in flats for run in tensors.stretch(own, offset, share)]
        weights[name] = tensors.in_runs(name, shape, runs, dtypes.get(name))
        offset += share
    for own in flats:
        if sum(group.spec.numel for group in own) != offset:
            raise SaveError(f"{own[0].path} is not the size of this model's share.")
    return weights


def _stage_1_or_2(model: Any, flats: Flats, paddings: Any, dtypes: dict[str, str]) -> dict[str, Weight]:
    """Reads stages 1 and 2, where each parameter group is one flat buffer that is sharded over the ranks."""
    weights = {}
    for group, shapes in enumerate(model["param_shapes"]):
        parts, offset = [own[group] for own in flats], 0
        for index, (name, shape) in enumerate(shapes.items()):
            runs = tensors.stretch(parts, offset, math.prod(shape))
            weights[name] = tensors.in_runs(name, shape, runs, dtypes.get(name))
            offset += math.prod(shape) + (paddings[group][index] if paddings else 0)
    return weights
