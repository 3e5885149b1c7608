"""Whether the files that another writer has left are the whole model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from torch import nn

from hfsavefix.errors import SaveError, some
from hfsavefix.formats import folder as folders
from hfsavefix.formats.tensors import Spec
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Mark
from hfsavefix.saving.plan import architecture, layout, planning, ties, unfrozen
from hfsavefix.storage.verify import Written


def is_partial(inventory: Inventory, written: Written) -> bool:
    """Fewer elements than the model's parameters, as when an override writes only a head."""
    ignored = getattr(inventory.twin, "_keys_to_ignore_on_save", None) or ()
    keeps_frozen = not wrappers.has_adapter(inventory.twin)
    needed = {
        id(tensor): tensor.numel()
        for name, tensor in inventory.stand_ins.items()
        if isinstance(tensor, nn.Parameter) and name not in ignored and (keeps_frozen or tensor.requires_grad)
    }
    return _elements(written) < max(sum(needed.values()), 1)


def holds_the_plain_model(inventory: Inventory, written: Written) -> bool:
    """After upstream has saved an unsharded model. Renames and conversions keep the number of elements."""
    if wrappers.has_adapter(inventory.twin):
        return True
    tied_names = ties.not_remade(inventory.twin, inventory.weights)
    return not is_partial(inventory, written) and written.specs.keys() >= set(tied_names)


def holds_the_model(inventory: Inventory, written: Written, folder: Path, is_plain: bool) -> bool:
    """After upstream has saved a model that we could save too."""
    found = written.specs
    if is_plain and inventory.state and planning.can_stream(inventory):
        specs = {name: weight.spec for name, weight in inventory.weights.items()}
        steps = layout.of(inventory.twin, {n: inventory.weights[n] for n in inventory.state}, specs, folder)
        return all(name in found and found[name].shape == spec.shape for name, spec in layout.specs_of(steps).items())
    if wrappers.has_adapter(inventory.twin) and any(weight.is_split for weight in inventory.weights.values()):
        return False  # nothing shows whether frozen embeddings were left out, and exporting an adapter is cheap
    if unfrozen.names(inventory.twin):
        return False
    return bool(found) and not any(part in wrappers.PATH_PARTS for name in found for part in name.split("."))


def of_unclaimed(inventory: Inventory, written: Written, folder: Path, mark: Mark, dtype: str | None) -> None:
    """Raise unless upstream's save of a model that we cannot put together is plainly the whole of it."""
    assert inventory.twin is not None
    held = sum(parameter.numel() for parameter in inventory.twin.parameters())
    is_adapter = wrappers.has_adapter(inventory.twin)
    try:
        if not written.specs:
            raise SaveError("it wrote no weights")
        if mark.hides_parts and not is_adapter and _elements(written) <= held:
            raise SaveError("it wrote only what one rank holds")
        trained = unfrozen.names(inventory.twin)
        if dropped := [name for name in trained if not any(each.endswith(name) for each in written.specs)]:
            raise SaveError(f"it left out {some(dropped)}, which training changes. List them in modules_to_save")
        if not is_adapter:
            require_architecture(folder / folders.CONFIG, written.specs)
    except architecture.NotBuiltError as reason:
        logger.warning(f"transformers has saved this model ({mark.way}), unchecked because {reason}")
    except SaveError as error:
        raise SaveError(f"hfsavefix does not handle {mark.way}, and left it to transformers, but {error}") from error
    if dtype:
        logger.warning(f"dtype={dtype!r} is ignored, because hfsavefix does not handle {mark.way}")


def require_architecture(config: Path, specs: Mapping[str, Spec]) -> None:
    if not config.is_file():
        raise architecture.NotBuiltError("it has no config.json")
    found = architecture.compare(architecture.build(folders.read_json(config)), specs)
    if found.missing or found.wrong_shape:
        raise SaveError(f"the result does not match config.json at {some([*found.missing, *found.wrong_shape])}")


def _elements(written: Written) -> int:
    return sum(spec.numel for spec in written.specs.values())
