"""The frozen weights under an adapter that are missing from its base's files, such as a random pooler."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from hfsavefix.errors import SaveError, some
from hfsavefix.formats import folder as folders
from hfsavefix.log import warn_once
from hfsavefix.model import wrappers
from hfsavefix.model.stand_ins import twin
from hfsavefix.saving.plan import architecture, base_settings, merging


def from_the_base(adapted: Any) -> list[nn.Parameter]:
    """Returns those of the model's parameters that an adapter's file can hold, and warns of any others."""
    base = merging.base_of(adapted)
    frozen = _frozen(base)
    absent = {name: frozen[name] for name in _missing(adapted, frozen) if name in frozen}
    packed = {name for name, each in absent.items() if type(each) is not nn.Parameter or not each.is_floating_point()}
    if packed:
        warn_once(
            f"{some(packed)} was drawn at random, since it is missing from the base's files, and an adapter cannot "
            "hold it once it is quantized. If the model uses it, name its module in llm_int8_skip_modules and in "
            "modules_to_save"
        )
    return [parameter for name, parameter in absent.items() if name not in packed]


def _missing(adapted: Any, frozen: Collection[str]) -> list[str]:
    """Returns the names that the loader would not find. There are none if the base is not on this machine."""
    base = merging.base_of(adapted)
    folder = base_settings.base_folder(base)
    with contextlib.suppress(SaveError, OSError, architecture.NotBuiltError):
        entries = folders.model_entries(folder) if folder else []
        if not (folder and entries) or folders.read_json(folder / folders.CONFIG).get("quantization_config"):
            return []
        stored = folders.read_weights(entries[0])
        if all(map(architecture.finder(base, stored), frozen)):
            return []
        # The loader may have renamed them. It has also packed a quantized model's, so their shapes say nothing.
        is_quantized = getattr(base, "hf_quantizer", None) is not None
        plain = twin.blank(base) if is_quantized else merging.without_the_adapter(adapted)
        found = architecture.compare(plain, {name: tensor.spec for name, tensor in stored.items()})
        if _has_layers(found.missing) and _has_layers(found.unused):  # the loader may have renamed one to the other
            return []
        missing = [*found.missing, *found.absent_but_optional]
        return [name for name in missing if not any(_is_wrapped(unused, name) for unused in found.unused)]
    return []


def _has_layers(names: Collection[str]) -> bool:
    return any(part.isdigit() for name in names for part in name.split("."))


def _is_wrapped(stored: str, live: str) -> bool:
    """Returns whether the live name is the stored one with parts put in, as by `nn.Sequential(model.lm_head)`."""
    parts = iter(live.split("."))
    return all(part in parts for part in stored.split("."))


def _frozen(base: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the frozen parameters by their names without the adapter. A tie is stored under any of its names."""
    counts = collections.Counter(id(parameter) for _, parameter in base.named_parameters(remove_duplicate=False))
    return {name: each for name, each in _named(base, "") if not each.requires_grad and counts[id(each)] == 1}


def _named(module: Any, prefix: str) -> Iterator[tuple[str, nn.Parameter]]:
    """Yields the base's own parameters. Of what PEFT has put in, only a tuner's layer shows which those are."""
    if wrappers.is_a(module, "peft", "BaseTunerLayer"):
        yield from _named(module.get_base_layer(), prefix)
    elif not type(module).__module__.startswith("peft."):
        yield from ((prefix + name, parameter) for name, parameter in module.named_parameters(recurse=False))
        for name, child in module.named_children():
            yield from _named(child, f"{prefix}{name}.")
