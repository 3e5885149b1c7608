"""Lists a live model's tensors under clean names without moving data, and fetches them to the writers."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hfsavefix.backends import fsdp, xla, zero
from hfsavefix.formats.tensors import DTYPES, Spec
from hfsavefix.model import arena, twin, weights, wrappers
from hfsavefix.model.weights import Weight
from hfsavefix.plan import dtypes
from hfsavefix.plan.layout import Tensors
from hfsavefix.ranks.ranks import Ranks, StoreRanks


class LiveModel:
    def __init__(self, model: nn.Module, dtype: str | None = None, engine: Any = None) -> None:
        self.model, self.engine = model, engine
        self._claimed: dict[int, dict[str, Weight]] = {}
        for (module, name), weight in {**fsdp.claim(model), **zero.claim(model), **xla.claim(model)}.items():
            self._claimed.setdefault(module, {})[name] = weight
        self._whole: dict[Any, Weight] = {}
        self._saved_as: dict[Weight, Spec] = {}
        self._cast = dtypes.cast_policy(model, dtype)

        stand_ins: dict[int, Weight] = {}

        def stand_in(weight: Weight) -> torch.Tensor:
            # One element, broadcast: unlike a meta tensor it survives the arithmetic that some writers do.
            spec = self._saved_as[weight]
            return torch.zeros((), dtype=getattr(torch, spec.dtype)).expand(spec.shape)

        self.hollow = self._twin(stand_in, stand_ins)
        named = [
            *self.hollow.named_parameters(remove_duplicate=False),
            *self.hollow.named_buffers(remove_duplicate=False),
        ]
        self.stand_ins: Tensors = {name: tensor for name, tensor in named if id(tensor) in stand_ins}
        self.weights = {name: stand_ins[id(tensor)] for name, tensor in self.stand_ins.items()}
        self.specs = {name: self._saved_as[weight] for name, weight in self.weights.items()}
        self.is_split = any(weight.is_split for weight in self.weights.values())
        self.really_empty = [name for name, spec in self.specs.items() if spec.shape == (0,)]

    def plain_state(self) -> Tensors | None:
        """The hollow state dict, unless the model computes some of its entries or keeps their values elsewhere."""
        if any(spec.dtype not in DTYPES for spec in self.specs.values()):
            return None
        if any(weight.tensor.is_meta for weight in self.weights.values()):
            return None
        if any(
            type(weight.tensor).__module__.partition(".")[0] not in _PLAIN_TYPES for weight in self._whole.values()
        ):
            return None
        state = self.hollow.state_dict(keep_vars=True)
        return state if all(tensor is self.stand_ins.get(name) for name, tensor in state.items()) else None

    @contextlib.contextmanager
    def reading(self, ranks: Ranks) -> Iterator[None]:
        """Collective: surrounds all calls of `fetch`."""
        if isinstance(ranks, StoreRanks):
            groups = [weight.group for weight in self.weights.values() if weight.group is not None]
            for group in dict.fromkeys([dist.group.WORLD, *groups]):
                # NCCL needs all of a group's ranks in its first operation, and a batch may involve only two.
                dist.all_reduce(torch.zeros(1, device=weights.device_of(group)), group=group)
        with zero.checkpoint_event(self.engine if self.is_split else None):
            yield

    def fetch(self, names: Sequence[str], ranks: Ranks, allocate: arena.Allocate = arena.fresh) -> Tensors:
        """Collective. On a writer, these tensors, whole, cast and on the CPU; elsewhere, nothing."""

        def on_host(tensor: torch.Tensor, spec: Spec) -> torch.Tensor:
            tensor = tensor.detach().cpu() if tensor.device.type == "xla" else tensor.detach()
            is_ready = tensor.device.type == "cpu" and Spec.of(tensor) == spec
            return tensor if is_ready else allocate(spec).copy_(tensor)

        with torch.no_grad():
            transfers = [self.weights[name].start(ranks, allocate) for name in names]
            ranks.exchange()  # so no rank sits in a collective while another has failed or waits for its disk
            tensors = weights.run(transfers)
            return {
                name: on_host(tensor, self.specs[name])
                for name, tensor in zip(names, tensors)
                if ranks.writes and tensor is not None
            }

    def filled(self, tensors: Tensors) -> Any:
        """A twin that holds `tensors`, and meta tensors for the rest."""
        values = {self.weights[name]: tensor for name, tensor in tensors.items()}

        def value(weight: Weight) -> torch.Tensor:
            spec = self._saved_as[weight]
            if weight not in values:
                return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")
            tensor = values[weight].contiguous()
            # ZeRO-1/2 parameters are views of one buffer, which torch.save would write whole.
            return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor

        return self._twin(value, {})

    def sharing(self) -> Any:
        """A twin over the live tensors of an unsharded model: what is loaded into it is loaded into the model."""
        return self._twin(lambda weight: weight.tensor.detach(), {})

    def _twin(self, value: Callable[[Weight], torch.Tensor], made_for: dict[int, Weight]) -> Any:
        made: dict[Weight, torch.Tensor] = {}

        def make(weight: Weight, path: str, is_parameter: bool) -> torch.Tensor:
            if weight not in made:
                cast = dataclasses.replace(weight.spec, dtype=self._cast(path, weight.spec.dtype))
                self._saved_as.setdefault(weight, cast)
                made[weight] = _parameter_like(weight.tensor, value(weight)) if is_parameter else value(weight)
                made_for[id(made[weight])] = weight
            return made[weight]

        def fill(module: nn.Module, path: str) -> tuple[dict[str, Any], dict[str, Any]]:
            claimed = self._claimed.get(id(module), {})
            parameters: dict[str, Any] = {name: None for name, held in module._parameters.items() if held is None}
            buffers: dict[str, Any] = {}
            for name, held in {**dict(module._parameters.items()), **module._buffers, **claimed}.items():
                if held is None or name == "_flat_param" or name in module._non_persistent_buffers_set:
                    continue
                is_parameter = name not in module._buffers
                tensor = make(claimed.get(name) or self._held_whole(held), path + name, is_parameter)
                (parameters if is_parameter else buffers)[name] = tensor
            return parameters, buffers

        return twin.build(self.model, fill)

    def _held_whole(self, tensor: torch.Tensor) -> Weight:
        """Two tensors over the same memory are tied, even if they are two objects."""
        key: Any = id(tensor)
        if (
            type(tensor) in (torch.Tensor, nn.Parameter)
            and tensor.device.type not in ("meta", "xla")
            and tensor.numel()
        ):
            key = (tensor.device, tensor.data_ptr(), Spec.of(tensor), tensor.stride())
        return self._whole.setdefault(key, Weight(tensor))


_PLAIN_TYPES = ("torch", "torch_xla")


def _parameter_like(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    parameter = nn.Parameter(data, original.requires_grad and data.is_floating_point())
    if wrappers.is_a(original, "bitsandbytes", type(original).__name__):
        vars(parameter).update(vars(original))  # its layers read their scales from the parameter
    return parameter
