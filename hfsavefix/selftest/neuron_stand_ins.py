"""Stand-ins for AWS's Neuron packages, which need Trainium. optimum-neuron and torch-xla themselves stay real."""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend  # noqa: F401  (registers the "xla" backend)

from hfsavefix.selftest.setups import Setup

_PACKAGES = ("neuronx_distributed", "neuronxcc", "torch_neuronx", "libneuronxla")


class _Inert(type):
    """A class that can be imported, subclassed or used as a decorator, and does nothing."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _inert(name)


def _inert(name: str) -> type:
    return _Inert(name, (), {"__init__": lambda *_, **__: None, "__call__": lambda self, *args, **_: args[0]})


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, members: dict[str, Any]) -> None:
        self.members = members

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name.partition(".")[0] in _PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        def member(name: str) -> Any:
            if name in ("parallel_layers", "parallel_state", "trainer", "layers", "utils"):
                return importlib.import_module(f"{module.__name__}.{name}")
            if name.startswith("__") and name != "__version__":
                raise AttributeError(name)
            return self.members.setdefault(name, _inert(name))

        vars(module)["__getattr__"] = member


def install(setup: Setup, rank: int, scratch: Path) -> None:
    def save_checkpoint(folder: str, tag: str, model: Any, **_: Any) -> None:
        path = Path(folder, tag, "model", f"dp_rank_00_tp_rank_{rank:02d}_pp_rank_00.pt")
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(xm._maybe_convert_to_cpu(model.state_dict()), path)

    tensor_parallel = setup.args.get("tensor_parallel_size", 1)
    members = {
        "__version__": "0.0",
        "move_all_tensor_to_cpu": lambda data, convert=True: xm._maybe_convert_to_cpu(data, convert),
        "move_model_to_device": lambda model, device: model.to(device),
        "model_parallel_is_initialized": lambda: True,
        "get_data_parallel_rank": lambda: rank // tensor_parallel,
        "get_data_parallel_size": lambda: setup.ranks // tensor_parallel,
        "get_tensor_model_parallel_rank": lambda: rank % tensor_parallel,
        "get_tensor_model_parallel_size": lambda: tensor_parallel,
        "get_pipeline_model_parallel_rank": lambda: 0,
        "get_pipeline_model_parallel_size": lambda: 1,
        "get_local_world_size": lambda: setup.ranks,
        "get_platform_target": lambda: "trn1",
        "save_checkpoint": save_checkpoint,
    }
    store = dist.FileStore(str(scratch / "neuron"), setup.ranks)
    dist.init_process_group("xla", store=store, rank=rank, world_size=setup.ranks)
    sys.meta_path.append(_StandIns(members))

    import optimum.neuron

    trainers = sys.modules[optimum.neuron.NeuronTrainer.__module__]
    for name in ("hub_neuronx_cache", "synchronize_hub_cache", "patch_neuron_cc_wrapper"):  # these talk to the Hub
        if hasattr(trainers, name):
            setattr(trainers, name, lambda *_, **__: contextlib.nullcontext())
