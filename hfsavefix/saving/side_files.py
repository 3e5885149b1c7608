"""Runs upstream's writer so that a config, a tokenizer or the training arguments can never cost the weights.

A failed write is another matter: it fails the save, which leaves the old model as it is.
"""

from __future__ import annotations

import contextlib
import copy
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase, Trainer

from hfsavefix import context
from hfsavefix.context import Context, Folder, Kind
from hfsavefix.errors import describe, some
from hfsavefix.formats import side_names
from hfsavefix.formats.folder import CONFIG
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.model.stand_ins import configs
from hfsavefix.model.stand_ins import twin as twins
from hfsavefix.model.stand_ins.trainer import copy_of
from hfsavefix.model.tensors import Tensors
from hfsavefix.saving.request import Destination, SaveRequest
from hfsavefix.storage import aside, disk
from hfsavefix.storage.staging import Stage

_MODEL_CARD = "README.md"


@dataclass
class Obstacle:
    """Describes a side file that cannot be written, and the replacements that let the rest be saved."""

    problem: str
    consequence: str
    for_trainer: dict[str, object] = field(default_factory=dict)
    for_twin: dict[str, object] = field(default_factory=dict)
    missing_files: tuple[str, ...] = ()  # patterns for the files that are not written, if the model needs them


@contextlib.contextmanager
def writing(
    request: SaveRequest, destination: Destination, trainer: Trainer | None = None, **more: Any
) -> Iterator[Any]:
    """Tells the wrappers whose call this is. Yields the stage's path, or else the folder as its caller spelled it."""
    kind = Kind.OVERRIDE if request.is_override else Kind.DELEGATED
    written = list if isinstance(destination, Stage) else lambda: [*request.spared, *destination.changed()]
    with context.entered(
        Context(kind, trainer, destination.path, written=written, left_out=destination.left_out, **more)
    ):
        yield os.fspath(destination.path) if isinstance(destination, Stage) else request.folder_as_spelled


def as_argument(state: Tensors | None) -> dict[str, Tensors]:
    """Returns the keyword argument that passes these tensors to `save_pretrained`, if there are any."""
    return {} if state is None else {"state_dict": dict(state)}  # transformers 5 empties the dict


def write(
    trainer: Trainer, twin: nn.Module | None, destination: Destination, save: Callable[[Trainer], object]
) -> None:
    """Calls `save` on a copy of the Trainer. If a side file makes it fail, sets that one aside and tries again."""

    def attempt(found: list[Obstacle]) -> None:
        replacements = {name: value for obstacle in found for name, value in obstacle.for_trainer.items()}
        with copy_of(trainer, model=twin, **replacements) as clone:
            save(clone)

    _write(attempt, lambda: obstacles(trainer, twin, destination.path), twin, destination)


def write_model(twin: nn.Module, destination: Destination, save: Callable[[], object]) -> None:
    """Calls `save`. If a config makes it fail, gives the twin a lenient one and tries again."""
    _write(lambda _: save(), lambda: _config_obstacles(twin, destination.path), twin, destination)


def write_processor(processor: Any, destination: Destination, folder: Folder) -> None:
    """Saves a tokenizer or processor. It is tried in a scratch folder first, since half of it is worse than none."""
    if obstacle := _processor_obstacle(processor, destination.path):
        _note(obstacle, destination)
    else:
        processor.save_pretrained(folder)


def _write(
    attempt: Callable[[list[Obstacle]], object],
    look: Callable[[], list[Obstacle]],
    twin: Any,
    destination: Destination,
) -> None:
    try:
        stage_the_model_card(twin, destination)
        attempt([])
        return
    except Exception as error:
        found = [] if disk.has_failed(error, destination.folder) else look()
        if not found or (not twins.is_twin(twin) and any(obstacle.for_twin for obstacle in found)):
            raise
    destination.clear()
    for obstacle in found:
        _note(obstacle, destination)
        vars(twin).update(obstacle.for_twin)
    stage_the_model_card(twin, destination)
    attempt(found)


