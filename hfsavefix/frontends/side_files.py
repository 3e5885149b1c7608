"""Runs upstream's writer so that a config, a tokenizer or the training arguments can never cost the weights."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import pickle
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hfsavefix.errors import describe, some
from hfsavefix.frontends.swapping import swapped
from hfsavefix.log import logger
from hfsavefix.model import wrappers
from hfsavefix.plan import configs, layout
from hfsavefix.storage import disk
from hfsavefix.storage.staging import Stage

_on_our_behalf = contextvars.ContextVar("on_our_behalf", default=False)


@contextlib.contextmanager
def calling_upstream() -> Iterator[None]:
    """Tells the shim that a `_save` or `save_model` call is part of a save that it already handles."""
    token = _on_our_behalf.set(True)
    try:
        yield
    finally:
        _on_our_behalf.reset(token)


def is_calling_upstream() -> bool:
    return _on_our_behalf.get()


@dataclass
class Obstacle:
    problem: str
    consequence: str
    owner: Any
    replacements: dict[str, Any]


def write(trainer: Any, stage: Stage, save: Callable[[], object]) -> None:
    """Call `save`. If a side file makes it fail, set that one aside, warn, and call it again."""
    model = wrappers.bare(trainer.model)
    with calling_upstream(), contextlib.ExitStack() as stack:
        for module in model.modules():
            if hasattr(type(module), "should_save_on_this_rank"):  # v5 writes on global rank 0 alone
                stack.enter_context(swapped(module, should_save_on_this_rank=lambda *_: True))
        try:
            save()
            return
        except Exception as error:
            found = [] if disk.is_full(error) else obstacles(trainer, stage.path)
            if not found:
                raise
        stage.clear()
        for obstacle in found:
            logger.warning(
                f"{stage.folder}: {obstacle.problem}. {obstacle.consequence}; the weights are not affected."
            )
            stack.enter_context(swapped(obstacle.owner, **obstacle.replacements))
        save()


def obstacles(trainer: Any, scratch: Path | None) -> list[Obstacle]:
    found = []
    model = wrappers.bare(trainer.model)
    if not wrappers.is_a(model, "peft", "PeftModel"):
        for attribute, file_name in configs.FILES.items():
            config = vars(model).get(attribute)
            problem = _cannot_save(copy.copy(config), scratch)
            if problem:
                replacement = {attribute: configs.lenient(config, file_name)}
                consequence = "It is written as it is, unless that would stop the model from loading"
                found.append(Obstacle(f"{file_name} is refused ({problem})", consequence, model, replacement))

    name = "processing_class" if "processing_class" in vars(trainer) else "tokenizer"
    processor = vars(trainer).get(name)
    if processor is None and name == "processing_class":
        processor = getattr(trainer.data_collator, "tokenizer", None)
    problem = _cannot_save(processor, scratch)
    if problem:
        without = {name: None, "data_collator": None}
        found.append(Obstacle(f"the tokenizer cannot be saved ({problem})", "It is left out", trainer, without))

    if not _pickles(trainer.args):
        unpicklable = [name for name, value in vars(trainer.args).items() if not _pickles(value)]
        args = copy.copy(trainer.args)
        vars(args).update(dict.fromkeys(unpicklable))
        if not _pickles(args):  # the class itself, defined inside a function
            args.__class__ = next(cls for cls in type(args).__mro__ if _pickles(cls))
        problem = f"the training arguments cannot be pickled ({some(unpicklable) or type(trainer.args).__qualname__})"
        found.append(Obstacle(problem, "training_args.bin is written without that", trainer, {"args": args}))
    return found


def _cannot_save(part: Any, scratch: Path | None) -> str | None:
    if not hasattr(part, "save_pretrained"):
        return None
    with tempfile.TemporaryDirectory(dir=scratch) as folder, layout.quiet():
        try:
            part.save_pretrained(folder)
        except Exception as error:
            return " ".join(describe(error).split())[:400]
    return None


def _pickles(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True
