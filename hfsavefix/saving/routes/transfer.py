"""What the streamed and the gathered route share: tensors move to the writers, and settings to the live model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from hfsavefix import bugs
from hfsavefix.model import fetching, schedule, wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.stand_ins import configs
from hfsavefix.saving.plan import assembly
from hfsavefix.saving.plan.planning import Plan, Share
from hfsavefix.saving.routes.state import Save
from hfsavefix.storage.writer import Parts


@contextlib.contextmanager
def tensors(
    save: Save, plan: Plan, inventory: Inventory, writers: tuple[int, ...]
) -> Iterator[tuple[Share, Iterator[Parts]]]:
    """Collective. Yields this rank's share, and its tensors as they arrive. Every rank must read those to the end."""
    session = save.session
    deliveries = schedule.agree_on([share.batches for share in plan.shares], inventory.weights, session, writers)
    share = plan.shares[writers.index(session.rank) if len(plan.shares) > 1 else 0]
    is_needed = any(delivery.batches for delivery in deliveries)
    with session.bracket(save.request.claim.reading() if is_needed else contextlib.nullcontext()):
        yield share, assembly.outputs(share.steps, inventory, fetching.stream(deliveries, inventory.weights, session))


def settings(save: Save, twin: nn.Module | None) -> None:
    """Collective. Sets on the live configs what the writer has set on the twin's, as stock's own save does."""
    model, changes = save.request.claim.model, {}
    if model is None or save.request.options.merge_lora:
        return
    if twin is not None and save.session.rank == save.roles.coordinator:
        with bugs.optional("read what the save has set in the config"):
            changes = configs.differences(twin, wrappers.bare(model))
    for attribute, values in save.session.tell("settings", changes, save.roles.coordinator).items():
        vars(getattr(wrappers.bare(model), attribute)).update(values)
