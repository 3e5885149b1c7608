"""optimum-neuron's tensor and pipeline parallelism. It writes its own shards, and its own function joins them."""

from __future__ import annotations

import contextlib
import importlib
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from hfsavefix.backends import checkpoint_files, whole
from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.model import wrappers
from hfsavefix.model.tensors import Taken, UnknownShardingError, Weight

if TYPE_CHECKING:
    from torch import nn

_KIND = "Neuron tensor-parallel shards"
_CONSOLIDATORS = (
    ("models.training.checkpointing", "consolidate_model_parallel_checkpoints_to_unified_checkpoint"),
    ("distributed.checkpointing", "consolidate_model_parallel_checkpoints_to_unified_checkpoint"),
    ("distributed.checkpointing", "consolidate_tensor_parallel_checkpoints_to_unified_checkpoint"),
)
reading, rescue = whole.reading, whole.rescue


def has_parallel_layers(model: nn.Module) -> bool:
    return any(wrappers.is_a(module, "optimum", "NeuronModelMixin") for module in model.modules())


def claim(model: nn.Module) -> Taken | None:
    if has_parallel_layers(model):
        raise UnknownShardingError("Neuron's parallel layers")
    return None


def consolidate_command(folder: Path) -> str:
    return shlex.join(["optimum-cli", "neuron", "consolidate", str(folder), str(folder)])


def consolidate(folder: Path, target: Path, shard_count: int) -> None:
    # Upstream's function concatenates whichever shards it finds.
    patterns = (
        "tensor_parallel_shards/tp_rank_*/checkpoint.pt",
        "shards/model/dp_rank_*",
        "adapter_*/*/model/dp_rank_*",
    )
    shards: dict[Path, int] = {}
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        if path.suffix == ".pt" and not path.name.endswith("info.pt"):
            shards[path.parent.parent] = shards.get(path.parent.parent, 0) + 1
    if set(shards.values()) != {shard_count}:
        raise SaveError(f"rank 0 sees {min(shards.values(), default=0)} of {shard_count} shards")

    _consolidator()(folder, target)
    if folders.shards_in(target) and not folders.entry_point(target):  # 0.0.15 leaves it in the working folder
        shutil.move(folders.INDEX, target)
    if not any(map(folders.is_weight_file, target.rglob("*"))):
        raise SaveError("the consolidation wrote no weights")
    for config in folder.glob(f"adapter_*/{folders.ADAPTER_CONFIG}"):
        name = config.parent.name.removeprefix("adapter_")
        (target / ("" if name == "default" else name) / config.name).write_bytes(config.read_bytes())


def _consolidator() -> Callable[[Path, Path], object]:
    for module, function in _CONSOLIDATORS:
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(f"optimum.neuron.{module}"), function)
    raise SaveError("this optimum-neuron has no consolidation function that hfsavefix knows")


def find_checkpoints(folder: Path) -> list[tuple[str, Path]]:
    patterns = ("tensor_parallel_shards", "shards/model", "adapter_*/*_shards")
    return [(_KIND, folder)] if any(any(folder.glob(pattern)) for pattern in patterns) else []


def read_checkpoint(path: Path) -> dict[str, Weight]:
    raise checkpoint_files.not_read(path, _KIND, f"run `{consolidate_command(path)}`")
