"""Lists a model's tensors under clean names, without moving any data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from hfsavefix.formats.tensors import DTYPES, Spec
from hfsavefix.model import wrappers
from hfsavefix.model.stand_ins import twin as twins
from hfsavefix.model.tensors import Shape, Taken, Tensors, Weight

_LAYERS_WITH_A_MATRIX = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Computed:
    """A tensor that is made from others as it is saved."""

    inputs: tuple[str, ...]
    compute: Callable[[Tensors, int], torch.Tensor]  # given the inputs, and the first of the last one's rows
    by_rows: bool  # any rows of the last input give the same rows of the result

    def after(self, first: Computed, name: str) -> Computed:
        """Returns the computation whose input of this name is what `first` makes."""

        def compute(tensors: Tensors, first_row: int) -> torch.Tensor:
            return self.compute({**tensors, name: first.compute(tensors, 0)}, 0)

        return Computed((*(each for each in self.inputs if each != name), *first.inputs), compute, by_rows=False)


@dataclass(frozen=True)
class Inventory:
    weights: dict[str, Weight] = field(default_factory=dict)
    twin: nn.Module | None = None  # the model's classes and tree, with stand-ins for its tensors
    # The names in the model's state dict. None if that computes entries, or has tensors that are not plain.
    state: list[str] | None = None
    stand_ins: Tensors = field(default_factory=dict)
    placeholders: list[str] = field(default_factory=list)
    as_named: list[str] = field(default_factory=list)  # stored tensors that are no part of `state`
    live: nn.Module | None = None
    computed: dict[Weight, Computed] = field(default_factory=dict)
    base_folder: Path | None = None  # of a merged model: its base's files, whose config it keeps
    dtype: str | None = None  # of a dequantized model: what its config says, though other tensors keep their own

    @property
    def sharing(self) -> nn.Module | None:
        """Returns a twin that shares the live tensors."""
        return None if self.live is None else twins.build(self.live)

    @property
    def needs_copies(self) -> bool:
        """Returns whether upstream's writer must be given copies of an unsharded model's tensors."""
        is_resolved = any(weight.store for weight in self.weights.values())
        return self.is_on_xla or self._has_bare_ties or bool(self.computed) or is_resolved

    @property
    def is_on_xla(self) -> bool:
        return any(w.tensor is not None and w.tensor.device.type == "xla" for w in self.weights.values())

    @property
    def _has_bare_ties(self) -> bool:
        """Returns whether a model without `save_pretrained` has tied tensors, which safetensors refuses."""
        return not hasattr(self.twin, "save_pretrained") and len(self.first_names) < len(self.weights)

    def with_state(self, tensors: Tensors) -> tuple[nn.Module, Tensors]:
        twin, clones = self.filled(tensors), self._has_bare_ties
        state = {name: value for name, value in twin.state_dict().items() if not getattr(value, "is_meta", False)}
        state.update({name: tensors[name] for name in self.as_named})
        return twin, {name: value.clone() if clones else value for name, value in state.items()}

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: weight.spec.shape for name, weight in self.weights.items()}

    @property
    def first_names(self) -> dict[Weight, str]:
        """Maps each weight to the first of its tied names."""
        first: dict[Weight, str] = {}
        for name, weight in self.weights.items():
            first.setdefault(weight, name)
        return first

    def filled(self, tensors: Tensors) -> nn.Module:
        """Returns a twin that holds `tensors`, and meta tensors for the rest."""
        assert self.twin is not None
        values = {self.weights[name]: tensor for name, tensor in tensors.items()}
        weight_of = {id(stand_in): self.weights[name] for name, stand_in in self.stand_ins.items()}

        def value(weight: Weight) -> torch.Tensor:
            if weight not in values:
                return torch.empty(weight.spec.shape, dtype=weight.spec.torch_dtype, device="meta")
            tensor = values[weight].contiguous()
            return tensor.clone() if is_view(tensor) else tensor

        twin, made = _build_twin(self.twin, Taken(), lambda held: weight_of[id(held)], value)
        for name, stand_in in self.stand_ins.items():
            made[self.weights[name]].requires_grad_(stand_in.requires_grad)
        return twin


def is_view(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is part of a larger buffer, as ZeRO-1/2's parameters are.

    torch.save would write the whole buffer, and safetensors refuses such a tensor.
    """
    return _is_plain_memory(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes


def unlisted(model: nn.Module) -> Inventory:
    return Inventory(twin=twins.build(model), live=model)


def without_twin(model: nn.Module) -> Inventory:
    """Lists an unsharded model without a twin. It stands in for itself, so nothing of it may be changed."""
    held = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    tensors = {name: tensor for name, tensor in held if not nn.parameter.is_lazy(tensor)}
    weights = {id(tensor): Weight(Spec.of(tensor), tensor) for tensor in tensors.values()}
    named = {name: weights[id(tensor)] for name, tensor in tensors.items()}
    return Inventory(named, model, None, tensors, _placeholders(model, tensors), live=model)


def _placeholders(model: nn.Module, tensors: Tensors) -> list[str]:
    empty = (name for name, tensor in tensors.items() if tensor.shape == (0,) and name.endswith(".weight"))
    return [name for name in empty if type(model.get_submodule(name.removesuffix(".weight"))) in _LAYERS_WITH_A_MATRIX]


def take(model: nn.Module, taken: Taken) -> Inventory:
    """Lists a model's tensors. Those that no backend has claimed are held whole by this rank."""
    whole: dict[object, Weight] = {}

    def held_whole(tensor: torch.Tensor) -> Weight:
        """Returns one weight for all tensors over the same memory, even if they are separate objects."""
        spec = Spec.of(tensor)
        key: object = id(tensor)
        if has_pending_sign(tensor):
            resolved = tensor.detach().resolve_conj().resolve_neg()
            return whole.setdefault(key, Weight(spec, resolved, store=tensor.copy_))
        if _is_plain_memory(tensor) and spec.numel:
            key = (tensor.device, tensor.data_ptr(), spec, tensor.stride())
        return whole.setdefault(key, Weight(spec, tensor))

    def stand_in(weight: Weight) -> torch.Tensor:
        # One element, broadcast: unlike a meta tensor it survives the arithmetic that some writers do.
        make = torch.zeros if weight.spec.dtype in DTYPES else torch.empty
        return make((), dtype=weight.spec.torch_dtype, device="cpu").expand(weight.spec.shape)

    twin, made = _build_twin(model, taken, held_whole, stand_in)
    weight_of = {id(tensor): weight for weight, tensor in made.items()}
    stand_ins: Tensors = {}
    for path, module in twin.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and id(tensor) in weight_of:
                stand_ins[f"{path}.{name}" if path else name] = tensor
    weights = {name: weight_of[id(tensor)] for name, tensor in stand_ins.items()}
    is_plain = all(w.spec.dtype in DTYPES for w in made) and all(_is_plain(w.tensor) for w in whole.values())
    is_plain = is_plain and not any(module._state_dict_pre_hooks for module in twin.modules())  # they may set values
    state = twin.state_dict(keep_vars=True) if is_plain else {}
    is_plain = is_plain and all(tensor is stand_ins.get(name) for name, tensor in state.items())
    names = list(state) if is_plain else None
    return Inventory(weights, twin, names, stand_ins, _placeholders(twin, stand_ins), live=model)


def _build_twin(
    model: nn.Module,
    taken: Taken,
    weight_of: Callable[[torch.Tensor], Weight],
    value: Callable[[Weight], torch.Tensor],
) -> tuple[nn.Module, dict[Weight, torch.Tensor]]:
    made: dict[Weight, torch.Tensor] = {}
    by_module: dict[int, dict[str, Weight]] = {}
    for (owner, name), weight in taken.weights.items():
        by_module.setdefault(owner, {})[name] = weight

    def fill(module: nn.Module) -> tuple[twins.Slots, twins.Slots]:
        claimed = by_module.get(id(module), {})
        parameters: twins.Slots = {name: None for name, held in module._parameters.items() if held is None}
        buffers = dict(module._buffers)
        for name, held in {**dict(module._parameters.items()), **module._buffers, **claimed}.items():
            if held is None or name == "_flat_param" or name in module._non_persistent_buffers_set:
                continue
            weight = held if isinstance(held, Weight) else weight_of(held)
            if weight not in made:
                made[weight] = value(weight) if name in buffers else _parameter_like(weight.tensor, value(weight))
            (buffers if name in buffers else parameters)[name] = made[weight]
        return parameters, buffers

    return twins.build(model, fill, taken.modules), made


def _parameter_like(original: torch.Tensor | None, data: torch.Tensor) -> torch.Tensor:
    parameter = nn.Parameter(data, original is not None and original.requires_grad and data.is_floating_point())
    if wrappers.is_a(original, "bitsandbytes", type(original).__name__):
        vars(parameter).update(vars(original))  # its layers read their scales from the parameter
    return parameter


def _is_plain(tensor: torch.Tensor | None) -> bool:
    """Returns whether the bytes that it shows are all there is to save."""
    return (
        tensor is not None
        and type(tensor).__module__.partition(".")[0] in ("torch", "torch_xla")
        and tensor.layout == torch.strided
        and not tensor.is_meta
    )


def has_pending_sign(tensor: torch.Tensor) -> bool:
    """Returns whether this is a conjugate or negative view, whose sign safetensors would drop."""
    return tensor.is_conj() or tensor.is_neg()


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.device.type not in ("meta", "xla")
