"""Upstream writes the side files, and we write the weights, a batch at a time."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from pathlib import Path

from hfsavefix.saving import roles as all_roles
from hfsavefix.saving.plan import planning
from hfsavefix.saving.plan.planning import FileSpecs, Plan
from hfsavefix.saving.routes import transfer
from hfsavefix.saving.routes.state import Save
from hfsavefix.storage import disk, verify
from hfsavefix.storage.staging import Stage
from hfsavefix.storage.verify import Written
from hfsavefix.storage.writer import Parts, Writer, write_index

WriterResult = tuple[dict[str, str], list[str]]  # its files' digests, and the tensors that are not finite


def run(save: Save) -> Written | None:
    """Returns None unless we can write the very tensors that upstream would."""
    request, session, roles, destination = save.request, save.session, save.roles, save.destination
    if not roles.publishers:
        return Written()
    inventory, names, plan = save.inventory, None, None
    if save.publishes:
        destination.clear()
        names = planning.learn_names(inventory, destination.path, save.write)
        plan = None if names is None else planning.streamed(inventory, request.options, request.file_name, names)
    most = session.tell("most writers", _most_writers(save, plan) if plan else 0, roles.coordinator)
    if not most:
        return None
    if most > 1:
        assert isinstance(destination, Stage)
        roles = all_roles.with_more_writers(request, roles, destination.root, most)
    if roles.writers != roles.publishers:  # each rebuilds its own conversions from the coordinator's names
        names = session.tell("names", names, roles.coordinator)
        if session.rank in roles.writers and names is not None:
            plan = planning.streamed(inventory, request.options, request.file_name, names, len(roles.writers))

    transfer.settings(save, inventory.twin)
    plan, results = plan or Plan(), []
    with transfer.tensors(save, plan, inventory, roles.writers) as (share, outputs):
        if share.files and not request.only_reads:
            results.append(_write(outputs, destination.path, share.files, request.options.progress and save.publishes))
        collections.deque(outputs, maxlen=0)
    if roles.writers != roles.publishers:
        theirs = None if save.publishes or not results else results[0]
        session.step("written", theirs, lambda each: results.extend(each.values()), roles.coordinator)
    return _verify(save, plan, results) if save.publishes and not request.only_reads else Written()


def _most_writers(save: Save, plan: Plan) -> int:
    # A backend's own gather brings whole tensors, or the whole model, to every writer's node.
    is_gathered = any(weight.gather for weight in save.inventory.weights.values())
    if is_gathered or not save.session.has_process_group or len(save.roles.publishers) > 1:
        return 1
    return max(min(save.request.options.writers or len(plan.files), save.session.size), 1)


def _write(outputs: Iterator[Parts], folder: Path, files: FileSpecs, progress: bool) -> WriterResult:
    with Writer(folder, files, progress) as writer:
        for parts in outputs:
            writer.put(parts)
            del parts
    for file in files:
        disk.sync(folder / file)  # only its own host can
    return {file: str(digest) for file, digest in writer.digests.items()}, list(writer.non_finite)[:1000]


def _verify(save: Save, plan: Plan, results: list[WriterResult]) -> Written:
    folder = save.destination.path
    if len(plan.files) > 1:
        write_index(folder, plan.files, save.inventory.twin)
    verify.matches(folder, plan.outputs)
    save.finish_config(plan.outputs)
    written = Written(plan.outputs)
    for digests, non_finite in results:
        written.digests.update({folder / file: digest for file, digest in digests.items()})
        written.non_finite += non_finite
    return written