def _note(obstacle: Obstacle, destination: Destination) -> None:
    logger.warning(f"{destination.folder}: {obstacle.problem}. {obstacle.consequence}; the weights are not affected.")
    if not obstacle.missing_files:
        return
    message = f"The weights ARE saved in {destination.folder}, but {obstacle.problem}."
    if side_names.found_in(destination.folder, obstacle.missing_files):
        if isinstance(destination, Stage):
            destination.outdated.extend(obstacle.missing_files)
            message += f" The one that was there has moved to {aside.NAME}*."
        else:
            message += " The one that is there may be an earlier model's."
    destination.left_out.append(f"{message} Fix that, and call its save_pretrained() on that folder.")


def stage_the_model_card(twin: nn.Module, destination: Destination) -> None:
    """Copies the model card into the stage, since PEFT edits the card that it finds."""
    if isinstance(destination, Stage) and wrappers.is_a(wrappers.bare(twin), "peft", "PeftModel"):
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(destination.folder / _MODEL_CARD, destination.path / _MODEL_CARD)


def _config_obstacles(twin: nn.Module | None, scratch: Path | None) -> list[Obstacle]:
    found = []
    for attribute, file_name in () if wrappers.is_a(twin, "peft", "PeftModel") else configs.FILES.items():
        config = vars(twin).get(attribute)
        if problem := _cannot_save(copy.copy(config), scratch):
            dropped = [] if file_name == CONFIG else configs.unloadable(config)
            without = f"without {some(dropped, 16)}, which would stop the model from loading"
            consequence = f"It is written {without if dropped else 'as it is'}"
            lenient = {attribute: configs.lenient(config, file_name)}
            found.append(Obstacle(f"{file_name} is refused ({problem})", consequence, for_twin=lenient))
    return found


def obstacles(trainer: Trainer, twin: nn.Module | None, scratch: Path | None) -> list[Obstacle]:
    found = _config_obstacles(twin, scratch)
    name = processor_attribute(trainer)
    processor = vars(trainer).get(name)
    if processor is None and name == "processing_class":
        processor = getattr(trainer.data_collator, "tokenizer", None)
    if obstacle := _processor_obstacle(processor, scratch):
        obstacle.for_trainer = {name: None, "data_collator": None}
        found.append(obstacle)

    if not _pickles(trainer.args):
        unpicklable = [name for name, value in vars(trainer.args).items() if not _pickles(value)]
        args = copy.copy(trainer.args)
        vars(args).update(dict.fromkeys(unpicklable))
        if not _pickles(args):  # the class itself, defined inside a function
            args.__class__ = next(cls for cls in type(args).__mro__ if _pickles(cls))
        problem = f"the training arguments cannot be pickled ({some(unpicklable) or type(trainer.args).__qualname__})"
        found.append(Obstacle(problem, "training_args.bin is written without that", {"args": args}))
    return found


def _processor_obstacle(processor: object, scratch: Path | None) -> Obstacle | None:
    problem = _cannot_save(processor, scratch)
    if problem is None:
        return None
    files: tuple[str, ...]
    if isinstance(processor, PreTrainedTokenizerBase) or hasattr(processor, "get_vocab"):
        what, files = "tokenizer", side_names.TOKENIZER
    else:
        its_tokenizer = side_names.TOKENIZER if hasattr(processor, "tokenizer") else ()
        what, files = "processor", (*side_names.PROCESSOR, *its_tokenizer)
    consequence = "It is left out, and any save but a checkpoint then raises"
    return Obstacle(f"the {what} cannot be saved ({problem})", consequence, missing_files=files)


def processor_attribute(trainer: Trainer) -> str:
    return "processing_class" if "processing_class" in vars(trainer) else "tokenizer"


def _cannot_save(part: object, scratch: Path | None) -> str | None:
    """Returns why a trial save in `scratch` fails. Without that folder, the script's own code is not run."""
    if not hasattr(part, "save_pretrained"):
        return None
    if scratch is None and not str(getattr(part.save_pretrained, "__module__", "")).startswith("transformers."):
        return None
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        try:
            part.save_pretrained(folder)
        except Exception as error:
            if disk.has_failed(error, Path(folder)):
                raise
            return " ".join(describe(error).split())[:400]
    return None


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True
