"""Makes a twin's configs save even when upstream's validation refuses them, and finds what a save has set in them."""

from __future__ import annotations

import copy
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hfsavefix.formats.folder import CONFIG

FILES = {"config": CONFIG, "generation_config": "generation_config.json"}


def lenient(config: Any, file_name: str) -> Any:
    """Returns a copy whose `save_pretrained` writes the values as they are, except those `unloadable` names."""

    def save_pretrained(self: Any, folder: str, **_: Any) -> None:
        dropped = [] if file_name == CONFIG else unloadable(self)
        values = {name: value for name, value in _values(self).items() if name not in dropped}
        Path(folder, file_name).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")

    clone = copy.copy(config)
    clone.__class__ = type(type(config).__name__, (type(config),), {"save_pretrained": save_pretrained})
    return clone


def differences(twin: Any, live: Any) -> dict[str, dict[str, Any]]:
    """Returns, for each config, the plain settings in which the twin's differs from the live model's."""
    found = {}
    for attribute in FILES:
        new, old = (getattr(getattr(model, attribute, None), "__dict__", {}) for model in (twin, live))
        changed = {key: value for key, value in new.items() if _is_plain(value) and repr(value) != repr(old.get(key))}
        if old and changed:
            found[attribute] = changed
    return found


def _is_plain(value: object) -> bool:
    """Returns whether JSON gives the value back unchanged."""
    if type(value) is dict:
        return all(type(key) is str and _is_plain(each) for key, each in value.items())
    return all(map(_is_plain, value)) if type(value) is list else type(value) in (str, int, float, bool, type(None))


def unloadable(generation_config: Any) -> list[str]:
    """Returns the fields that would make `from_pretrained` raise, and so fail for the whole model."""
    kind, values = type(generation_config), _values(generation_config)

    def loads(names: Iterable[str]) -> bool:
        return _loads(kind, {name: values[name] for name in names})

    kept = list(values) if loads(values) else []
    while True:
        rest = [name for name in values if name not in kept]
        # Some are valid only together, as num_beam_groups and diversity_penalty are.
        groups = (group for size in (1, 2) for group in itertools.combinations(rest, size))
        group = next((group for group in groups if loads([*kept, *group])), None)
        if group is None:
            return rest
        kept += group


def _values(config: Any) -> dict[str, Any]:
    """Returns the config's settings as they would be read back from JSON."""
    values = config.to_diff_dict()
    values.pop("compile_config", None)
    return json.loads(json.dumps(values, default=_to_json, skipkeys=True))


def _to_json(value: Any) -> object:
    """Converts tensors and NumPy values to numbers, and whatever else JSON cannot hold to text."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _loads(config_class: Any, values: dict[str, Any]) -> bool:
    try:
        config_class.from_dict(copy.deepcopy(values))
    except Exception:
        return False
    return True
