"""The publishers get whole tensors, and hand upstream's writer a twin that holds them."""

from __future__ import annotations

from torch import nn

from hfsavefix.backends import fsdp1, offloaded, whole
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors
from hfsavefix.saving.plan import planning, unfrozen
from hfsavefix.saving.plan.planning import Plan
from hfsavefix.saving.request import BaseWeights, SaveRequest
from hfsavefix.saving.routes import transfer
from hfsavefix.saving.routes.state import Save
from hfsavefix.storage.verify import Written


def run(save: Save) -> Written:
    request = save.request
    twin, state = _gather(save) if save.roles.publishers else (None, None)
    if save.publishes:
        save.destination.clear()
        save.write(twin, state)
        if twin is not None and not request.is_override:
            _add_the_unfrozen(save, twin, state)
    elif request.is_override:
        without_weights = save.inventory.filled({}) if request.claim.is_split else None
        if request.stand_by:
            request.stand_by(request, save.destination, without_weights)
    transfer.settings(save, twin)
    del twin, state
    if request.is_override:
        save.session.wait("overridden")
    return save.inspect() if save.publishes else Written()


def _gather(save: Save) -> tuple[nn.Module | None, Tensors | None]:
    """Returns, on a publisher, the model to hand to the writer, and the tensors that were fetched for it."""
    request, inventory, given = save.request, save.inventory, save.request.given
    if given is None:
        is_whole = request.claim.backend in (whole, offloaded)
        wanted, must_fetch = inventory, not is_whole or bool(request.options.dtype) or inventory.needs_copies
    else:
        wanted, must_fetch = Inventory(dict(given.shards)), bool(given.shards)
    plan = Plan()
    if save.publishes and must_fetch:
        plan = planning.gathered(wanted, request.options, request.base_weights is BaseWeights.ALL)
    with transfer.tensors(save, plan, wanted, save.roles.publishers) as (share, outputs):
        tensors = {name: tensor for parts in outputs for name, tensor in parts}
    if not save.publishes:
        return None, None
    if given is not None:
        values = {given.shards[name]: tensor for name, tensor in tensors.items()}
        return inventory.sharing, {name: values[weight] for name, weight in given.shards.items()}
    twin, state = inventory.with_state(tensors) if share.steps else (inventory.sharing, None)
    itself = _live_for_an_override(request, inventory)
    return (twin if itself is None else itself), state


def _live_for_an_override(request: SaveRequest, inventory: Inventory) -> nn.Module | None:
    """Returns the live model, unless it has to be gathered, unwrapped, cast, merged or taken off an XLA device."""
    if not request.is_override or inventory.live is None or request.claim.is_split:
        return None
    is_changed = request.options.dtype or inventory.computed or inventory.is_on_xla
    is_wrapped = wrappers.has_wrappers(wrappers.bare(inventory.live)) or request.claim.backend is fsdp1
    return None if is_changed or is_wrapped else wrappers.bare(inventory.live)


def _add_the_unfrozen(save: Save, twin: nn.Module, state: Tensors | None) -> None:
    given, model = save.request.given, save.inventory.twin
    if wanted := unfrozen.names(model, save.request.with_embeddings):
        callers = None if given is None else given.state
        values = twin.state_dict() if callers is None and not state else {**(callers or {}), **(state or {})}
        unfrozen.add_to_the_adapters(save.destination.path, model, wanted, values)
