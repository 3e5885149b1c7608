"""What the wrappers have seen happen to live models, which a later save needs to know. No model is kept alive."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from hfsavefix.model import wrappers

# These three are keyed by the id of the bare model.
_gathered_on_another_rank: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
_fully_tuned: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
_trainers: WeakValueDictionary[int, Any] = WeakValueDictionary()
_names_when_changed = WeakIdKeyDictionary()


def note_training(model: nn.Module, trainer: object = None) -> None:
    """Notes that the model is trained. Without an adapter it then differs from its files, and is no adapter's base."""
    model = wrappers.bare(model)
    if trainer is not None:
        _trainers[id(model)] = trainer
    if wrappers.has_adapter(model):
        for module in model.modules():
            _fully_tuned.pop(id(module), None)
    else:
        _fully_tuned[id(model)] = model
        _names_when_changed[model] = getattr(model, "name_or_path", None)


def trainer_of(model: nn.Module) -> Any:
    """Returns the Trainer that has trained the model, or None."""
    return _trainers.get(id(wrappers.bare(model)))


def is_fully_tuned(model: nn.Module) -> bool:
    return id(model) in _fully_tuned


def differs_from_its_files(model: Any) -> bool:
    """Returns whether the model was trained or merged, and still names the files that it was loaded from."""
    name = _names_when_changed.get(model)
    return bool(name) and name == model.name_or_path


def note_gathered_on_another_rank(model: nn.Module) -> None:
    """Notes that `get_state_dict` has given another rank the model's tensors, and this one None."""
    _gathered_on_another_rank[id(wrappers.bare(model))] = wrappers.bare(model)


def pop_gathered_on_another_rank(model: nn.Module) -> bool:
    """Returns whether that was noted, and forgets it."""
    return _gathered_on_another_rank.pop(id(wrappers.bare(model)), None) is not None
