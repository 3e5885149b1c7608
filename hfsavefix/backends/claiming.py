"""Asks each backend whether it runs a model. A model that none claims is never taken to be whole."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, field

import torch
from torch import nn

from hfsavefix import backends
from hfsavefix.backends import state_dicts, whole
from hfsavefix.errors import SaveError, describe
from hfsavefix.model import inventory as inventories
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.stand_ins import twin
from hfsavefix.model.tensors import Claims, Mark, Taken, UnknownShardingError


class UnknownWrapperError(SaveError):
    """A wrapper holds this model's shards, and the model keeps no link to it."""


@dataclass(frozen=True)
class Claim:
    model: nn.Module | None = None  # as the backend runs it, so with its wrapper
    backend: backends.Backend = whole
    taken: Taken = field(default_factory=Taken)
    unclaimed: Mark | None = None  # why only upstream can save this model
    error: Exception | None = None  # kept until the other ranks can be told

    @property
    def weights(self) -> Claims:
        return self.taken.weights

    @property
    def is_split(self) -> bool:
        """Returns whether a save takes every rank."""
        marked = self.unclaimed is not None and self.unclaimed.is_split
        return marked or self.error is not None or any(weight.is_split for weight in self.weights.values())

    @functools.cached_property
    def is_plain(self) -> bool:
        """Returns whether upstream's writer can have the bare model: whole, with no wrapper inside, off XLA."""
        if self.model is None or self.unclaimed or self.error or self.weights:
            return False
        model = wrappers.bare(self.model)
        tensors = (*model.parameters(), *model.buffers())
        needs_copies = any(tensor.device.type == "xla" or state_dicts.is_miswritten(tensor) for tensor in tensors)
        return not (needs_copies or twin.is_twin(model) or wrappers.has_wrappers(model))

    def reading(self) -> contextlib.AbstractContextManager[object]:
        if self.model is None or not self.weights:
            return contextlib.nullcontext()
        return self.backend.reading(self.model, any(weight.gather for weight in self.weights.values()))

    def sample(self) -> list[list[float]]:
        """Returns a few values of each of this rank's shards, which show whether a model has changed."""
        return [
            part.reshape(-1)[:8].nan_to_num().tolist() for weight in self.weights.values() for part in weight.local
        ]

    def inventory(self, model: nn.Module) -> Inventory:
        if self.error:
            raise self.error
        if self.unclaimed:
            return inventories.unlisted(model)
        try:
            return inventories.take(model, self.taken)
        except Exception:
            if self.weights:
                raise
            return inventories.unlisted(model)  # it has a lazy tensor, say. Upstream's writer may well cope


def claim(model: nn.Module) -> Claim:
    """Returns the claim on the model, or on the wrapper around it that shards it."""
    if twin.is_twin(model):
        return Claim(model)
    wrapper, is_inside_fsdp = wrappers.around(model), _is_inside_an_fsdp_unit(model)
    if wrapper is model and is_inside_fsdp:
        raise UnknownWrapperError(
            f"This {type(model).__name__} is inside an FSDP wrapper that hfsavefix has not seen, so nothing was "
            "saved. Pass the wrapper to hfsavefix.save(), or call hfsavefix.apply() before the model is wrapped."
        )
    # A wrapper may have left a part of its model alone. XLA's leaves a module that it has flattened no parameters.
    has_parameters = next(model.parameters(), None) is not None
    is_left_alone = wrapper is not model and has_parameters and not is_inside_fsdp and whole.claim(model)
    return _ask_the_backends(model if is_left_alone else wrapper)


def _is_inside_an_fsdp_unit(module: nn.Module) -> bool:
    """Returns whether an FSDP unit outside this module has taken some of its parameters."""
    if wrappers.is_a(module, "torch", "FullyShardedDataParallel"):
        return False
    has_views = vars(module).get("_fsdp_use_orig_params") is False and torch.is_tensor(vars(module).get("weight"))
    has_shards = any(getattr(parameter, "_fsdp_flattened", False) for parameter in module._parameters.values())
    has_shards = has_shards and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    return has_views or has_shards or any(map(_is_inside_an_fsdp_unit, module.children()))


def _ask_the_backends(model: nn.Module) -> Claim:
    for backend in backends.candidates_for(model):
        try:
            taken = backend.claim(model)
        except UnknownShardingError as error:
            return Claim(model, backend, unclaimed=Mark(str(error), hides_parts=whole.hides_parts(model)))
        except (AttributeError, LookupError, TypeError) as error:  # its private attributes have changed
            way = f"this release of its backend ({describe(error)})"
            return Claim(model, backend, unclaimed=Mark(way, hides_parts=whole.hides_parts(model)))
        except Exception as error:
            return Claim(model, backend, error=error)
        if taken is not None:
            return Claim(model, backend, taken, None if backend is whole else whole.mark_on(model, taken))
    return Claim(model, unclaimed=whole.mark_on(model, Taken()))
