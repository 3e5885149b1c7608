"""A model's twin: the same classes in the same tree, without wrappers or hooks, and with tensors of our choosing.

Upstream's writers are handed the twin, so they see an ordinary model and cannot change the live one.
"""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hfsavefix.model import wrappers

# Given a module and its dotted path, the parameters and the persistent buffers that its twin gets.
Fill = Callable[[nn.Module, str], "tuple[dict[str, Any], dict[str, Any]]"]
_TORCHS_OWN = frozenset(vars(nn.Module()))


def build(model: nn.Module, fill: Fill) -> Any:
    twins: dict[int, nn.Module] = {}
    copied_configs: dict[int, Any] = {}

    def twin_of(module: nn.Module, path: str) -> nn.Module:
        module = wrappers.bare(module, outermost=not path)
        if isinstance(module, torch.jit.ScriptModule):
            return module
        if id(module) in twins:
            return twins[id(module)]
        twin: Any = object.__new__(_class_before_fsdp2(module))
        twins[id(module)] = twin
        parameters, buffers = fill(module, path)
        attributes = vars(twin)
        for name, value in vars(module).items():
            if name in parameters:  # FSDP leaves a view under the name of each parameter it took
                continue
            if isinstance(value, dict) and name.endswith("_hooks"):
                value = _state_dict_hooks(value) if value and "state_dict" in name else type(value)()
            elif isinstance(value, types.MethodType) and value.__self__ is module:
                value = types.MethodType(value.__func__, twin)
            elif name in ("config", "generation_config") and hasattr(value, "save_pretrained"):
                value = _copy_config(value, copied_configs)
            attributes[name] = value
        attributes["_parameters"] = parameters
        attributes["_buffers"] = {**module._buffers, **buffers}
        attributes["_modules"] = {
            name: None if child is None else twin_of(child, f"{path}{name}.")
            for name, child in module._modules.items()
        }
        return twin

    root = twin_of(model, "")
    for twin in twins.values():
        _redirect_helpers(twin, twins)
    return root


def _redirect_helpers(twin: nn.Module, twins: dict[int, nn.Module]) -> None:
    """A helper may point back at its model. sentence-transformers' model card runs it, on the writing rank alone."""
    for name in vars(twin).keys() - _TORCHS_OWN:
        helper = vars(twin)[name]
        held = getattr(helper, "__dict__", None)
        if not isinstance(held, dict) or callable(helper):
            continue
        redirected = {key: twins[id(value)] for key, value in held.items() if id(value) in twins}
        if redirected:
            with contextlib.suppress(Exception):  # one that cannot be copied must not cost the weights
                copied = copy.copy(helper)
                if copied is not helper:
                    vars(copied).update(redirected)
                    vars(twin)[name] = copied


def _class_before_fsdp2(module: nn.Module) -> type:
    classes = type(module).__mro__
    return next(cls for cls in classes if not any(base.__name__ == "FSDPModule" for base in cls.__mro__))


def _copy_config(config: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(config, memo)
    except Exception:  # an attribute that cannot be copied must not cost the weights
        return copy.copy(config)


def _state_dict_hooks(hooks: dict) -> dict:
    """The model's own hooks shape its state dict. FSDP's would act on the live model."""
    backend = "torch.distributed"
    return type(hooks)({key: hook for key, hook in hooks.items() if not str(hook.__module__).startswith(backend)})
