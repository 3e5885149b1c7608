"""Configs that save even when upstream's validation refuses them."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

from hfsavefix.formats.folder import CONFIG

FILES = {"config": CONFIG, "generation_config": "generation_config.json"}


def lenient(config: Any, file_name: str) -> Any:
    """A copy whose `save_pretrained` writes the values as they are, and what JSON cannot hold as text."""

    def save_pretrained(self: Any, folder: str, **_: Any) -> None:
        values = self.to_diff_dict()
        values.pop("compile_config", None)
        text = json.dumps(values, indent=2, default=repr, skipkeys=True) + "\n"
        if file_name == CONFIG or _loads(type(config), text):
            Path(folder, file_name).write_text(text, encoding="utf-8")

    clone = copy.copy(config)
    clone.__class__ = type(type(config).__name__, (type(config),), {"save_pretrained": save_pretrained})
    return clone


def _loads(config_class: Any, text: str) -> bool:
    """A generation config that raises on loading would make `from_pretrained` fail for the whole model."""
    try:
        config_class.from_dict(json.loads(text))
    except Exception:
        return False
    return True
