"""Asks each backend whether it runs a model. A model that none claims is never taken to be whole."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from torch import nn

from hfsavefix import backends
from hfsavefix.backends import internals, whole
from hfsavefix.model import inventory as inventories
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Claims, Mark, Taken, UnknownCutError
from hfsavefix.ranks.agreement import Ranks


@dataclass(frozen=True)
class Claim:
    backend: backends.Backend = whole
    taken: Taken = field(default_factory=Taken)
    unclaimed: Mark | None = None  # why only upstream can save this model
    error: Exception | None = None  # kept until the other ranks can be told

    @property
    def weights(self) -> Claims:
        return self.taken.weights

    @property
    def is_split(self) -> bool:
        """Whether a save takes every rank."""
        marked = self.unclaimed is not None and self.unclaimed.is_split
        return marked or self.error is not None or any(weight.is_split for weight in self.weights.values())

    def reading(self, model: nn.Module, ranks: Ranks) -> contextlib.AbstractContextManager[object]:
        return self.backend.reading(model, ranks) if self.weights else contextlib.nullcontext()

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
    for backend in backends.ALL:
        try:
            taken = backend.claim(model)
        except UnknownCutError as error:
            return Claim(backend, unclaimed=Mark(str(error), hides_parts=whole.hides_parts(model)))
        except Exception as error:
            if isinstance(error, (AttributeError, LookupError, TypeError)) and not internals.known(backend.INTERNALS):
                way = "a release of its backend that hfsavefix does not know"
                return Claim(backend, unclaimed=Mark(way, hides_parts=whole.hides_parts(model)))
            return Claim(backend, error=error)
        if taken is not None:
            return Claim(backend, taken, None if backend is whole else whole.mark_on(model, taken))
    return Claim(unclaimed=whole.mark_on(model, Taken()))
