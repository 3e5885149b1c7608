"""Tells a library's own method from an override, which is evidence that its author saves or loads in their own way."""

from __future__ import annotations

import sys


def is_code_of(owner: object, method: str, module: str) -> bool:
    """Returns whether the method's code lies in that module's file.

    `functools.wraps` copies a function's names, but not where its code lies. Our own wrappers are proxies, which do.
    """
    code = getattr(getattr(owner, method, None), "__code__", None)
    return code is not None and code.co_filename == getattr(sys.modules.get(module), "__file__", None)


def are_stock_methods(trainer: object, *methods: str) -> bool:
    """Returns whether all of these methods are still those of transformers' `Trainer`."""
    return all(is_code_of(trainer, method, "transformers.trainer") for method in methods)


def saves_as_stock(model: object) -> bool:
    """Returns whether the model has no `save_pretrained` other than transformers' or PEFT's."""
    homes = ("transformers.modeling_utils", "peft.peft_model")
    return not hasattr(model, "save_pretrained") or any(is_code_of(model, "save_pretrained", home) for home in homes)
