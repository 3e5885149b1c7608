"""The wrappers of `Trainer.save_model`, `_save` and `train`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

from transformers import Trainer

from hfsavefix import trainers
from hfsavefix.formats.fingerprints import FIXED
from hfsavefix.frontends import checkpoints, direct, preflight, second_trainer
from hfsavefix.frontends import save_model as full_save
from hfsavefix.model import wrappers
from hfsavefix.ranks import agreement
from hfsavefix.shim import registry
from hfsavefix.trainers import Folder

_training: weakref.WeakValueDictionary[int, Trainer] = weakref.WeakValueDictionary()
_saved_at_end: weakref.WeakKeyDictionary[Trainer, Path] = weakref.WeakKeyDictionary()


def _verdict(trainer: Trainer) -> str | None:
    """What is known of upstream's save for this Trainer; None if it is to be left alone."""
    if trainers.is_copy(trainer) or trainers.is_neuron(trainer) or trainers.on_sagemaker():
        return None
    verdict = registry.verdict(trainers.fix_for(trainer))
    return None if verdict == FIXED and not registry.is_on("safe-write") else verdict


def save_model(
    wrapped: Callable,
    trainer: Trainer,
    output_dir: Folder | None = None,
    _internal_call: bool = False,
    **newer: object,
) -> None:
    folder = Path((trainer.args.output_dir if output_dir is None else output_dir) or "").absolute()
    with agreement.calling(trainer.accelerator.process_index, folder):
        _save_model(wrapped, trainer, output_dir, _internal_call, newer)


def _save_model(
    wrapped: Callable, trainer: Trainer, output_dir: Folder | None, _internal_call: bool, newer: Mapping[str, object]
) -> None:
    verdict = _verdict(trainer)
    if verdict is None:
        return wrapped(output_dir, _internal_call, **newer)

    def upstream(clone: Trainer, folder: Folder) -> None:
        trainers.rebound(wrapped, clone)(folder, True, **newer)

    call = full_save.Call(trainer, registry.options, upstream, verdict)
    if _borrows_its_model(trainer) and second_trainer.save(call, output_dir):
        return None
    if not _internal_call:
        return full_save.save(call, output_dir)
    if output_dir is not None and checkpoints.is_being_written():
        return checkpoints.save(call, trainers.target(trainer, output_dir))
    return call.export(trainers.target(trainer, output_dir))


def _borrows_its_model(trainer: Trainer) -> bool:
    model = wrappers.bare(trainers.model_of(trainer))
    others = [] if id(trainer) in _training else list(_training.values())
    return any(wrappers.bare(trainers.model_of(other)) is model for other in others)


def direct_save(
    wrapped: Callable,
    trainer: Trainer,
    output_dir: Folder | None = None,
    state_dict: Mapping | None = None,
    **newer: object,
) -> None:
    def upstream(clone: Trainer, folder: Folder | None) -> None:
        trainers.rebound(wrapped, clone)(folder, state_dict, **newer)

    if not trainers.is_copy(trainer) and (clone := trainers.copy_writing_to(output_dir)):
        return upstream(clone, output_dir)
    # A subclass's copy of upstream's save_model passes an empty dict at every ZeRO-3 checkpoint.
    is_zero_checkpoint = id(trainer) in _training and state_dict is not None and len(state_dict) == 0
    writes_nothing = not trainer.args.should_save and trainers.all_ranks_enter_save()
    if _verdict(trainer) is None or is_zero_checkpoint or writes_nothing:
        return wrapped(output_dir, state_dict, **newer)
    return direct.save(trainer, trainers.target(trainer, output_dir), state_dict, upstream, _saved_at_end.get(trainer))


def train(wrapped: Callable, trainer: Trainer, *args: object, **kwargs: object) -> object:
    _saved_at_end.pop(trainer, None)
    _training[id(trainer)] = trainer
    try:
        with preflight.checks(trainer, registry.options, enabled=registry.is_on("safe-write")):
            result = wrapped(*args, **kwargs)
    finally:
        _training.pop(id(trainer), None)
    if registry.options.save_at_end:
        trainer.save_model(_internal_call=True)  # a full save, without a push
        _saved_at_end[trainer] = Path(trainers.target(trainer, None)).absolute()
    return result
