"""Upstream saves a model that only it, or that it too, can put together, and the result is checked."""

from __future__ import annotations

import shutil
from pathlib import Path

from hfsavefix import bugs
from hfsavefix.errors import SaveError, some
from hfsavefix.formats import folder as folders
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Mark
from hfsavefix.saving.plan import architecture, completeness, layout, streamable, unfrozen
from hfsavefix.saving.request import WriterKind
from hfsavefix.saving.routes.state import Save
from hfsavefix.storage import liveness
from hfsavefix.storage.staging import Stage
from hfsavefix.storage.verify import Written


def run(save: Save) -> Written | None:
    """Returns None if upstream fails or leaves out a part of a model that a later route can save."""
    request, destination, unclaimed = save.request, save.destination, save.request.claim.unclaimed
    has_finished = True
    try:
        save.write_live()
    except Exception as error:
        if unclaimed or bugs.is_a_bug(error):
            raise
        has_finished = False  # if the cause lasts, the next route reports it
    save.session.wait("upstream")
    if isinstance(destination, Stage) and not (save.publishes or liveness.is_owned(destination.root)):
        shutil.rmtree(destination.root, ignore_errors=True)  # upstream has made the stage's namesake on another disk

    written = Written()
    if unclaimed and save.publishes:
        written = save.inspect()
        if written.specs or save.session.rank == save.roles.coordinator:
            _require_the_unclaimed_model(save.inventory, written, destination.path, unclaimed, request.options.dtype)
    elif save.publishes:
        try:
            written, is_plain = save.inspect(), request.writer is WriterKind.STREAMABLE
            has_finished = has_finished and _holds_the_model(save.inventory, written, destination.path, is_plain)
        except SaveError:
            has_finished = False
    has_failed = save.session.step("complete", (save.publishes and not has_finished) or None, bool)
    return None if has_failed else written


def _holds_the_model(inventory: Inventory, written: Written, folder: Path, is_plain: bool) -> bool:
    """Checks upstream's save of a model that we could save too."""
    found = written.specs
    if is_plain and inventory.state and streamable.can_stream(inventory):
        specs = {name: weight.spec for name, weight in inventory.weights.items()}
        steps = layout.of(inventory.twin, {n: inventory.weights[n] for n in inventory.state}, specs, folder)
        return all(name in found and found[name].shape == spec.shape for name, spec in layout.specs_of(steps).items())
    if wrappers.has_adapter(inventory.twin) and any(weight.is_split for weight in inventory.weights.values()):
        return False  # nothing shows whether frozen embeddings were left out, and exporting an adapter is cheap
    if unfrozen.names(inventory.twin):
        return False
    return bool(found) and not any(part in wrappers.PATH_PARTS for name in found for part in name.split("."))


def _require_the_unclaimed_model(
    inventory: Inventory, written: Written, folder: Path, mark: Mark, dtype: str | None
) -> None:
    """Raises unless upstream's save of a model that we cannot put together is plainly the whole of it."""
    assert inventory.twin is not None
    held = sum(parameter.numel() for parameter in inventory.twin.parameters())
    is_adapter = wrappers.has_adapter(inventory.twin)
    try:
        if not written.specs:
            raise SaveError("it wrote no weights")
        if mark.hides_parts and not is_adapter and completeness.elements(written) <= held:
            raise SaveError("it wrote only what one rank holds")
        trained = unfrozen.names(inventory.twin)
        if dropped := [name for name in trained if not any(each.endswith(name) for each in written.specs)]:
            raise SaveError(f"it left out {some(dropped)}, which training changes. List them in modules_to_save")
        if not is_adapter:
            architecture.require_match(folder / folders.CONFIG, written.specs)
    except architecture.NotBuiltError as reason:
        logger.warning(f"transformers has saved this model ({mark.way}), unchecked because {reason}")
    except SaveError as error:
        raise SaveError(f"hfsavefix does not handle {mark.way}, and left it to transformers, but {error}") from error
    if dtype:
        logger.warning(f"dtype={dtype!r} is ignored, because hfsavefix does not handle {mark.way}")
