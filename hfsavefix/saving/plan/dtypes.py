"""Which tensors a `dtype` option casts, and a config that agrees with the tensors."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import transformers

from hfsavefix.formats import folder as folders
from hfsavefix.formats.tensors import FLOATS, Spec
from hfsavefix.model.inventory import Inventory


def cast(inventory: Inventory, dtype: str | None) -> dict[str, Spec]:
    """Returns each tensor's spec as it is saved. The inputs of a merge keep their dtype."""
    target = cast_policy(inventory.twin, dtype)
    specs = {w: Spec(w.spec.shape, target(name, w.spec.dtype)) for w, name in inventory.first_names.items()}
    exact = {name for computed in inventory.computed.values() for name in computed.inputs}
    return {name: weight.spec if name in exact else specs[weight] for name, weight in inventory.weights.items()}


def cast_policy(model: Any, dtype: str | None) -> Callable[[str, str], str]:
    """Returns a function from a tensor's name and dtype to the dtype in which it is saved."""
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


def align_config(folder: Path, model: Any, specs: Iterable[Spec], dtype: str | None) -> None:
    """Corrects the dtype in config.json. Upstream records that of the first live parameter, whatever it wrote."""
    elements: collections.Counter[str] = collections.Counter()
    for spec in specs:
        if spec.dtype in FLOATS:
            elements[spec.dtype] += spec.numel
    path = folder / folders.CONFIG
    if not elements or not path.is_file():
        return
    wanted = dtype if dtype in elements else elements.most_common(1)[0][0]

    def wrong_keys(values: dict) -> list[str]:
        keys = [key for key in ("dtype", "torch_dtype") if str(values.get(key)) in FLOATS and values[key] != wanted]
        return [key for key in keys if dtype or values[key] not in elements]

    def align(values: dict, config: object) -> None:
        """Goes into sub-configs, such as a vision tower's, and not into settings that only look like one."""
        values.update(dict.fromkeys(wrong_keys(values), wanted))
        for key, part in getattr(config, "__dict__", {}).items():
            if isinstance(part, transformers.PretrainedConfig) and isinstance(values.get(key), dict):
                align(values[key], part)

    values = folders.read_json(path)
    if dtype or wrong_keys(values):
        align(values, getattr(model, "config", None))
        if values != folders.read_json(path):
            path.write_bytes(folders.json_bytes(values))
