"""What a fully tuned model's base has and the model has lost: tensors that transformers does not build, and files."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfsavefix.errors import SaveError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import CONFIG
from hfsavefix.log import logger
from hfsavefix.offline import bases, needed, side_files
from hfsavefix.offline.report import Report

if TYPE_CHECKING:
    from hfsavefix.model.inventory import Inventory

_PURPOSE = "the search for tensors that only the base has"


def _tensors(model: Any, held: Collection[str], base: Path) -> list[str]:
    """Returns their names. A base from the Hub may be here without its weights, and then its index lists them."""
    from hfsavefix.saving.plan import architecture, unbuilt

    with contextlib.suppress(SaveError, OSError, architecture.NotBuiltError):
        for entry in folders.model_entries(base)[:1]:
            stored = folders.weight_map(entry) if folders.is_index(entry) else folders.read_weights(entry)
            return [name for name in unbuilt.among(stored, base, model) if name not in held]
    return []


def added(inventory: Inventory, as_given: str | os.PathLike[str], base: Path) -> Inventory:
    """Adds those tensors to a recovered model. Only then are the weights of a base on the Hub downloaded."""
    from hfsavefix.saving.plan import unbuilt

    if names := _tensors(inventory.twin, inventory.weights, base):
        try:
            whole = bases.with_weights(as_given)
            return unbuilt.carried_over(inventory, whole, unbuilt.stored_in(whole))
        except SaveError as error:  # the model loads without them
            logger.warning(f"only the base has {some(names)}, and they could not be added: {error}")
    return inventory


def describe(folder: Path, base: Path, as_given: str, report: Report) -> None:
    """Adds them to the report on a folder that loads."""
    entries = folders.model_entries(folder)
    if not entries or not (folder / CONFIG).is_file() or folders.present(folder, folders.ADAPTER_ENTRIES):
        return
    with contextlib.suppress(side_files.TooManyFilesError):
        own = side_files.listing(folder)
        report.only_in_base += sorted(needed.among(side_files.completed(own, [base], CONFIG)) - own.keys())
    if not folders.model_entries(base):
        report.notes.append("The base's weights are not on this machine, so only its other files were compared.")
    elif report.has(_PURPOSE, "torch", "transformers"):
        report.only_in_base += _tensors_of(entries[0], base)
    if report.only_in_base:
        report.remedy = f"Only the base has {some(report.only_in_base, 8)}. A server may need them. To add them:"
        source, target = entries[0], folder.with_name(f"{folder.name}-recovered")
        report.command = shlex.join(["hfsavefix", "recover", str(source), str(target), "--base", as_given])


def _tensors_of(entry: Path, base: Path) -> list[str]:
    from hfsavefix.offline.quiet import quiet
    from hfsavefix.saving.plan import architecture

    with contextlib.suppress(SaveError, architecture.NotBuiltError), quiet():  # the report says so already
        model = architecture.build(folders.read_json(entry.with_name(CONFIG)))
        return _tensors(model, folders.read_weights(entry), base)
    return []
