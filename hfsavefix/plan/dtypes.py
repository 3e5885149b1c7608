"""Which tensors a `dtype` option casts, and a config that agrees with the tensors."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hfsavefix.formats import folder as folders
from hfsavefix.formats.tensors import FLOATS, Spec


def cast_policy(model: Any, dtype: str | None) -> Callable[[str, str], str]:
    """A function from a tensor's name and dtype to the dtype in which it is saved."""
    # A quantized model's floats are scales and packed integers.
    if dtype is None or (getattr(model, "hf_quantizer", None) and not getattr(model, "peft_config", None)):
        return lambda name, current: current
    kept = {
        name
        for module in (model.modules() if model is not None else ())
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for name in getattr(module, attribute, None) or ()
    }
    # A name must match whole path components: T5 keeps `wo`, not `word_embeddings`.
    patterns = [re.compile(rf"(^|\.){re.escape(name.strip('.'))}($|\.)".replace(r"\*", ".*")) for name in kept]

    def target(name: str, current: str) -> str:
        return dtype if current in FLOATS and not any(pattern.search(name) for pattern in patterns) else current

    return target


def align_config(folder: Path, specs: Iterable[Spec], dtype: str | None) -> None:
    """Upstream records the dtype of the live model's first parameter, whatever it was handed to write."""
    elements: collections.Counter[str] = collections.Counter()
    for spec in specs:
        if spec.dtype in FLOATS:
            elements[spec.dtype] += spec.numel
    path = folder / folders.CONFIG
    if not elements or not path.is_file():
        return
    wanted = dtype if dtype in elements else elements.most_common(1)[0][0]

    def align(config: dict) -> bool:
        changed = False
        for key, value in config.items():
            if isinstance(value, dict) and key != "quantization_config":
                changed |= align(value)
            elif key in ("dtype", "torch_dtype") and value in FLOATS and (dtype or value not in elements):
                changed |= value != wanted
                config[key] = wanted
        return changed

    config = folders.read_json(path)
    if align(config):
        path.write_bytes(folders.json_bytes(config))
