"""Upstream saves an unsharded model as it is, and the result is checked. No other rank is needed."""

from __future__ import annotations

import contextlib

from hfsavefix import bugs
from hfsavefix.errors import SaveError
from hfsavefix.model import wrappers
from hfsavefix.saving.plan import completeness
from hfsavefix.saving.routes.state import Save
from hfsavefix.storage import disk
from hfsavefix.storage.verify import Written


def run(save: Save) -> Written | None:
    """Returns None if upstream fails or leaves out a part, since a later route may get round the cause."""
    request, inventory = save.request, save.inventory
    try:
        save.write_live()
    except Exception as error:
        is_final = request.is_override or not save.publishes or disk.has_failed(error, save.destination.folder)
        if is_final or bugs.is_a_bug(error) or bugs.is_from_a_signal_handler(error):
            raise
        return None
    if not save.publishes:
        return Written()
    if request.is_override:
        return save.inspect()
    if wrappers.has_adapter(inventory.twin):
        _add_the_unfrozen(save)
    with contextlib.suppress(SaveError):
        written = save.inspect()
        if written.specs and (request.given is not None or completeness.holds_the_plain_model(inventory, written)):
            return written
    return None


def _add_the_unfrozen(save: Save) -> None:
    from hfsavefix.saving.plan import unfrozen

    given, inventory = save.request.given, save.inventory
    wanted = unfrozen.names(inventory.twin, save.request.with_embeddings, save.changed_in_the_base(inventory))
    values = inventory.stand_ins if given is None or given.state is None else given.state
    unfrozen.add_to_the_adapters(save.destination.path, inventory.twin, wanted, values)
