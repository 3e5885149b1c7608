"""The frozen weights under an adapter that its base's files lack, such as a pooler that was drawn at random."""

from __future__ import annotations

import collections
import contextlib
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
    layers = (module for module in base.modules() if wrappers.is_a(module, "peft", "BaseTunerLayer"))
    adapters = {
        id(parameter)
        for layer in layers
        for name, parameter in layer.named_parameters()
        if not name.startswith("base_layer.")
    }
    named = list(base.named_parameters(remove_duplicate=False))
    counts = collections.Counter(id(parameter) for _, parameter in named)
    return {
        name.replace(".base_layer.", "."): parameter
        for name, parameter in named
        if not (parameter.requires_grad or id(parameter) in adapters or ".original_module." in name)
        and counts[id(parameter)] == 1
    }
