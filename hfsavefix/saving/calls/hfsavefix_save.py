"""`hfsavefix.save()`: the save of a Trainer or a model, with nothing patched."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn
from transformers import Trainer

from hfsavefix import bugs, trainers
from hfsavefix.backends import claiming
from hfsavefix.context import Folder
from hfsavefix.errors import SaveError
from hfsavefix.formats.folder import SINGLE_FILE
from hfsavefix.model import overrides, wrappers
from hfsavefix.model.stand_ins.trainer import copy_of
from hfsavefix.model.tensors import Tensors
from hfsavefix.options import Options
from hfsavefix.saving import engine, side_files
from hfsavefix.saving.calls import pushing, save_model, save_pretrained, trainer_save
from hfsavefix.saving.request import Destination, SaveRequest, WriterKind


def save_trainer(
    trainer: Trainer, path: Folder | None, options: Options, processor: object, all_ranks_enter_save: bool
) -> None:
    if trainers.on_sagemaker():
        raise SaveError("hfsavefix does not handle SageMaker model parallelism. Use trainer.save_model().")
    is_neuron = trainers.is_neuron(trainer)
    if is_neuron:
        from hfsavefix.saving.calls import neuron

        if neuron.writes_shards(trainer):
            raise SaveError("Neuron's shards need hfsavefix.apply() and trainer.save_model().")

    class Staging(Trainer):
        """Comes just before Trainer among the copy's bases, so that an override's `super()._save` is staged."""

        def _save(self, output_dir: Folder | None = None, state_dict: Mapping | None = None) -> None:
            trainer_save.save(Trainer._save, self, output_dir, state_dict, all_ranks_enter_save)

    def unwrapped(clone: Trainer, folder: Any) -> None:
        inspect.unwrap(Trainer.save_model)(clone, folder, True)  # past our own wrapper, if apply() was called

    kind = type(trainer)
    if not is_neuron and not overrides.are_stock_methods(kind, "_save") and kind is not Trainer:
        kind = type(kind)(kind.__name__, (kind, Staging), {"__module__": kind.__module__})  # type: ignore[misc]
    replacements = {} if processor is None else {side_files.processor_attribute(trainer): processor}
    with copy_of(trainer, kind, **replacements) as clone:
        upstream = save_model.Upstream(unwrapped, all_ranks_enter_save)
        if is_neuron:
            neuron.export(upstream, clone, trainers.target(clone, path), options)
        else:
            save_model.save(upstream, clone, path, options)
            if clone.args.push_to_hub and clone.is_world_process_zero():
                pushing.remove_stale(clone)


def save_model_alone(model: nn.Module, path: Folder, options: Options, processor: object) -> None:
    claim, bare = claiming.claim(model), wrappers.bare(model)
    session = save_pretrained.session_of(claim, options)
    request = SaveRequest(
        model,
        Path(path).absolute(),
        options,
        partial(_write, processor),
        claim=claim,
        writer=WriterKind.STREAMABLE if overrides.saves_as_stock(bare) else WriterKind.OVERRIDE,
        write_live=partial(_write_live, bare, processor),
        saves_plain_models=claim.is_plain and hasattr(bare, "save_pretrained"),
        folder_as_spelled=path,
        session=session,
        may_write=session.rank == 0,
    )
    engine.save(request)


def _write(
    processor: object, request: SaveRequest, destination: Destination, twin: Any, state: Tensors | None
) -> None:
    """Calls the twin's `save_pretrained`, or writes its state dict if it has none."""
    with side_files.writing(request, destination) as folder:
        if hasattr(twin, "save_pretrained"):
            side_files.write_model(
                twin, destination, lambda: twin.save_pretrained(folder, **side_files.as_argument(state))
            )
        else:
            tensors = {name: tensor.contiguous() for name, tensor in (state or twin.state_dict()).items()}
            safetensors.torch.save_file(tensors, Path(folder, SINGLE_FILE), {"format": "pt"})
        if processor is not None and request.may_write:
            side_files.write_processor(processor, destination, folder)


def _write_live(model: Any, processor: object, request: SaveRequest, destination: Destination) -> None:
    if request.may_write or not request.saves_plain_models:  # a model that only upstream can gather takes every rank
        side_files.stage_the_model_card(model, destination)
        with side_files.writing(request, destination) as folder:
            with bugs.theirs():
                model.save_pretrained(folder)
            if processor is not None and request.may_write:
                side_files.write_processor(processor, destination, folder)
