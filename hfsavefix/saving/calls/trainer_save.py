"""A call of `Trainer._save` by a script, as in FastChat, or by an override. One rank makes it, so none gathers."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from torch import nn
from transformers import Trainer

from hfsavefix import bugs, context, trainers
from hfsavefix.backends import claiming, state_dicts
from hfsavefix.backends.claiming import Claim
from hfsavefix.context import Context, Folder, Kind
from hfsavefix.errors import SaveError
from hfsavefix.log import logger
from hfsavefix.model import inventory as inventories
from hfsavefix.model import overrides, wrappers
from hfsavefix.model.inventory import Inventory
from hfsavefix.model.tensors import Tensors
from hfsavefix.options import Options
from hfsavefix.saving import engine, side_files
from hfsavefix.saving.request import Destination, Given, SaveRequest, WriterKind, into_a_path
from hfsavefix.storage import manifest


def save(
    upstream: Callable,
    trainer: Trainer,
    output_dir: Folder | None,
    state: Mapping | None,
    all_ranks_enter_save: bool,
    saved_at_end: Path | None = None,
) -> None:
    """Serves the call. `saved_at_end` is where `save_at_end` has put this step's model, if it has."""
    now, folder = context.current(), trainers.target(trainer, output_dir)
    # A subclass's copy of upstream's `save_model` passes an empty dict at every ZeRO-3 checkpoint.
    is_zero_checkpoint = now.kind in (Kind.TRAINING, Kind.CHECKPOINT) and state is not None and len(state) == 0
    writes_nothing = all_ranks_enter_save and not trainer.args.should_save
    if now.delegates(folder) or is_zero_checkpoint or writes_nothing:
        return upstream(trainer, output_dir, state)
    model, path = trainers.model_of(trainer), Path(folder).absolute()
    claim = claiming.claim(model)
    if now.kind is Kind.OVERRIDE and claim.is_plain and state is not None and len(state) == 0:
        with context.entered(Context(Kind.DELEGATED, trainer, path)):  # the override wants the side files alone
            return upstream(trainer, output_dir, state)
    if claim.unclaimed or (claim.is_split and trainers.is_sharded_by_transformers(trainer.model)):
        return upstream(trainer, output_dir, state)  # every rank goes on to `save_pretrained`, where they meet

    inventory = inventories.without_twin(wrappers.bare(model)) if claim.is_plain else claim.inventory(model)
    # From 5.23 the ranks that do not write have returned by now.
    may_gather = not all_ranks_enter_save or trainer.args.world_size == 1 or trainer.args.save_on_each_node
    instead = state_dicts.not_weights(inventory, state, may_gather)
    if not instead:
        return engine.save(_request_for(upstream, trainer, folder, state, claim, inventory))
    if saved_at_end is None:
        raise SaveError(
            f"Could not save to {path}: _save() was given {instead}. The folder is untouched. "
            "Call trainer.save_model() on every rank in its place, or leave the script as it is and use "
            "hfsavefix.apply(save_at_end=True)."
        )
    logger.warning(f"_save() was given {instead}; {path} holds the model as it was when train() ended instead")
    if saved_at_end.resolve() != path.resolve():
        copy = into_a_path(lambda target, *_: _copy_model(saved_at_end, target))
        engine.save(SaveRequest(Inventory(), path, Options(), copy, step=trainer.state.global_step))
    return None


def _request_for(
    upstream: Callable, trainer: Trainer, folder: Folder, state: Mapping | None, claim: Claim, inventory: Inventory
) -> SaveRequest:
    now, model = context.current(), trainers.model_of(trainer)
    is_override = not overrides.saves_as_stock(wrappers.bare(model))
    source: nn.Module | Inventory = model
    given: Given | None = Given(state)
    if state is None and not claim.is_split:  # the engine reads them now, and copies ZeRO-2's views
        now.require_current()
        given = None
    elif not claim.is_plain:  # the backend takes no part
        if is_override and claim.is_split and state:  # the override may look at the model, too
            shapes = inventory.shapes
            whole = {name: value for name, value in state.items() if name in shapes and value.shape == shapes[name]}
            inventory = dataclasses.replace(inventory, live=inventory.filled(whole))
        source, claim = inventory, Claim(model)
    return SaveRequest(
        source,
        Path(folder).absolute(),
        Options(),
        partial(_write, upstream, trainer),
        claim=claim,
        given=given,
        step=trainer.state.global_step,
        optimizer=trainers.optimizer_of(trainer),
        writer=WriterKind.OVERRIDE if is_override else WriterKind.STOCK,
        write_live=partial(_write_live, upstream, trainer, state),
        saves_plain_models=not wrappers.has_wrappers(trainer.model),  # type: ignore[arg-type]
        folder_as_spelled=folder,
        spared=now.written(),
    )


def _write(
    upstream: Callable,
    trainer: Trainer,
    request: SaveRequest,
    destination: Destination,
    twin: nn.Module | None,
    state: Tensors | None,
) -> None:
    """Calls upstream's `_save`, with the caller's tensors if there are any."""

    def save(saver: Trainer) -> None:
        with side_files.writing(request, destination, saver) as folder:
            upstream(saver, folder, None if tensors is None else dict(tensors))

    tensors = state if request.given is None else request.given.state
    tensors = tensors and (state_dicts.safe_to_write(trainers.model_of(trainer), tensors) or tensors)
    # Only the live FSDP1 model can gather its state dict.
    gathers = tensors is None and wrappers.is_inside(trainer.model, "FullyShardedDataParallel")
    side_files.write(trainer, trainer.model if gathers else twin, destination, save)


def _write_live(
    upstream: Callable, trainer: Trainer, state: Mapping | None, request: SaveRequest, destination: Destination
) -> None:
    model = trainers.model_of(trainer)
    state = None if state is None else state_dicts.for_one_attempt(model, state)
    side_files.stage_the_model_card(model, destination)
    with side_files.writing(request, destination, trainer) as folder, bugs.theirs():
        upstream(trainer, folder, state)


def _copy_model(source: Path, target: Path) -> None:
    for path in manifest.read(source):
        (target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / path.relative_to(source))
