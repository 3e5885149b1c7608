"""Tells whether our writer could write a model's weights in place of upstream's."""

from __future__ import annotations

from torch import nn

from hfsavefix.model import overrides, wrappers
from hfsavefix.model.inventory import Inventory


def can_stream(inventory: Inventory) -> bool:
    if inventory.state is None:
        return False
    # Only our writer takes tensors by their stored names. transformers' few overrides change no weights.
    is_ours_alone = bool(inventory.as_named) and type(inventory.twin).__module__.startswith("transformers.")
    return inventory.twin is None or is_ours_alone or is_ordinary(inventory.twin)


def is_ordinary(model: nn.Module) -> bool:
    """Returns whether transformers' own `save_pretrained` saves it, and it has no adapter and is not quantized."""
    is_special = wrappers.has_adapter(model) or getattr(model, "hf_quantizer", None) is not None
    return overrides.is_code_of(model, "save_pretrained", "transformers.modeling_utils") and not is_special
