"""`hfsavefix.save()`: the save of a Trainer or a model, with nothing patched."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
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
from hfsavefix.saving.calls import direct, neuron, pushing, save_model, save_pretrained
from hfsavefix.saving.job import Exporter, Place, SaveJob


def save_trainer(
    trainer: Trainer, path: Folder | None, options: Options, processor: object, all_ranks_enter_save: bool
) -> None:
    if trainers.on_sagemaker():
        raise SaveError("hfsavefix does not handle SageMaker model parallelism. Use trainer.save_model().")
    is_neuron = trainers.is_neuron(trainer)
    if is_neuron and neuron.writes_shards(trainer):
        raise SaveError("Neuron's shards need hfsavefix.apply() and trainer.save_model().")

    class Staging(Trainer):
        """Comes just before Trainer among the copy's bases, so that an override's `super()._save` is staged."""

        def _save(self, output_dir: Folder | None = None, state_dict: Mapping | None = None) -> None:
            direct.save(Trainer._save, self, output_dir, state_dict, all_ranks_enter_save)

    def upstream(clone: Trainer, folder: Any) -> None:
        inspect.unwrap(Trainer.save_model)(clone, folder, True)  # past our own wrapper, if apply() was called

    kind = type(trainer)
    if not is_neuron and not overrides.are_trainers(kind, "_save") and kind is not Trainer:
        kind = type(kind)(kind.__name__, (kind, Staging), {"__module__": kind.__module__})  # type: ignore[misc]
    replacements = {} if processor is None else {side_files.processor_attribute(trainer): processor}
    with copy_of(trainer, kind, **replacements) as clone:
        call = save_model.Call(clone, options, upstream, all_ranks_enter_save)
        neuron.export(call, trainers.target(clone, path)) if is_neuron else save_model.save(call, path)
        if clone.args.push_to_hub and clone.is_world_process_zero() and not is_neuron:
            pushing.remove_stale(clone)


class _ModelExporter(Exporter):
    """The model's `save_pretrained`, or its state dict if it has none."""

    def __init__(self, model: nn.Module, folder: Folder, processor: Any, may_write: bool, is_plain: bool) -> None:
        self._model, self._folder, self._processor, self.may_write = wrappers.bare(model), folder, processor, may_write
        self.saves_plain_models = is_plain and hasattr(self._model, "save_pretrained")
        self.is_override = not overrides.saves_as_stock(self._model)

    def write(self, place: Place, twin: Any, state: Tensors | None) -> None:
        with side_files.writing(self, place, self._folder) as folder:
            if hasattr(twin, "save_pretrained"):
                side_files.write_model(twin, place, lambda: twin.save_pretrained(folder, **side_files.given(state)))
            else:
                tensors = {name: tensor.contiguous() for name, tensor in (state or twin.state_dict()).items()}
                safetensors.torch.save_file(tensors, Path(folder, SINGLE_FILE), {"format": "pt"})
            self._save_processor(place, folder)

    def save_live(self, place: Place) -> None:
        if self.may_write or not self.saves_plain_models:  # a model that only upstream can gather takes every rank
            side_files.stage_the_model_card(self._model, place)
            with side_files.writing(self, place, self._folder) as folder:
                with bugs.theirs():
                    self._model.save_pretrained(folder)  # type: ignore[operator]
                self._save_processor(place, folder)

    def _save_processor(self, place: Place, folder: Folder) -> None:
        if self._processor is not None and self.may_write:
            side_files.write_processor(self._processor, place, folder)


def save_model_alone(model: nn.Module, path: Folder, options: Options, processor: object) -> None:
    claim = claiming.claim(model)
    session = save_pretrained.session_of(claim, options)
    exporter = _ModelExporter(model, path, processor, may_write=session.rank == 0, is_plain=claim.is_plain)
    engine.save(SaveJob(model, Path(path).absolute(), options, exporter, claim), session)
