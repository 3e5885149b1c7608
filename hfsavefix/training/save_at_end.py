"""`save_at_end`: the save that follows `train()`, which a later `_save` without weights can fall back on."""

from __future__ import annotations

from pathlib import Path

from torch.utils.weak import WeakIdKeyDictionary
from transformers import Trainer

from hfsavefix import bugs, trainers

_folders = WeakIdKeyDictionary()  # by Trainer, which may be unhashable


def save(trainer: Trainer) -> None:
    with bugs.theirs():
        trainer.save_model(_internal_call=True)  # a full save, without a push
    _folders[trainer] = Path(trainers.target(trainer, None)).absolute()


def folder_of(trainer: Trainer) -> Path | None:
    """Returns where the model of this Trainer's last step was saved, if it was."""
    return _folders.get(trainer)


def forget(trainer: Trainer) -> None:
    _folders.pop(trainer, None)
