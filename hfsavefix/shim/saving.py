"""The wrappers of `Trainer.save_model`, `_save` and `train`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hfsavefix.frontends import backend, direct, neuron, pipeline, preflight, routes, saving, side_files
from hfsavefix.frontends.backend import Backend
from hfsavefix.model import wrappers
from hfsavefix.shim import pins, registry

_FIX_OF = {Backend.FSDP: "fsdp-sharded", Backend.ZERO3: "zero3-gather", Backend.XLA: "xla-fsdp"}
_in_train: list[Any] = []
_saved_at_end: weakref.WeakKeyDictionary[Any, Path] = weakref.WeakKeyDictionary()


def _verdict(trainer: Any) -> str | None:
    """What is known of upstream's save for this Trainer; None if it is to be left alone."""
    if side_files.is_calling_upstream() or neuron.is_neuron(trainer):  # Neuron's trainers have their own wrapper
        return None
    kind = backend.of(trainer)
    if kind is Backend.UNSUPPORTED:
        return None
    fix = _FIX_OF.get(kind) or ("ddp-unwrap" if wrappers.has_wrappers(trainer.model) else "safe-write")
    verdict = registry.verdict(fix)
    return None if verdict == pins.FIXED and not registry.is_on("safe-write") else verdict


def save_model(
    wrapped: Callable, trainer: Any, output_dir: Any = None, _internal_call: bool = False, **newer: Any
) -> None:
    verdict = _verdict(trainer)
    if verdict is None:
        with side_files.calling_upstream():
            return wrapped(output_dir, _internal_call, **newer)

    def upstream(folder: str) -> None:
        wrapped(folder, True, **newer)

    first = None if verdict == pins.FAULTY else upstream
    options = registry.options
    is_second_trainer = _in_train and trainer not in _in_train
    if is_second_trainer and saving.save_borrowed(trainer, output_dir, options):
        return None
    if not _internal_call:
        return saving.save(trainer, output_dir, options, first)
    if output_dir is None:  # push_to_hub
        return pipeline.export(trainer, pipeline.target(trainer, None), options, first)
    return saving.checkpoint(trainer, output_dir, options, upstream, upstream_first=first is not None)


def direct_save(wrapped: Callable, trainer: Any, output_dir: Any = None, state_dict: Any = None, **newer: Any) -> None:
    # A subclass's copy of upstream's save_model passes an empty dict at every ZeRO-3 checkpoint.
    is_zero_checkpoint = trainer in _in_train and state_dict is not None and len(state_dict) == 0
    writes_nothing = not trainer.args.should_save and routes.all_ranks_enter_save()
    if _verdict(trainer) is None or is_zero_checkpoint or writes_nothing:
        return wrapped(output_dir, state_dict, **newer)
    folder = pipeline.target(trainer, output_dir)
    return direct.save(
        trainer, folder, state_dict, lambda stage: wrapped(stage, state_dict, **newer), _saved_at_end.get(trainer)
    )


def train(wrapped: Callable, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _saved_at_end.pop(trainer, None)
    _in_train.append(trainer)
    try:
        with preflight.checks(trainer, registry.options, enabled=registry.is_on("safe-write")):
            result = wrapped(*args, **kwargs)
    finally:
        _in_train.remove(trainer)
    if registry.options.save_at_end:
        trainer.save_model(_internal_call=True)  # a full save, without a push
        _saved_at_end[trainer] = Path(trainer.args.output_dir).absolute()
    return result
