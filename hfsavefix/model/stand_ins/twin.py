"""A model's twin: the same classes in the same tree, without wrappers, and with tensors of our choosing.

Upstream's writers are handed the twin, so they see an ordinary model and cannot change the live one.
"""

from __future__ import annotations

import contextlib
import copy
import copyreg
import types
from collections.abc import Callable, Mapping
from typing import Any, Optional, TypeVar

import torch
from torch import nn

from hfsavefix.model import wrappers

T = TypeVar("T")
Slots = dict[str, Optional[torch.Tensor]]
Fill = Callable[[nn.Module], tuple[Slots, Slots]]  # given a module, the parameters and the buffers that its twin gets
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_HOOKS = [name for name in _MODULE_ATTRIBUTES if name.endswith("_hooks")]
_MARK = "_is_hfsavefix_twin"
_CONFIGS = ("config", "generation_config", "peft_config", "_peft_config")  # upstream's writers set fields of these


def shallow_copy(original: T, kind: type | None = None, /, **replacements: object) -> T:
    """Copies an object without running any of its code, and rebinds methods that were set on the instance."""
    kind = kind or type(original)
    slots = copyreg._slotnames(kind)  # type: ignore[attr-defined]
    # A property would hide its replacement, and a finalizer would release what the original still uses.
    hidden: dict[str, object] = {name: None for name in replacements if isinstance(getattr(kind, name, 0), property)}
    if hasattr(kind, "__del__"):
        hidden["__del__"] = lambda self: None
    if hidden:
        kind = type(kind)(kind.__name__, (kind,), {**hidden, "__module__": kind.__module__})
    clone: T = object.__new__(kind)
    vars(clone).update(vars(original))
    for name, value in vars(original).items():
        if type(value) is types.MethodType and value.__self__ is original:
            vars(clone)[name] = types.MethodType(value.__func__, clone)
    for name in slots:
        with contextlib.suppress(AttributeError):
            object.__setattr__(clone, name, object.__getattribute__(original, name))
    vars(clone).update(replacements)
    return clone


def blank(model: Any) -> Any:
    """Returns the whole model as its config describes it, on the meta device."""
    with torch.device("meta"):
        return _class_before_fsdp2(type(model))(_copy_config(model.config, {}))


def build(model: nn.Module, fill: Fill | None = None, substitutes: Mapping[int, nn.Module] | None = None) -> nn.Module:
    """Returns the model's twin. Without `fill`, it shares the live tensors and keeps the hooks it needs to run."""
    twins: dict[int, nn.Module] = {}
    copied_configs: dict[int, Any] = {}

    def twin_of(module: nn.Module, outermost: bool) -> nn.Module:
        module = wrappers.bare(module, outermost)
        module = substitutes.get(id(module), module) if substitutes else module
        if isinstance(module, torch.jit.ScriptModule):
            return module
        if id(module) in twins:
            return twins[id(module)]
        twin = twins[id(module)] = shallow_copy(module, _class_before_fsdp2(type(module)))
        attributes = vars(twin)
        parameters, buffers = fill(module) if fill else (dict(module._parameters.items()), dict(module._buffers))
        for name in parameters:  # FSDP leaves a view under the name of each parameter that it took
            attributes.pop(name, None)
        for name in _HOOKS:
            hooks = attributes.get(name, {})
            keeps = hooks and ("state_dict" in name or not fill)
            attributes[name] = _without_fsdp_hooks(hooks) if keeps else type(hooks)()
        for name in _CONFIGS:
            if name in attributes:
                attributes[name] = _copy_config(attributes[name], copied_configs)
        if wrappers.is_a(twin, "peft", "PeftModel"):
            attributes.pop("state_dict", None)  # scripts put PEFT's filter there, and filtering twice leaves nothing
        _let_any_rank_save(twin)
        if fill:  # its tensors are not offloaded
            attributes.pop("hf_device_map", None)
        held = module._modules.items()
        children = {name: None if child is None else twin_of(child, False) for name, child in held}  # noqa: F821
        attributes.update(_parameters=parameters, _buffers=buffers, _modules=children)
        return twin

    root = twin_of(model, True)
    if root is not wrappers.bare(model):  # which a scripted model is
        vars(root)[_MARK] = True
    del twin_of  # it refers to itself, and that cycle would keep the tensors until the collector runs
    for twin in twins.values():
        _redirect_helpers(twin, twins)
    return root


def is_twin(module: nn.Module) -> bool:
    return _MARK in vars(module)


def mute(twin: nn.Module) -> None:
    """Makes `save_pretrained` do nothing on the twin and its parts, for a rank that does not have the weights."""
    for module in filter(is_twin, twin.modules()):
        vars(module)["save_pretrained"] = _do_nothing


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _let_any_rank_save(twin: nn.Module) -> None:
    """Lets the twin save on any rank. transformers 5 would write only on rank 0, and gather what it sharded."""
    if hasattr(type(twin), "save_pretrained") or hasattr(type(twin), "merge_and_unload"):
        vars(twin)[_MARK] = True
    if vars(twin).get("_tp_size"):
        vars(twin)["_tp_size"] = None
    if hasattr(type(twin), "should_save_on_this_rank"):
        vars(twin)["should_save_on_this_rank"] = bool  # given is_main_process. An override may pickle the twin
        getattr(vars(twin).get("config"), "__dict__", {}).pop("distributed_config", None)


def _redirect_helpers(twin: nn.Module, twins: dict[int, nn.Module]) -> None:
    """Points attributes that refer back to the model at its twin.

    sentence-transformers' model card runs the model, on the writing rank alone.
    """
    for name in vars(twin).keys() - _MODULE_ATTRIBUTES:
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


def _class_before_fsdp2(kind: type) -> type:
    return next(cls for cls in kind.__mro__ if not any(base.__name__ == "FSDPModule" for base in cls.__mro__))


def _copy_config(config: T, memo: dict[int, Any]) -> T:
    if hasattr(config, "save_pretrained") or type(config) is dict:
        for make_copy in (lambda: copy.deepcopy(config, memo), lambda: copy.copy(config)):
            with contextlib.suppress(Exception):  # an attribute that cannot be copied must not cost the weights
                return make_copy()
    return config


def _without_fsdp_hooks(hooks: dict[int, Callable]) -> dict[int, Callable]:
    """Keeps the model's own hooks, which shape its state dict. FSDP's would act on the live model."""
    backend = "torch.distributed"
    return type(hooks)({key: hook for key, hook in hooks.items() if not str(hook.__module__).startswith(backend)})
