"""What a run has changed in its base's configs. An adapter records it, and a merge applies it to the base's files."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import transformers

from hfsavefix.errors import SaveError
from hfsavefix.formats import base_model
from hfsavefix.formats import folder as folders
from hfsavefix.formats.folder import CONFIG
from hfsavefix.log import warn_once
from hfsavefix.model import wrappers
from hfsavefix.saving import history
from hfsavefix.saving.plan import dequantizing

Settings = dict[str, Any]
GENERATION_CONFIG = "generation_config.json"
_OF_THE_BASES_FILES = ("quantization_config", "_pre_quantization_dtype", folders.NAMED_WEIGHTS)
# These describe how the model was loaded or trained, and not what it computes. So do those that start with "_".
_OF_THE_RUN = frozenset(
    {"transformers_version", "dtype", "torch_dtype", "use_cache", "gradient_checkpointing", "architectures"}
    | {"quantization_config", "distributed_config", "compile_config"}
)


def base_folder(model: Any) -> Path | None:
    """Returns where a transformers model was loaded from, if that is still on this machine."""
    revision = getattr(getattr(model, "config", None), "_commit_hash", None)
    return base_model.on_this_machine(getattr(model, "name_or_path", None), revision)


def _is_changed(model: Any) -> bool:
    """Returns whether the model differs from the files that it names, and warns if so."""
    is_changed = history.differs_from_its_files(model)
    if is_changed:
        warn_once(
            f"the adapter names {model.name_or_path} as its base, but the model under it has other weights. It "
            "answers as it does now only on top of those, so keep them, or save the two as one with "
            "hfsavefix.save(..., merge_lora=True)"
        )
    return is_changed


def record(adapted: Any, live: Any) -> Settings | None:
    """Returns what an adapter's manifest says of its base: a fingerprint, changes to configs, and quantization."""
    model = adapted.get_base_model() if wrappers.is_a(adapted, "peft", "PeftModel") else adapted
    if not wrappers.has_adapter(adapted) or not isinstance(model, transformers.PreTrainedModel):
        return None
    base = base_folder(model)
    configs = {CONFIG: model.config, GENERATION_CONFIG: getattr(model, "generation_config", None)}
    changes = {name: _changes_to(config, base, name) for name, config in configs.items() if config is not None}
    is_unsaved = live is not None and any(map(_is_changed, live.modules()))
    fingerprint = "unsaved" if is_unsaved else base and base_model.fingerprint(base)
    known = {"fingerprint": fingerprint, "changes": changes, "active": _active_adapters(adapted)}
    quantization = _quantization(model)
    return {**known, "quantization": quantization} if quantization else known


def _quantization(base: Any) -> list[Settings]:
    """Returns each way in which layers are quantized, with their names in the base."""
    layers: dict[dequantizing.Rounding, list[str]] = {}
    for path, layer in base.named_modules():
        if (rounding := dequantizing.rounding_of(layer, base)) and ".modules_to_save." not in path:
            layers.setdefault(rounding, []).append(re.sub(r"\.(base_layer|original_module)\b", "", path))
    return [{**rounding._asdict(), "layers": names} for rounding, names in layers.items()]


def _active_adapters(adapted: Any) -> list[str]:
    layers = (module for module in adapted.modules() if wrappers.is_a(module, "peft", "BaseTunerLayer"))
    return sorted({name for layer in layers for name in getattr(layer, "active_adapters", ())})


def _changes_to(config: Any, base: Path | None, file_name: str) -> Settings:
    """Returns the changed settings. The same class reads the base's file, so a release's new spelling is no change."""
    original: Settings = {}
    with contextlib.suppress(Exception):  # without the base, every setting counts
        if base and (base / file_name).is_file():
            values = folders.read_json(base / file_name)
            original = type(config).from_dict(part_for(getattr(config, "model_type", ""), values) or values).to_dict()
        elif base:
            original = _implied_by(folders.read_json(base / CONFIG)).to_dict()
    with contextlib.suppress(Exception):  # a config that is broken must not cost the weights
        return _differences(config.to_dict(), original)
    return {}


def part_for(model_type: str, values: Settings) -> Settings | None:
    """Returns the inner config that a model of this type loads, as a language model does from a multimodal base."""
    parts = (each for each in values.values() if _is_config(each) and each["model_type"] == model_type)
    return None if values.get("model_type") == model_type else next(parts, None)


def _implied_by(values: Settings) -> transformers.GenerationConfig:
    config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    return transformers.GenerationConfig.from_model_config(config)


def _differences(ours: Settings, theirs: Settings) -> Settings:
    found = {}
    for key, value in ours.items():
        if key in _OF_THE_RUN or key.startswith("_") or (key in theirs and _as_json(value) == _as_json(theirs[key])):
            continue
        if not _is_config(value):
            found[key] = _as_json(value)
        elif inner := _differences(value, theirs[key] if _is_config(theirs.get(key)) else {}):
            found[key] = inner
    return found


def _as_json(value: object) -> Any:
    return json.loads(json.dumps(value, default=repr, skipkeys=True))


def _is_config(value: object) -> bool:
    """Returns True for a sub-config, which changes key by key. Any other value, such as `id2label`, changes whole."""
    return isinstance(value, dict) and "model_type" in value


def changed(values: Settings, changes: Settings) -> Settings:
    result = dict(values)
    for key, value in changes.items():
        is_inner = isinstance(value, dict) and isinstance(values.get(key), dict) and key.endswith("_config")
        result[key] = changed(values[key], value) if is_inner or _is_config(values.get(key)) else value
    if "id2label" in changes:  # older files also count the labels
        result = {key: value for key, value in result.items() if key not in ("num_labels", "_num_labels")}
    if isinstance(rope := changes.get("rope_parameters"), dict) and "rope_theta" in values:  # as 4.x reads them
        result.update(rope_theta=rope.get("rope_theta", values["rope_theta"]), rope_scaling=rope)
    return result


def keep_the_bases_config(folder: Path, merged: Any, base: Path) -> None:
    """Replaces a merged model's config.json. transformers 5 would move settings to where 4 ignores them."""
    try:
        values, written = folders.read_json(base / CONFIG), folders.read_json(folder / CONFIG)
    except (SaveError, OSError):
        return
    if values.get("model_type") != written.get("model_type"):  # only a part of the base was loaded
        return
    values = changed(values, _changes_to(merged.config, base, CONFIG))
    values["architectures"] = [type(merged).__name__]
    for key in _OF_THE_BASES_FILES:
        values.pop(key, None)
    (folder / CONFIG).write_bytes(folders.json_bytes(values))


def write_generation_config(folder: Path, changes: Settings) -> None:
    """Applies them to the folder's file, or else to what its config.json implies."""
    path = folder / GENERATION_CONFIG
    if changes:
        implied = not path.is_file()
        values = _implied_by(folders.read_json(folder / CONFIG)).to_diff_dict() if implied else folders.read_json(path)
        values.pop("_from_model_config", None)  # with it, 4.x may prefer the settings in config.json
        path.write_bytes(folders.json_bytes({**values, **changes}))
