"""The frozen weights under an adapter that its base's files lack, such as a pooler that was drawn at random."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from hfsavefix.errors import SaveError
from hfsavefix.formats import folder as folders
from hfsavefix.model import wrappers
from hfsavefix.plan import architecture, base_settings, merging


def from_the_base(adapted: Any) -> list[nn.Parameter]:
    """Returns those of the model's parameters. There are none if the base is not on this machine, or is quantized."""
    base = merging.base_of(adapted)
    folder = base_settings.base_folder(base)
    # The loader has packed a quantized model's weights, so their names and shapes say nothing of the files.
    if folder is None or getattr(base, "hf_quantizer", None) is not None:
        return []
    with contextlib.suppress(SaveError, OSError, architecture.NotBuiltError):
        entries = folders.model_entries(folder)
        if not entries or folders.read_json(folder / folders.CONFIG).get("quantization_config"):
            return []
        stored = folders.read_weights(entries[0])
        find, frozen = architecture.finder(base, stored), _frozen(base)
        if all(map(find, frozen)):
            return []
        # The loader may have renamed them.
        found = architecture.compare(merging.without_the_adapter(adapted), {n: t.spec for n, t in stored.items()})
        return [frozen[name] for name in (*found.missing, *found.absent_but_optional) if name in frozen]
    return []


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
