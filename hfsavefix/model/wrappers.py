"""Recognises wrappers by type, and remembers those that shard. A user's own submodule may well be called `module`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakValueDictionary

if TYPE_CHECKING:
    from torch import nn

# (top-level package, class name): the child that holds the wrapped module. By name, so that nothing is imported.
_ANYWHERE = {
    ("torch", "OptimizedModule"): "_orig_mod",
    ("torch", "FullyShardedDataParallel"): "_fsdp_wrapped_module",
    ("torch", "ActivationWrapper"): "_checkpoint_wrapped_module",
    ("torch_xla", "XlaFullyShardedDataParallel"): "_fsdp_wrapped_module",
    ("torch_xla", "XlaFlattenParamsWrapper"): "_fpw_module",
    ("torch_xla", "SpmdFullyShardedDataParallel"): "_orig_module",
}
# Deeper inside a model these are part of its design, and its own loading code expects their names.
_AROUND_THE_MODEL = {
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "DataParallel"): "module",
    ("deepspeed", "DeepSpeedEngine"): "module",
    **_ANYWHERE,
}
_SHARDING = (
    ("torch", "FullyShardedDataParallel"),
    ("torch_xla", "XlaFullyShardedDataParallel"),
    ("deepspeed", "DeepSpeedEngine"),
)
REPLICATING = ("DistributedDataParallel", "DataParallel")
PATH_PARTS = frozenset(_AROUND_THE_MODEL.values())
# Weak, because torch makes a class for each parametrized module, and that class holds the module.
_ANCESTRY: WeakKeyDictionary[type, list[tuple[str, str]]] = WeakKeyDictionary()
_remembered: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def _classes(kind: type) -> list[tuple[str, str]]:
    if kind not in _ANCESTRY:
        _ANCESTRY[kind] = [(cls.__module__.partition(".")[0], cls.__name__) for cls in kind.__mro__]
    return _ANCESTRY[kind]


def is_a(value: object, package: str, class_name: str) -> bool:
    return (package, class_name) in _classes(type(value))


def remember(module: nn.Module) -> None:
    """Records a sharding wrapper, which forwards `save_pretrained` to a model that has no link back to it."""
    if any(is_a(module, *kind) for kind in _SHARDING):
        _remembered[id(module)] = module


def around(model: nn.Module) -> nn.Module:
    """Returns the outermost remembered wrapper that has the model inside, or else the model."""
    if any(is_a(layer, *kind) for layer in layers(model) for kind in _SHARDING):
        return model
    contents = [list(wrapper.modules()) for wrapper in reversed(list(_remembered.values()))]
    return max((inside for inside in contents if any(each is model for each in inside)), key=len, default=[model])[0]


def layers(module: nn.Module, outermost: bool = True) -> list[nn.Module]:
    """Returns the wrappers around a module, from the outside in, and last the module."""
    known = _AROUND_THE_MODEL if outermost else _ANYWHERE
    child = next((known[cls] for cls in _classes(type(module)) if cls in known), None)
    if child is None or _replicates_and_adds_weights(module):
        return [module]
    return [module, *layers(getattr(module, child), outermost)]


def _replicates_and_adds_weights(module: nn.Module) -> bool:
    """Returns whether this is a DDP subclass with weights of its own, which makes it the model itself."""
    if not any(is_a(module, "torch", kind) for kind in REPLICATING):
        return False
    others = [child.state_dict() for name, child in module.named_children() if name != "module"]
    return any([*others, module._parameters, module._buffers])


def bare(module: nn.Module, outermost: bool = True) -> nn.Module:
    return layers(module, outermost)[-1]


def is_inside(model: Any, wrapper: str) -> bool:
    """Returns whether one of torch's wrappers, by its class name, is around the model."""
    return any(is_a(layer, "torch", wrapper) for layer in layers(model))


def has_wrappers(model: nn.Module) -> bool:
    return bare(model) is not model or any(bare(child, outermost=False) is not child for child in model.modules())


def replicates(model: nn.Module) -> bool:
    """Returns whether one of the model's wrappers already averages gradients."""
    return any(is_inside(model, kind) for kind in REPLICATING)


def has_adapter(model: nn.Module | None) -> bool:
    return is_a(model, "peft", "PeftModel") or bool(getattr(model, "_hf_peft_config_loaded", False))
