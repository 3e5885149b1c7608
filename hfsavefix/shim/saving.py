"""The wrappers of the calls that save a model."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer

from hfsavefix import context, trainers
from hfsavefix.context import Folder, Kind
from hfsavefix.formats.fingerprints import FIXED
from hfsavefix.model.stand_ins import twin
from hfsavefix.ranks import session
from hfsavefix.saving import history
from hfsavefix.saving.calls import checkpoints, pushing, trainer_save
from hfsavefix.saving.calls import save_model as model_saves
from hfsavefix.saving.calls import save_pretrained as pretrained_saves
from hfsavefix.shim import pins, preemption, registry
from hfsavefix.training import save_at_end


def _verdict(trainer: Trainer) -> str | None:
    """Returns what is known of upstream's save for this Trainer, or None if it is to be left alone."""
    if trainers.is_neuron(trainer) or trainers.on_sagemaker():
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
    def without_a_push(clone: Trainer, folder: Folder) -> None:
        wrapped(clone, folder, True, **newer)

    now, path = context.current(), Path((trainer.args.output_dir if output_dir is None else output_dir) or "")
    with preemption.around_a_save(path, trainer), session.calling(trainer.accelerator.process_index, path.absolute()):
        verdict = _verdict(trainer)
        if verdict is None:
            return wrapped(trainer, output_dir, _internal_call, **newer)
        upstream = model_saves.Upstream(without_a_push, pins.holds("all ranks enter _save"), verdict)
        if now.kind is Kind.LOGGER:
            return model_saves.save_for_a_logger(upstream, trainer, output_dir, registry.options)
        if not _internal_call:
            return model_saves.save(upstream, trainer, output_dir, registry.options)
        folder = trainers.target(trainer, output_dir)
        if output_dir is not None and checkpoints.is_being_written(trainer):
            return checkpoints.save(upstream, trainer, folder, registry.options)
        return model_saves.export(upstream, trainer, folder, registry.options)


def direct_save(
    wrapped: Callable,
    trainer: Trainer,
    output_dir: Folder | None = None,
    state_dict: Mapping | None = None,
    **newer: object,
) -> None:
    with preemption.around_a_save(trainer.args.output_dir if output_dir is None else output_dir, trainer, meets=False):
        if _verdict(trainer) is None:
            return wrapped(trainer, output_dir, state_dict, **newer)
        upstream, all_ranks_enter = partial(wrapped, **newer), pins.holds("all ranks enter _save")
        return trainer_save.save(
            upstream, trainer, output_dir, state_dict, all_ranks_enter, save_at_end.folder_of(trainer)
        )


def save_pretrained(wrapped: Callable, model: nn.Module, *args: object, **kwargs: object) -> object:
    arguments: dict[str, Any] = {**dict(zip(list(inspect.signature(wrapped).parameters)[1:], args)), **kwargs}
    folder = arguments.pop("save_directory", None)
    is_ours = registry.is_on("save-pretrained") and isinstance(folder, (str, os.PathLike))
    with preemption.around_a_save(folder):
        if is_ours and pretrained_saves.save(wrapped, model, folder, arguments, registry.options):
            return None
        return wrapped(model, *args, **kwargs)


def get_state_dict(
    wrapped: Callable, accelerator: object, model: nn.Module, *args: object, **kwargs: object
) -> object:
    if twin.is_twin(model):  # an override's, which is gathered already. The backend would not know it
        context.current().require_current()
        return {name: value for name, value in model.state_dict().items() if not getattr(value, "is_meta", False)}
    state = wrapped(accelerator, model, *args, **kwargs)
    if state is None:
        history.note_gathered_on_another_rank(model)
    return state


def merge_and_unload(wrapped: Callable, tuner: nn.Module, *args: object, **kwargs: object) -> object:
    from hfsavefix.saving import merge_and_unload as merges

    merged = merges.guarded(tuner, lambda: wrapped(tuner, *args, **kwargs))
    history.note_training(merged)  # like a model that was tuned in full, it is not the adapter's base
    return merged


def upload_folder(wrapped: Callable, *_: object, **arguments: Any) -> object:
    """Wraps the `upload_folder` that Trainer imports: a bound method, whose `self` wrapt passes on again."""
    return wrapped(**pushing.without_stale(arguments))


def hf_api(wrapped: Callable, *args: object, **kwargs: object) -> object:
    """Returns a copy of the client through which later Trainers upload, since all of transformers shares it."""
    api = wrapped(*args, **kwargs)
    return twin.shallow_copy(api, upload_folder=partial(upload_folder, api.upload_folder))


def accelerator_save_model(
    wrapped: Callable, accelerator: Any, model: nn.Module, save_directory: Folder, *args: Any, **kwargs: Any
) -> object:
    from hfsavefix.saving.calls import accelerator_save_model as accelerator_saves

    def upstream(its_accelerator: Any, its_model: nn.Module, folder: Folder) -> object:
        return wrapped(its_accelerator, its_model, folder, *args, **kwargs)

    is_served = accelerator_saves.save(upstream, accelerator, model, save_directory, registry.options)
    return None if is_served else upstream(accelerator, model, save_directory)
