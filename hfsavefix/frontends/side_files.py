"""Runs upstream's writer so that a config, a tokenizer or the training arguments can never cost the weights."""

from __future__ import annotations

import contextlib
import copy
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn
from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.errors import describe, some
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.stand_ins import configs
from hfsavefix.plan import planning
from hfsavefix.storage import disk
from hfsavefix.storage.staging import Stage


@dataclass
class Obstacle:
    problem: str
    consequence: str
    for_trainer: dict[str, object] = field(default_factory=dict)
    for_twin: dict[str, object] = field(default_factory=dict)


def write(trainer: Trainer, twin: nn.Module | None, stage: Stage, save: Callable[[Trainer], object]) -> None:
    """Call `save` on a copy of the Trainer. If a side file makes it fail, set that one aside, warn, and try again."""
    # PEFT updates a model card that it finds, and an override may append to a log.
    reads_folder = wrappers.has_adapter(twin) or not (
        trainers.has_stock_writer(trainer) and planning.saves_as_stock(twin)
    )

    def attempt(**replacements: object) -> None:
        found = stage.showing_old_files() if reads_folder else contextlib.nullcontext()
        with found, trainers.copy_of(trainer, model=twin, **replacements) as clone, trainers.writing(stage, clone):
            save(clone)

    try:
        return attempt()
    except Exception as error:
        found = [] if disk.is_full(error) else obstacles(trainer, twin, stage.path)
        if not found or (twin is trainer.model and any(obstacle.for_twin for obstacle in found)):
            raise
    _set_aside(found, twin, stage)
    return attempt(**{name: value for obstacle in found for name, value in obstacle.for_trainer.items()})


def write_model(twin: nn.Module, stage: Stage, save: Callable[[], object]) -> None:
    """The same, without a Trainer."""
    try:
        with stage.showing_old_files() if wrappers.has_adapter(twin) else contextlib.nullcontext():
            save()
    except Exception as error:
        found = [] if disk.is_full(error) else _config_obstacles(twin, stage.path)
        if not found:
            raise
        _set_aside(found, twin, stage)
        save()


def _set_aside(found: list[Obstacle], twin: nn.Module | None, stage: Stage) -> None:
    stage.clear()
    for obstacle in found:
        logger.warning(f"{stage.folder}: {obstacle.problem}. {obstacle.consequence}; the weights are not affected.")
        vars(twin).update(obstacle.for_twin)


def _config_obstacles(twin: nn.Module | None, scratch: Path | None) -> list[Obstacle]:
    found = []
    for attribute, file_name in () if wrappers.is_a(twin, "peft", "PeftModel") else configs.FILES.items():
        config = vars(twin).get(attribute)
        if problem := _cannot_save(copy.copy(config), scratch):
            consequence = "It is written as it is, unless that would stop the model from loading"
            lenient = {attribute: configs.lenient(config, file_name)}
            found.append(Obstacle(f"{file_name} is refused ({problem})", consequence, for_twin=lenient))
    return found


def obstacles(trainer: Trainer, twin: nn.Module | None, scratch: Path | None) -> list[Obstacle]:
    found = _config_obstacles(twin, scratch)
    name = processor_attribute(trainer)
    processor = vars(trainer).get(name)
    if processor is None and name == "processing_class":
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if problem := _cannot_save(processor, scratch):
        without: dict[str, object] = {name: None, "data_collator": None}
        found.append(Obstacle(f"the tokenizer cannot be saved ({problem})", "It is left out", without))

    if not _pickles(trainer.args):
        unpicklable = [name for name, value in vars(trainer.args).items() if not _pickles(value)]
        args = copy.copy(trainer.args)
        vars(args).update(dict.fromkeys(unpicklable))
        if not _pickles(args):  # the class itself, defined inside a function
            args.__class__ = next(cls for cls in type(args).__mro__ if _pickles(cls))
        problem = f"the training arguments cannot be pickled ({some(unpicklable) or type(trainer.args).__qualname__})"
        found.append(Obstacle(problem, "training_args.bin is written without that", {"args": args}))
    return found


def processor_attribute(trainer: Trainer) -> str:
    return "processing_class" if "processing_class" in vars(trainer) else "tokenizer"


def _cannot_save(part: object, scratch: Path | None) -> str | None:
    if not hasattr(part, "save_pretrained"):
        return None
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        try:
            part.save_pretrained(folder)
        except Exception as error:
            return " ".join(describe(error).split())[:400]
    return None


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True
