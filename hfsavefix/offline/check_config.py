"""Checks that `config.json` describes a model, and that the installed transformers follows what it says."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hfsavefix.errors import some
from hfsavefix.formats import folder as folders
from hfsavefix.offline.report import Report

Values = dict[str, Any]
_VERSION = "transformers_version"
_PURPOSE = "the search for settings that this transformers ignores"
# What transformers 4 calls the entries of `rope_parameters`. The first name that a config has counts.
_THETA = {
    "full_attention": ("global_rope_theta", "rope_theta"),
    "sliding_attention": ("local_rope_theta", "rope_local_base_freq", "rope_theta"),
}
_ONLY_THETA = ("rope_theta", "rotary_emb_base")
_FRACTION = ("partial_rotary_factor", "rotary_pct")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "rope_type", "type")
_CHECKED_KEYS = {"rope_parameters", "scale_decoder_outputs", "dtype"}


def check(path: Path, report: Report) -> None:
    values = folders.read_json(path)
    # Other libraries' configs name no model either, but hold settings of their own and no version of transformers.
    if not values.keys() & {"model_type", "architectures", "auto_map"} and (not values or _VERSION in values):
        message = (
            f"{path} {'has no model_type' if values else 'is empty'}, so from_pretrained raises or builds a model of "
            "default size. Put the config of the model that you fine-tuned in its place."
        )
        return report.add("bad-config", message, "a wrapper's or a placeholder's config was saved for the model's.")
    if _major(values.get(_VERSION)) >= 5 and report.has(_PURPOSE, "torch", "transformers"):
        _check_ignored(path, values, report)


def _major(version: object) -> int:
    major = str(version).partition(".")[0]
    return int(major) if major.isdecimal() else 0


def _check_ignored(path: Path, values: Values, report: Report) -> None:
    import transformers

    from hfsavefix.offline.quiet import quiet
    from hfsavefix.saving.plan import architecture

    written, installed = values[_VERSION], transformers.__version__
    if _major(installed) >= _major(written):
        return
    try:
        with quiet():
            sections = list(_sections(values, architecture.config_of(values)))
            needed = [f"{at}{key}" for at, own, config in sections for key in _needed_settings(own, config)]
            unknown = [f"{at}{key}" for at, own, config in sections for key in _unknown_keys(own, config)]
    except architecture.NotBuiltError as reason:
        return report.skip(_PURPOSE, reason)
    if needed:
        message = (
            f"transformers {installed} ignores settings in {path}, and would compute other outputs. Install "
            f"transformers {written}, or set {', '.join(dict.fromkeys(needed))}."
        )
        report.add("bad-config", message, f"transformers {written} wrote it, and has other names for them.")
    if unknown:
        report.notes.append(
            f"transformers {written} wrote {path.name}, and {installed} may ignore its {some(unknown, 8)}."
        )


def _sections(values: Values, config: Any, prefix: str = "") -> Iterator[tuple[str, Values, Any]]:
    """Yields the config and those nested in it, each as written and as loaded."""
    yield prefix, values, config
    for key, value in values.items():
        if isinstance(value, dict) and hasattr(getattr(config, key, None), "to_dict"):
            yield from _sections(value, getattr(config, key), f"{prefix}{key}.")


def _needed_settings(values: Values, config: Any) -> Iterator[str]:
    """Yields the settings that transformers 4 needs, by its own names, to build the model that was written."""
    rope = values.get("rope_parameters")
    if isinstance(rope, dict):
        by_layer = {kind: each for kind, each in rope.items() if isinstance(each, dict)}
        for kind, parameters in (by_layer or {"": rope}).items():
            yield from _differing(config, _THETA.get(kind, _ONLY_THETA), parameters.get("rope_theta"))
            yield from _differing(config, _FRACTION, parameters.get("partial_rotary_factor"))
            yield from _differing_scaling(config, parameters)
    # T5 scales its output if and only if it ties its head.
    yield from _differing(config, ("tie_word_embeddings",), values.get("scale_decoder_outputs"))


def _differing(config: Any, names: tuple[str, ...], written: object) -> Iterator[str]:
    name = next((name for name in names if hasattr(config, name)), None)
    if name and written is not None and getattr(config, name) != written:
        yield f"{name} to {json.dumps(written)}"


def _differing_scaling(config: Any, parameters: Values) -> Iterator[str]:
    scaling = getattr(config, "rope_scaling", None) or {}
    factors = {key: value for key, value in parameters.items() if key not in _NOT_SCALING}
    if any(scaling.get(key, getattr(config, key, None)) != value for key, value in factors.items()):
        yield f"rope_scaling to {json.dumps({'rope_type': parameters.get('rope_type'), **factors})}"


def _unknown_keys(values: Values, config: Any) -> set[str]:
    """Returns the keys that the config's class does not know. Only the newer release knows whether they matter."""
    try:
        default = type(config)()
    except Exception:  # a config that is made of others may have no defaults
        return set()
    return {key for key, value in values.items() if not hasattr(default, key) and value is not None} - _CHECKED_KEYS
