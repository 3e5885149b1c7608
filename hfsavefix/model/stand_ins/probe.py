"""Asks upstream under which names it saves a model's tensors, by having it save one number for each."""

from __future__ import annotations

import functools
import shutil
import tempfile
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, Optional

import safetensors.torch
import torch
from torch import nn

from hfsavefix.errors import SaveError, describe, is_from_the_disk
from hfsavefix.formats import folder as folders
from hfsavefix.model.stand_ins import configs, twin
from hfsavefix.model.tensors import Tensors

Ties = Mapping[str, Hashable]  # tied names have equal values
Names = dict[str, str]  # for each tensor that is saved, its name in the file before any conversion
Write = Callable[[Optional[nn.Module], Optional[Tensors]], object]


class UnplannableError(SaveError):
    pass


def save_weights(folder: Path, model: Any, state: Tensors | None) -> None:
    """Saves only the weight file, even if the configs are invalid."""
    if model is None:
        return
    for attribute in configs.FILES.keys() & vars(model).keys():
        if vars(model)[attribute] is not None:
            vars(model)[attribute] = configs.lenient(vars(model)[attribute], folders.CONFIG)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        model.save_pretrained(scratch, state_dict=state)
        shutil.copyfile(Path(scratch, folders.SINGLE_FILE), folder / folders.SINGLE_FILE)


def _without_overrides(model: Any) -> Callable:
    """Returns transformers' own `save_pretrained` of this model. The script's is not run for a probe."""
    own = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
    kind: Any = next(own, type(model))
    return functools.partial(kind.save_pretrained, model)


def saved_names(model: Any, state: Ties, folder: Path, write: Write) -> Names:
    """Returns the saved name of each tensor that survives `write`'s tie removal. Side files stay in `folder`."""
    if model is None or not state:
        write(None, None)
        return {}
    names = list(state)
    numbered = {name: torch.tensor([number], device="cpu") for number, name in enumerate(names)}
    first_name = {state[name]: name for name in reversed(names)}

    def save(numbers: Tensors) -> None:
        probe = twin.shallow_copy(model)
        # v5's conversions need the shapes, and are planned apart.
        method, fixed = _without_overrides(probe), {"save_original_format": False, "max_shard_size": "1GB"}
        vars(probe)["save_pretrained"] = lambda *args, **kwargs: method(*args, **{**kwargs, **fixed})
        write(probe, numbers)

    try:
        try:
            save({name: numbered[first_name[state[name]]] for name in names})
        except RuntimeError:  # a tie that the model does not declare: both names are saved
            save(dict(numbered))
        saved = safetensors.torch.load((folder / folders.SINGLE_FILE).read_bytes())
    except Exception as error:
        if is_from_the_disk(error):
            raise
        raise UnplannableError(f"its names cannot be worked out without its values ({describe(error)})") from error
    (folder / folders.SINGLE_FILE).unlink()
    found = {}
    for saved_name, number in saved.items():
        # Either name of a tie has the same values, but only the surviving one is converted rightly.
        found[saved_name if saved_name in state else names[int(number)]] = saved_name
        if saved_name in state and state[saved_name] != state[names[int(number)]]:
            raise UnplannableError(f"transformers saves another tensor under the name {saved_name}")
    return {name: found[name] for name in names if name in found}
